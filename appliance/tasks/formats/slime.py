"""Reading Slime's own rows, in which a command's exit status decides the reward."""

from pathlib import Path

from appliance.errors import UserError
from appliance.records import Judge, Task
from appliance.tasks.formats.columns import TestIdReader, check_image, required_text, text
from appliance.tasks.rows import Row

_SCRIPT = "/tmp/appliance-f2p/f2p_script.py"


def slime_task(row: Row, _: TestIdReader, file: Path) -> Task:
    if row.get("swepro"):
        raise UserError("`swepro` tasks are not supported: their scripts are not in the row.")
    return Task(
        id=required_text(row, "instance_id"),
        problem=required_text(row, "problem_statement"),
        patch=text(row, "patch"),
        test_command=text(row, "eval_cmd").strip() or _command_for_script(required_text(row, "f2p_script")),
        image=check_image(text(row, "image")),
        file=file,
        format="slime",
        repo=text(row, "repo"),
        judge=Judge.EXIT_CODE,
    )


def _command_for_script(source: str) -> str:
    """Return a command that writes a Python script into the sandbox and runs it."""
    end = "END_OF_SCRIPT"
    while end in source:
        end += "_"
    body = source.removesuffix("\n")
    return f"mkdir -p {_SCRIPT.rpartition('/')[0]}\ncat >{_SCRIPT} <<'{end}'\n{body}\n{end}\npython {_SCRIPT}"
