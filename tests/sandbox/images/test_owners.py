"""Images whose files belong to a user with a very high id."""

import io
import os
import tarfile

import pytest

from appliance.errors import InfraError
from appliance.sandbox.images.extract import extract
from appliance.sandbox.images.flatten import flatten
from appliance.sandbox.runtimes.docker import check_owners


def test_our_store_gives_such_a_file_to_us(tmp_path):
    with tarfile.open(tmp_path / "blob", "w") as archive:
        member = tarfile.TarInfo("Makefile")
        member.uid, member.gid = 197609, 197121
        archive.addfile(member, io.BytesIO())
    extract(tmp_path / "blob", tmp_path / "layer")
    flatten([tmp_path / "layer"], tmp_path / "rootfs")
    assert (tmp_path / "rootfs/Makefile").stat().st_uid == os.getuid()


@pytest.mark.parametrize(
    "complaint",
    [
        "potentially insufficient UIDs or GIDs available in user namespace (requested 197609:197121 for /testbed/a)",
        "failed to register layer: lchown /testbed/a: invalid argument",
        'failed to Lchown "/testbed/a" for UID 197609, GID 197121: lchown /testbed/a: invalid argument',
    ],
)
def test_a_rootless_engines_complaint_gets_a_fix(complaint):
    with pytest.raises(InfraError, match=r"(?s)org/x:1.*bubblewrap.*/etc/subuid"):
        check_owners("podman", "org/x:1", complaint)


def test_other_complaints_are_left_alone():
    check_owners("docker", "org/x:1", "write /var/lib/docker/tmp: invalid argument")
