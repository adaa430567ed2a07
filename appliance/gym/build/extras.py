"""A project's optional dependencies, read from its files without running them."""

import ast
import configparser
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from appliance.tasks.starter.source import parse_source

Extras = Mapping[str, list[str]]
"""The requirements of each extra."""


def in_setup_py(text: str) -> Extras:
    """Only those that are written out, in the call or in a variable."""
    source = parse_source(text)
    nodes = list(ast.walk(source.tree)) if source else []
    variables = {ast.unparse(each.targets[0]): each.value for each in nodes if isinstance(each, ast.Assign)}
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == "extras_require":
            with suppress(ValueError, TypeError, AttributeError):
                table = ast.literal_eval(variables.get(ast.unparse(node.value), node.value))
                return {str(name): [each] if isinstance(each, str) else list(each) for name, each in table.items()}
    return {}


def in_setup_cfg(text: str) -> Extras:
    parser = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error):
        parser.read_string(text)
        return {name: value.strip().splitlines() for name, value in parser.items("options.extras_require")}
    return {}


def named_in(extras: Extras, complaints: Iterable[str]) -> list[str]:
    """For each complaint, such as "pytz unavailable", the smallest extra with a package that it names."""
    chosen = set()
    for complaint in complaints:
        words = {_plain(word) for word in re.findall(r"\w[\w-]*", complaint)}
        fitting = [name for name, packages in extras.items() if not words.isdisjoint(map(_plain, packages))]
        fitting = fitting or [name for name in extras if re.search(rf"\[{re.escape(name)}\]", complaint)]
        chosen.update(sorted(fitting, key=lambda name: len(extras[name]))[:1])
    return sorted(name for name in chosen if re.fullmatch(r"\w[\w.-]*", name))


def _plain(requirement: object) -> str:
    """The same for a package and its module, as for PyYAML and yaml."""
    name = re.split(r"[^\w.-]", str(requirement).strip().lower())[0]
    return re.sub(r"^(python[-_]|py(?=\w{4}))(?!thon|test)|[-_.]", "", name)
