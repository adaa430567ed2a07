import errno
import gzip
import io
import os
import pwd
import stat
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from appliance.errors import TaskError
from appliance.sandbox.images.extract import extract
from appliance.sandbox.images.flatten import flatten
from tests.sandbox.images.front import quiet
from tests.support.registry import FOLDER, MTIME, Entry, hard_link, layer, symlink


def unpack_in(folder, *layers):
    folders = [folder / f"layer{number}" for number in range(len(layers))]
    for content, each in zip(layers, folders, strict=True):
        each.with_suffix(".blob").write_bytes(content if isinstance(content, bytes) else layer(content))
        extract(each.with_suffix(".blob"), each)
    flatten(folders, folder / "rootfs")
    return folder / "rootfs"


@pytest.fixture
def unpacked(tmp_path):
    return lambda *layers: unpack_in(tmp_path, *layers)


def contents(rootfs):
    """Files, links and empty folders."""
    return {
        str(path.relative_to(rootfs)): symlink(path.readlink())
        if path.is_symlink()
        else (FOLDER if path.is_dir() else path.read_text())
        for path in rootfs.rglob("*")
        if path.is_symlink() or not path.is_dir() or not any(path.iterdir())
    }


MERGED_USR = {"usr/lib/a": "a", "lib": symlink("usr/lib")}
CASES = {
    "whiteouts": ([{"a": "a", "d/b": "b", "c": "c"}, {".wh.a": "", ".wh.d": "", "x/.wh.y": ""}], {"c": "c"}),
    "a whiteout spares its own layer": ([{"a": "old"}, {"a": "new", ".wh.a": ""}], {"a": "new"}),
    "an opaque folder, marked late": (
        [{"d/old": "1", "d/sub/old": "1", "e": "e"}, {"d/sub/new": "2", "d/.wh..wh..opq": "", "d/new": "2"}],
        {"d/sub/new": "2", "d/new": "2", "e": "e"},
    ),
    "a folder comes back empty": ([{"d/a": "a"}, {".wh.d": ""}, {"d": FOLDER}], {"d": FOLDER}),
    "files and folders swap": ([{"a": "a", "d/x": "x"}, {"a/x": "x", "d": "d"}], {"a/x": "x", "d": "d"}),
    "through a linked folder": (
        [MERGED_USR, {"lib/b": "b", "lib/.wh.a": ""}],
        {"usr/lib/b": "b", "lib": symlink("usr/lib")},
    ),
    "a folder replaces a link": (
        [MERGED_USR, {"lib": FOLDER, "lib/.wh..wh..opq": "", "lib/b": "b"}],
        {"usr/lib/a": "a", "lib/b": "b"},
    ),
    "a file replaces a link": ([{"a": "a", "l": symlink("a")}, {"l": "l"}], {"a": "a", "l": "l"}),
    "a hard link across layers keeps its content": (
        [MERGED_USR, {"b": hard_link("lib/a")}, {"usr/lib/a": "new", ".wh.lib": ""}],
        {"b": "a", "usr/lib/a": "new"},
    ),
    "devices and pipes": (
        [{"null": "x"}, {"null": Entry(type=tarfile.CHRTYPE), "p": Entry(type=tarfile.FIFOTYPE), "q": hard_link("p")}],
        {},
    ),
    "odd names": (
        [{"./": FOLDER, "./é \n\udcff": "1", "n" * 200 + "/" + "m" * 200: "2"}],
        {"é \n\udcff": "1", "n" * 200 + "/" + "m" * 200: "2"},
    ),
    "empty layers": ([{"a": "a"}, {}, b"", gzip.compress(b"")], {"a": "a"}),
    "no padding at the end": ([layer({"a": "abc"}, None)[:515]], {"a": "abc"}),
}


@pytest.mark.parametrize("case", CASES)
def test_layers_merge(unpacked, case):
    layers, expected = CASES[case]
    assert contents(unpacked(*layers)) == expected


def test_nothing_outside_is_written_or_removed(unpacked, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").write_text("kept")
    links = {"absolute": symlink(outside), "relative": symlink("../outside"), "file": symlink(outside / "kept")}
    writes = {"../outside/a": "a", f"{outside}/b": "b", "absolute/c": "c", "relative/d": "d", "file": "e"}
    rootfs = unpacked(links | {"absolute/.wh.kept": "", "relative/.wh..wh..opq": "", ".wh...": ""}, writes)
    assert contents(outside) == {"kept": "kept"}
    assert contents(rootfs / "outside") == {"a": "a", "d": "d"}
    assert contents(rootfs / outside.relative_to("/")) == {"b": "b", "c": "c"}


@pytest.mark.parametrize("target", ["../secret", "up/secret", "{folder}/secret"])
def test_a_hard_link_cannot_bring_in_a_file_from_outside(unpacked, tmp_path, target):
    (tmp_path / "secret").write_text("secret")
    with pytest.raises(TaskError, match="hard link"):
        unpacked({"up": symlink(".."), "copy": hard_link(target.format(folder=tmp_path))})
    assert (tmp_path / "secret").stat().st_nlink == 1


TWO_FILES = layer({"a": "a" * 600, "b": "b"}, None)
BROKEN = {
    "text": b"not a tar" * 100,
    "cut gzip": gzip.compress(TWO_FILES)[:-12],
    "cut zstd": layer({"a": "a"}, "zstd")[:-5],
    "cut file": TWO_FILES[:700],
    "damaged header": TWO_FILES[:1536] + b"?" * 512 + TWO_FILES[2048:],
    "loop": {"a": symlink("b"), "b": symlink("a"), "a/x": ""},
    "deep": {"d/" * 300 + "x": ""},
    "long name": {"n" * 300: ""},
    "empty link": {"l": symlink("")},
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_layer_is_the_tasks_fault(unpacked, case):
    with pytest.raises(TaskError):
        unpacked(BROKEN[case])


def test_sparse_files_are_filled(unpacked, tmp_path):
    with (tmp_path / "holes").open("wb") as file:
        file.seek(1 << 20)
        file.write(b"end")
    (tmp_path / "next").write_text("next")
    blob = subprocess.check_output(["tar", "-cSf", "-", "holes", "next"], cwd=tmp_path)
    assert contents(unpacked(blob)) == {"holes": "\0" * (1 << 20) + "end", "next": "next"}


def test_a_fraction_of_a_second_is_kept(unpacked):
    member, blob = tarfile.TarInfo("a"), io.BytesIO()
    member.mtime = MTIME + 0.75
    with tarfile.open(fileobj=blob, mode="w") as archive:
        archive.addfile(member)
    assert (unpacked(blob.getvalue()) / "a").stat().st_mtime == MTIME + 0.75


def test_a_file_with_too_many_links_is_copied(unpacked, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMLINK, "Too many links")

    monkeypatch.setattr(os, "link", refuse)
    copy = unpacked({"a": Entry(b"a", 0o700)}) / "a"
    assert (copy.read_text(), copy.stat().st_mtime, os.access(copy, os.X_OK)) == ("a", MTIME, True)


CLOSED = {
    "closed": Entry(mode=0o000, type=tarfile.DIRTYPE),
    "closed/shadow": Entry(b"s", 0o000),
    "closed/setuid": Entry(b"x", 0o6700),
    "closed/open": Entry(b"o", 0o677),
    "tmp": Entry(mode=0o1777, type=tarfile.DIRTYPE),
}


async def test_everything_is_readable_by_all_and_keeps_its_time_whatever_the_umask(store, pushed, root):
    previous = os.umask(0o077)
    try:
        rootfs = (await store.pull(pushed(CLOSED), quiet)).rootfs
    finally:
        os.umask(previous)
    modes = {name: stat.S_IMODE((rootfs / name).stat().st_mode) for name in CLOSED}
    assert modes == dict.fromkeys(CLOSED, 0o755) | {"closed/shadow": 0o644, "closed/open": 0o644}
    assert {((rootfs / name).stat().st_uid, (rootfs / name).stat().st_mtime) for name in CLOSED} == {
        (os.getuid(), MTIME)
    }
    way_down = [path for path in (rootfs, *rootfs.parents) if path.is_relative_to(root)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in way_down} == {0o755}


def test_an_ordinary_user_can_unpack_closed_folders():
    ours, layers = (
        os.geteuid(),
        [layer(CLOSED), layer({"closed/.wh.open": "", "closed/link": hard_link("closed/shadow")})],
    )
    os.seteuid(ours or pwd.getpwnam("nobody").pw_uid)
    try:
        with tempfile.TemporaryDirectory() as folder:
            found = contents(unpack_in(Path(folder), *layers) / "closed")
    finally:
        os.seteuid(ours)
    assert found == {"shadow": "s", "setuid": "x", "link": "s"}
