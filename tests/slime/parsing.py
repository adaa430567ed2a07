"""Planned command lines, and what the real parsers make of them."""

import json
from pathlib import Path

from tests.support.commands import as_json

HERE = Path(__file__).parent


def planned_flags(folder, machine, *words):
    (folder / "machine.json").write_text(machine.model_dump_json())
    command = as_json("plan", *words, "--machine", folder / "machine.json")["command"]
    (start,) = (
        place for place, word in enumerate(command) if word.endswith("trainer.json") and "slime" in command[place - 1]
    )
    flags = command[start + 1 :]
    # Nothing has been converted, and Slime looks whether the folder exists.
    flags[flags.index("--ref-load") + 1] = str(folder)
    return flags


def outcomes(stack, folder, lines):
    """For each named list of flags: why it was `refused`, or else the parsed `args`."""
    (path := folder / "lines.json").write_text(json.dumps(lines))
    script = [str(HERE / "parse_all.py"), str(path)]
    stack.run("parse", script, readable=[HERE], writable=[folder], seconds=900, progress=lambda *_: None)
    return json.loads(path.read_text())
