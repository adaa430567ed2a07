"""Takes examples out of docstrings and manuals, with the empty frames that would show where a bug was noticed."""

import re
from collections.abc import Iterable

_FENCE = re.compile(rb"\s*(```|~~~)[^`]*$|\s*(`{4,}\w*|#\+(begin|end)_\w+.*|(</code>)?</?pre>.*)\s*$", re.IGNORECASE)
_ASCIIDOC_FENCE = re.compile(rb"(-{4}|\.{4}|```\w*)\s*$")
_LINE_AFTER_OUTPUT = re.compile(rb"""\s*($|>>>|"{3}|'{3}|:(param|type|returns?|rtype|raises)\b)""")
_PARAGRAPH_END = re.compile(rb"""\s*("{3}|'{3})?\s*$""")
_CLOSING_QUOTES = re.compile(rb"""("{3}|'{3})\s*$""")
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
        self._has_docstrings = path.endswith(".py")
        self._fence = _ASCIIDOC_FENCE if path.lower().endswith(".adoc") else _FENCE

    def remove_example(self, start: int) -> None:
        opening, prompt, _ = self.lines[start].partition(b">>>")
        if not prompt:
            return
        end = self._example_end(start, indent=b"" if opening.strip() else opening)
        quotes = opening + self._closing_quotes(end - 1)
        self.lines[start:end] = [quotes] if quotes.strip() else []
        if opening.strip():
            return
        cut = self._close_gap(start)
        for find_frame in (self._empty_fence, self._empty_directive):
            if frame := find_frame(cut):
                cut = self._remove(frame)
        if frame := self._empty_heading(cut, example_indent=len(opening)):
            self._remove(frame)

    def _example_end(self, start: int, indent: bytes) -> int:
        """Return the index of the first line after an example and its output."""
        for index in range(start + 1, len(self.lines)):
            line = self.lines[index]
            is_output = line.startswith(indent) and not _LINE_AFTER_OUTPUT.match(line) and not self._fence.match(line)
            if not is_output or self._closing_quotes(index - 1):
                return index
        return len(self.lines)

    def _closing_quotes(self, index: int) -> bytes:
        """Return the quotes that end a docstring on this line, or nothing."""
        match = _CLOSING_QUOTES.search(self.lines[index])
        if not match or not self._has_docstrings:
            return b""
        quotes_after_prompt = self.lines[index].rpartition(b">>>")[2].count(match[1])
        return match[0] if quotes_after_prompt % 2 else b""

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
        is_open = sum(bool(self._fence.match(line)) for line in self.lines[:cut]) % 2
        if is_open and self._fence.match(self._line(above)) and self._fence.match(self._line(below)):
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
