import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.records import EXECUTABLE, REGULAR, SYMLINK, FileChange
from appliance.sandbox.workspace.patches import apply_patch, difference

PIECES = [b"def f():\n", b"    pass\n", b"\n", b"x = 1\r\n", b"-- a\n", b"\\ No\n", "é\x0c\n".encode(), b"end"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=40).map(b"".join)
LONG = [b"def f%d():  \n" % n if n % 9 == 0 else b"    line %d\n" % n for n in range(400)]


def edited(**lines):
    return b"".join(lines.get(f"at{number}", line) for number, line in enumerate(LONG))


@given(st.none() | TEXTS, TEXTS, TEXTS)
def test_a_difference_applies_both_ways(old, new, other):
    before = [FileChange("pkg/a.py", REGULAR, old) if old else FileChange("pkg/a.py"), FileChange("b", REGULAR, b"0\n")]
    after = [FileChange("pkg/a.py", REGULAR, new), FileChange("b", REGULAR, other)]
    patch = difference(before, after).encode()
    assert apply_patch(patch, before) == after
    assert apply_patch(patch, after, reverse=True) == before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (None, b"1\n"),
        (b"", b"one\ntwo"),
        (b"one\ntwo", b"one\ntwo\n"),
        (edited(), edited(at0=b"")),
        (edited(), edited(at399=b"last")),
        (edited(), edited(at100=b"a\nb\n", at107=b"", at115=b"c\n")),
        (edited(at0=(wide := f"def x{'é' * 60}\n".encode())), edited(at0=wide, at5=b"new\n")),
        (b"a\n" + b"same\n" * 198 + b"b\n", b"c\n" + b"same\n" * 198 + b"d\n"),
    ],
    ids=range(8),
)
def test_edits_at_the_edges_survive_a_difference(old, new):
    before = [FileChange("a/b.py") if old is None else FileChange("a/b.py", REGULAR, old)]
    after = [FileChange("a/b.py", REGULAR, new)]
    assert apply_patch(difference(before, after).encode(), before) == after


@pytest.mark.parametrize(
    "new",
    [
        FileChange("a"),
        FileChange("a", REGULAR, b""),
        FileChange("a", REGULAR, b"\0"),
        FileChange("a", EXECUTABLE, b"1\n"),
        FileChange("a", SYMLINK, b"b"),
        FileChange('a "b"', REGULAR, b"1\n"),
        FileChange("a", REGULAR, edited(at1=b"", at390=b"")),
    ],
    ids=range(7),
)
def test_removals_modes_links_and_odd_names_survive_a_difference(new):
    old = FileChange(new.path, REGULAR, edited())
    assert apply_patch(difference([old], [new]).encode(), [old]) == [new]


def test_a_file_below_another_is_refused():
    with pytest.raises(OSError, match="exists"):
        difference([FileChange("a"), FileChange("a/b")], [FileChange(path, REGULAR, b"1\n") for path in ("a", "a/b")])
