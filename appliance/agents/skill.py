"""Skill files, in the form that agent programs read: YAML between two lines of dashes, and then Markdown."""

import re
from pathlib import Path

from appliance.errors import UserError
from appliance.utils.files import read_text

SKILL_FILE = "SKILL.md"
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(?:.*\n)*?---[ \t]*(\n|\Z)")


def read_skill(where: str) -> str:
    """Return a skill's advice, without its front matter. `where` is the file or its folder, or empty for no skill."""
    if not where:
        return ""
    path = Path(where, SKILL_FILE) if Path(where).is_dir() else Path(where)
    text = read_text(path, "agent.skill file", limit_mib=1)
    advice = _FRONT_MATTER.sub("", text, count=1).strip()
    if not advice:
        raise UserError(f"The agent.skill file {path} has no text.", "Write its advice, or remove agent.skill.")
    return advice


def with_skill(problem: str, advice: str) -> str:
    return f"{problem}\n\nAdvice for tasks like this:\n{advice}" if advice else problem


def skill_text(name: str, description: str, advice: str) -> str:
    """Return the content of a skill file."""
    import yaml

    front_matter = yaml.safe_dump({"name": name, "description": description}, sort_keys=False, width=2000)
    return f"---\n{front_matter}---\n\n{advice}\n"
