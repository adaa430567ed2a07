"""Finds the block of a manual, or the docstring, that a line lies in."""

import io
import re
import tokenize
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

# Each table gives, for a line that opens a block, what closes it. `MARK` stands for the opening line's first group.
_OWN_MARK = rb"^\s*MARK+\s*$"
_IN_ANY_FILE = {
    rb"\s*(`{3,})[^`]*$": _OWN_MARK,
    rb"\s*#\+begin_(\w+)": rb"#\+end_MARK",
    rb"\s*(<pre)\b(?!.*</pre>)": rb"(</code>)?</pre>",
}
_IN_MARKDOWN = {
    rb"\s*(~{3,}|:{3,})": _OWN_MARK,
    rb"\s*(<!--)(?!.*-->)": rb"-->",
    rb"\s*\{%\s*(highlight)\b": rb"\{%\s*endMARK",
}
_IN_ASCIIDOC = {rb"(-{4,}|\.{4,})\s*$": rb"^MARK\s*$"}
_BY_SUFFIX = dict.fromkeys([".md", ".rmd", ".mdx", ".qmd", ".markdown"], _IN_MARKDOWN) | {".adoc": _IN_ASCIIDOC}


class Block(NamedTuple):
    """A block whose end has not been reached yet."""

    start: int
    """The index of the line that opens it."""
    closer: re.Pattern[bytes]


def open_block(path: str, lines: Sequence[bytes]) -> Block | None:
    """Return the innermost block that is still open after these lines."""
    kinds = _IN_ANY_FILE | _BY_SUFFIX.get(PurePosixPath(path).suffix.lower(), {})
    blocks: list[Block] = []
    for index, line in enumerate(lines):
        if closed := [block for block in blocks if block.closer.search(line)]:
            del blocks[blocks.index(closed[-1]) :]
            continue
        for opener, closer in kinds.items():
            if match := re.match(opener, line, re.IGNORECASE):
                blocks.append(Block(index, re.compile(closer.replace(b"MARK", re.escape(match[1])), re.IGNORECASE)))
    return blocks[-1] if blocks else None


def docstring_closers(source: bytes) -> dict[int, re.Pattern[bytes]]:
    """Return, by the index of each line in a triple-quoted string, what closes that string."""
    closers: dict[int, re.Pattern[bytes]] = {}
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.tokenize(io.BytesIO(source).readline):
            if token.type == tokenize.STRING and token.string.endswith(('"""', "'''")):
                closer = re.compile(rb"(?<!\\)" + token.string[-3:].encode())
                closers |= dict.fromkeys(range(token.start[0] - 1, token.end[0]), closer)
    return closers
