import pytest
from appliance.sandbox.small_patches import small_difference
from hypothesis import given
from hypothesis import strategies as st

from appliance.records import EXECUTABLE, REGULAR, SYMLINK, FileChange
from appliance.sandbox.workspace import patches
from appliance.sandbox.workspace.patches import applied, difference

PIECES = [b"def f():\n", b"    pass\n", b"\n", b"x = 1\r\n", b"-- a\n", b"\\ No\n", "é\x0c\n".encode(), b"end"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=40).map(b"".join)
LONG = [b"def f%d():  \n" % n if n % 9 == 0 else b"    line %d\n" % n for n in range(400)]


def edited(**lines):
    return b"".join(lines.get(f"at{number}", line) for number, line in enumerate(LONG))


def by_git(before, after):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "small_difference", lambda *_: None)
        return difference(before, after)


@given(st.none() | TEXTS, TEXTS, TEXTS)
def test_git_applies_a_small_patch_both_ways(old, new, other):
    before = [FileChange("pkg/a.py", REGULAR, old) if old else FileChange("pkg/a.py"), FileChange("b", REGULAR, b"0\n")]
    after = [FileChange("pkg/a.py", REGULAR, new), FileChange("b", REGULAR, other)]
    patch = small_difference(before, after).encode()
    assert applied(patch, before) == after
    assert applied(patch, after, reverse=True) == before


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
def test_a_small_patch_reads_as_gits(old, new):
    before = [FileChange("a/b.py") if old is None else FileChange("a/b.py", REGULAR, old)]
    after = [FileChange("a/b.py", REGULAR, new)]
    # Between two folders, git names a new file twice by its place in the second.
    assert small_difference(before, after) == by_git(before, after).replace("diff --git b/", "diff --git a/")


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
def test_all_else_is_left_to_git(new):
    old = FileChange(new.path, REGULAR, edited())
    assert small_difference([old], [new]) is None
    assert applied(difference([old], [new]).encode(), [old]) == [new]


def test_a_file_below_another_is_refused():
    with pytest.raises(OSError, match="exists"):
        difference([FileChange("a"), FileChange("a/b")], [FileChange(each, REGULAR, b"1\n") for each in ("a", "a/b")])
