"""Takes examples out of docstrings and manuals, and leaves no trace that would show where a bug was noticed."""

import re
from collections.abc import Iterable

_LINE_AFTER_DOCTEST = re.compile(rb"""\s*($|>>>|```|~~~|"{3}|'{3})""")
_PARAGRAPH_END = re.compile(rb"""\s*("{3}|'{3})?\s*$""")
_CLOSING_QUOTES = re.compile(rb"""("{3}|'{3})\s*$""")
_FENCE = re.compile(rb"\s*(```|~~~)")
_DIRECTIVE = re.compile(rb"\s*(\.\. (doctest|code|code-block|sourcecode)::.*|::)\s*$")
_HEADING = re.compile(rb"[\s#:*]*((for )?(usage )?examples?( usage)?|usage|doctests?)[:*\s]*$", re.IGNORECASE)
_UNDERLINE = re.compile(rb"\s*(-{3,}|={3,})\s*$")
_SECTION_START = re.compile(rb"""\s*(\Z|"{3}|'{3}|#+ |:\w|\.\. version|\w[\w ]*(:\s*\n|\s*\n\s*(---|===)))""")


def without_doctests(data: bytes, first_lines: Iterable[int], in_docstrings: bool) -> bytes:
    """Return a file without the examples that begin on these lines. A docstring keeps its quotes."""
    lines = data.split(b"\n")
    for start in sorted((number - 1 for number in first_lines), reverse=True):
        if b">>>" not in lines[start]:
            continue
        opening = lines[start].partition(b">>>")[0]
        end = _example_end(lines, start, b"" if opening.strip() else opening, in_docstrings)
        quotes = opening + (_closing_quotes(lines[end - 1]) if in_docstrings else b"")
        lines[start:end] = [quotes] if quotes.strip() else []
        if not opening.strip():
            _remove_empty_frames(lines, _close_gap(lines, start))
    return b"\n".join(lines)


def _example_end(lines: list[bytes], start: int, indent: bytes, in_docstring: bool) -> int:
    """Return the index of the first line after an example and its output."""
    end = start + 1
    while end < len(lines) and lines[end].startswith(indent) and not _LINE_AFTER_DOCTEST.match(lines[end]):
        if in_docstring and _closing_quotes(lines[end - 1]):
            break
        end += 1
    return end


def _closing_quotes(line: bytes) -> bytes:
    """Return the quotes that end a docstring on this line, or nothing."""
    match = _CLOSING_QUOTES.search(line)
    if not match:
        return b""
    quotes_after_prompt = line.rpartition(b">>>")[2].count(match[1])
    return match[0] if quotes_after_prompt % 2 else b""


def _close_gap(lines: list[bytes], cut: int) -> int:
    """Remove the blank line that a cut at this index left over. Returns where the cut then is."""
    if 0 < cut < len(lines) and not lines[cut - 1].strip() and _PARAGRAPH_END.match(lines[cut]):
        del lines[cut - 1]
        return cut - 1
    return cut


def _remove_empty_frames(lines: list[bytes], cut: int) -> None:
    """Remove the code fence, the directive and the heading that a cut at this index left empty."""
    while frame := _empty_frame(lines, cut):
        del lines[frame.start : frame.stop]
        cut = _close_gap(lines, frame.start)


def _empty_frame(lines: list[bytes], cut: int) -> range | None:
    """Return the lines of the innermost such frame."""
    above = next((index for index in reversed(range(cut)) if lines[index].strip()), None)
    if above is None:
        return None
    below = next((index for index in range(cut, len(lines)) if lines[index].strip()), len(lines))
    next_line = lines[below] if below < len(lines) else b""

    in_fence = sum(bool(_FENCE.match(line)) for line in lines[:cut]) % 2
    if in_fence and _FENCE.match(lines[above]) and _FENCE.match(next_line):
        return range(above, below + 1)
    if _indent(next_line) > _indent(lines[above]) and not _CLOSING_QUOTES.match(next_line.strip()):
        return None
    if _DIRECTIVE.match(lines[above]):
        return range(above, cut)
    heading = above - 1 if above and _UNDERLINE.match(lines[above]) else above
    is_output = heading > 0 and b">>>" in lines[heading - 1]
    ends_section = _SECTION_START.match(b"\n".join([*lines[below : below + 2], b""]))
    if _HEADING.match(lines[heading]) and ends_section and not is_output:
        return range(heading, cut)
    return None


def _indent(line: bytes) -> int:
    return len(line) - len(line.lstrip())
