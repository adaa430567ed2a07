"""Takes examples out of docstrings and manuals, with the empty frames that would show where a bug was noticed."""

import re
from collections.abc import Iterable

from appliance.gym.build.text_blocks import docstring_closers, open_block

_LINE_AFTER_OUTPUT = re.compile(
    rb"\s*($|>>>|```|:(param|keyword|type|returns?|rtype|raises?)\b|(Args|Returns|Yields|Raises):\s*$)"
)
_PARAGRAPH_END = re.compile(rb"""\s*("{3}|'{3})?\s*$""")
_DIRECTIVE = re.compile(rb"\s*(\.\. (doctest|code|code-block|sourcecode)::.*|::|\[source\b.*\])\s*$")
_HEADING = re.compile(rb"(#*)[\s:*]*((for )?(usage )?examples?( usage)?|usage|doctests?)[:*\s]*$", re.IGNORECASE)
_UNDERLINE = re.compile(rb"\s*([-=~^])\1{2,}\s*$")
_FIELD = re.compile(rb"\s*(:\w|\.\. version)")


def without_doctests(path: str, data: bytes, first_lines: Iterable[int]) -> bytes:
    """Return a file without the examples that begin on these lines. A docstring keeps its quotes."""
    text = _Text(path, data)
    for number in sorted(first_lines, reverse=True):
        text.remove_example(number - 1)
    return b"\n".join(text.lines)


class _Text:
    """The lines of a file. A cut is the index at which lines have just been removed."""

    def __init__(self, path: str, data: bytes) -> None:
        self.lines = data.split(b"\n")
        self._path = path
        self._docstring_closers = docstring_closers(data) if path.endswith(".py") else {}

    def remove_example(self, start: int) -> None:
        """Remove an example. Those below it must go first, since a removal moves the lines below."""
        opening, prompt, _ = self.lines[start].partition(b">>>")
        if not prompt:
            return
        end, closing = self._example_end(start, opening)
        rest = opening + closing
        self.lines[start:end] = [rest] if rest.strip() else []
        if opening.strip():
            return
        cut = self._close_gap(start)
        for find_frame in (self._empty_fence, self._empty_directive):
            if frame := find_frame(cut):
                cut = self._remove(frame)
        if frame := self._empty_heading(cut, example_indent=len(opening)):
            self._remove(frame)

    def _example_end(self, start: int, opening: bytes) -> tuple[int, bytes]:
        """Return the index of the first line after an example, and what of its last line is not the example's."""
        indent = b"" if opening.strip() else opening
        block = open_block(self._path, self.lines[:start])
        quotes = self._docstring_closers.get(start)
        for index in range(start, len(self.lines)):
            line = self.lines[index]
            is_continued = quotes and self._line(index - 1).rstrip(b"\r").endswith(b"\\")
            if index == start:
                line = line.removeprefix(opening)
            elif not is_continued and (not line.startswith(indent) or _LINE_AFTER_OUTPUT.match(line)):
                return index, b""
            # Code may well hold a block's closer, as in `>>> f("</pre>")`.
            is_code = line.lstrip().startswith((b">>>", b"... "))
            closer = (quotes and quotes.search(line)) or (block and not is_code and block.closer.search(line))
            if closer:
                is_alone = not line[: closer.start()].strip()
                return (index, b"") if is_alone else (index + 1, line[closer.start() :])
        return len(self.lines), b""

    def _remove(self, frame: range) -> int:
        del self.lines[frame.start : frame.stop]
        return self._close_gap(frame.start)

    def _close_gap(self, cut: int) -> int:
        """Remove the blank line that a cut left over. Returns where the cut then is."""
        if 0 < cut < len(self.lines) and not self.lines[cut - 1].strip() and _PARAGRAPH_END.match(self.lines[cut]):
            del self.lines[cut - 1]
            return cut - 1
        return cut

    def _empty_fence(self, cut: int) -> range | None:
        above, below = self._neighbours(cut)
        block = open_block(self._path, self.lines[:cut])
        if block and block.start == above and block.closer.match(self._line(below).strip()):
            return range(above, below + 1)
        return None

    def _empty_directive(self, cut: int) -> range | None:
        above, below = self._neighbours(cut)
        if self._stands_alone(above, _DIRECTIVE) and not self._is_within(below, above):
            return range(above, cut)
        return None

    def _empty_heading(self, cut: int, example_indent: int) -> range | None:
        above, below = self._neighbours(cut)
        underline = _UNDERLINE.match(self._line(above))
        start = above - 1 if underline else above
        heading = self._stands_alone(start, _HEADING)
        if not heading or self._is_within(below, start):
            return None
        next_line = self._line(below)
        if _PARAGRAPH_END.match(next_line):
            is_empty = True
        elif underline:
            is_empty = self._line(below + 1).strip().startswith(underline[1] * 3)
        elif heading[1]:
            is_empty = bool(re.match(rb"#{1,%d} " % len(heading[1]), next_line))
        else:
            is_empty = example_indent > _indent(self.lines[start]) or bool(_FIELD.match(next_line))
        return range(start, cut) if is_empty else None

    def _neighbours(self, cut: int) -> tuple[int, int]:
        """Return the indices of the nearest lines above and below a cut that are not blank."""
        above = next((index for index in reversed(range(cut)) if self.lines[index].strip()), -1)
        below = next((index for index in range(cut, len(self.lines)) if self.lines[index].strip()), len(self.lines))
        return above, below

    def _stands_alone(self, index: int, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        """Match a line, unless it goes on with a sentence or an output."""
        return pattern.match(self._line(index)) if _PARAGRAPH_END.match(self._line(index - 1)) else None

    def _is_within(self, index: int, outer: int) -> bool:
        line = self._line(index)
        return not _PARAGRAPH_END.match(line) and _indent(line) > _indent(self.lines[outer])

    def _line(self, index: int) -> bytes:
        return self.lines[index] if 0 <= index < len(self.lines) else b""


def _indent(line: bytes) -> int:
    return len(line) - len(line.lstrip())
