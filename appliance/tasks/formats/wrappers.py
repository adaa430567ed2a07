"""Taking a task's columns out of the rows that trainers wrap them in.

What a wrapper adds comes out as the columns `image`, `workdir`, `setup_command` and `split`.
"""

from contextlib import suppress

from appliance.errors import UserError
from appliance.tasks.formats.columns import lines, table, text
from appliance.tasks.formats.shell import script
from appliance.tasks.rows import Row
from appliance.tasks.spellings import structure

_SLIME_COLUMNS = ("remote_env_info", "eval_cmd", "swepro", "image", "workdir", "instance")


def unwrapped(row: Row) -> Row:
    """`row` itself if it has no wrapper."""
    if row.get("FAIL_TO_PASS") not in (None, "") or row.get("expected_output_json"):
        return row
    if row.get("instance"):
        # NeMo's `metadata.image` is left out: it is a file on the machine that wrote the row.
        return _over(table(row, "instance"), split=text(row, "split", "dataset_split"))
    if (nemo := table(row, "responses_create_params", "metadata")).get("instance_dict"):
        return _over({**nemo, **table(nemo, "instance_dict")}, split=text(row, "split") or text(nemo, "split"))
    if tools := table(row, "extra_info", "tools_kwargs"):
        return _uni_agent(row, tools)
    metadata = table(row, "metadata")
    if any(map(metadata.get, _SLIME_COLUMNS)):
        return _slime(row, metadata)
    if text(extra := table(row, "extra_info"), "instance_id"):
        return _over(extra, problem_statement=text(extra, "problem_statement") or _prompt(row))
    return row


def _uni_agent(row: Row, tools: Row) -> Row:
    inner = table(tools, "task", "metadata") or table(tools, "reward", "metadata")
    return _over(
        inner,
        image=text(table(tools, "task", "sandbox"), "image") or text(table(tools, "env", "deployment"), "image"),
        setup_command=text(table(tools, "env"), "post_setup_cmd"),
        problem_statement=text(inner, "problem_statement") or _prompt(row),
        split=text(row, "split") or text(table(row, "extra_info"), "split"),
    )


def _slime(row: Row, metadata: Row) -> Row:
    """Slime's rows, and Polar's, which have the task in `instance`.

    Polar's `base_image` is left out: in its published files it is a file on the machine that wrote them.
    """
    given = {key: value for key, value in metadata.items() if value not in (None, "", [], {})}
    inner = {**table(metadata, "instance"), **table(metadata, "remote_env_info"), **given}
    commands = lines(inner, "pre_commands")
    if isinstance(inner.get("pre_commands"), str):
        # As Slime reads it.
        commands = [each.replace("\\n", "\n") for each in commands]
    return _over(
        inner,
        instance_id=text(inner, "instance_id") or text(row, "label"),
        image=text(inner, "image", "image_url"),
        setup_command=script("set -e", *commands) if commands else "",
        problem_statement=text(inner, "problem_statement") or _prompt(row),
        split=text(row, "split"),
    )


def _over(inner: Row, **columns: str) -> Row:
    return {**inner, **{name: value for name, value in columns.items() if value}}


def _prompt(row: Row) -> str:
    """A prompt is text, or chat messages whose content is text or parts."""
    prompt = row.get("prompt")
    if isinstance(prompt, str) and prompt.startswith(("[{'", '[{"')):
        # CSV holds the messages as text.
        with suppress(UserError):
            prompt = structure(prompt, "prompt")
    if isinstance(prompt, list):
        users = (each for each in prompt if isinstance(each, dict) and each.get("role") == "user")
        prompt = next(users, {}).get("content")
    if isinstance(prompt, list):
        return script(*(text(part, "text") for part in prompt if isinstance(part, dict)))
    return prompt if isinstance(prompt, str) else ""
