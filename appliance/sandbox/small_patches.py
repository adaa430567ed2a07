"""Git's form of patch for small edits to plain text, for which starting git would cost more than the work."""

import difflib
import hashlib
import re
from collections.abc import Iterator, Sequence

from appliance.records import REGULAR, FileChange

_MAX_FILES, _MAX_BYTES, _MAX_LINES, _CONTEXT = 4, 1 << 17, 200, 3
_PLAIN_PATH = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*", re.ASCII)
_LINE, _HEADING = re.compile(rb"[^\n]*\n|[^\n]+"), re.compile(rb"[A-Za-z_$].{0,79}")


def small_difference(before: Sequence[FileChange], after: Sequence[FileChange]) -> str | None:
    """None if this is a case for git."""
    paths = [each.path for each in after]
    if len(paths) > _MAX_FILES or paths != [each.path for each in before]:
        return None
    if any(f"{other}/".startswith(f"{path}/") for n, path in enumerate(paths) for other in paths[:n] + paths[n + 1 :]):
        return None
    pairs = sorted(zip(before, after, strict=True), key=lambda pair: pair[0].path.split("/"))
    parts = [_of_file(old, new) for old, new in pairs if old != new]
    return b"".join(parts).decode(errors="replace") if all(parts) else None


def _of_file(old: FileChange, new: FileChange) -> bytes:
    if not (_PLAIN_PATH.fullmatch(new.path) and new.mode == REGULAR and new.data and old.mode in (0, REGULAR)):
        return b""
    if any(len(each.data) > _MAX_BYTES or b"\0" in each.data for each in (old, new)):
        return b""
    if not (hunks := b"".join(_hunks(_LINE.findall(old.data), _LINE.findall(new.data)))):
        return b""
    path = new.path
    if old.mode:
        head = f"diff --git a/{path} b/{path}\nindex {_blob(old)}..{_blob(new)} 100644\n--- a/{path}\n"
    else:
        head = f"diff --git a/{path} b/{path}\nnew file mode 100644\nindex 0000000..{_blob(new)}\n--- /dev/null\n"
    return f"{head}+++ b/{path}\n".encode() + hunks


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    """Nothing if the changes lie far apart: difflib's time grows with the square of what is between them."""
    first = _alike(old, new)
    last = _alike(old[first:][::-1], new[first:][::-1])
    if max(len(old), len(new)) - first - last > _MAX_LINES:
        return
    matcher = difflib.SequenceMatcher(None, old[first : len(old) - last], new[first : len(new) - last], autojunk=False)
    runs: list[list[tuple[int, ...]]] = []
    for kind, *places in matcher.get_opcodes():
        if kind != "equal":
            edit = tuple(first + place for place in places)
            if not runs or edit[0] - runs[-1][-1][1] > 2 * _CONTEXT:
                runs.append([])
            runs[-1].append(edit)
    for edits in runs:
        lead, trail = min(_CONTEXT, edits[0][0]), min(_CONTEXT, len(old) - edits[-1][1])
        done = start = edits[0][0] - lead
        spans = _span(start, edits[-1][1] + trail), _span(edits[0][2] - lead, edits[-1][3] + trail)
        yield b"@@ -%s +%s @@%s\n" % (*spans, _heading(old[:start]))
        for old_start, old_end, new_start, new_end in edits:
            yield _marked(b" ", old[done:old_start])
            yield _marked(b"-", old[old_start:old_end]) + _marked(b"+", new[new_start:new_end])
            done = old_end
        yield _marked(b" ", old[done : done + trail])


def _heading(above: list[bytes]) -> bytes:
    """Its cut may fall inside a character."""
    found = next(filter(None, map(_HEADING.match, reversed(above))), None)
    return b" " + found[0].decode(errors="ignore").encode().rstrip() if found else b""


def _alike(old: list[bytes], new: list[bytes]) -> int:
    differing = (number for number, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    return next(differing, min(len(old), len(new)))


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, lines: list[bytes]) -> bytes:
    return b"".join(mark + line + b"\n\\ No newline at end of file\n" * (line[-1:] != b"\n") for line in lines)


def _blob(file: FileChange) -> str:
    return hashlib.sha1(b"blob %d\0%s" % (len(file.data), file.data), usedforsecurity=False).hexdigest()[:7]
