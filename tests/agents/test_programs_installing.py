"""Installing from a mirror of our own, whose package is synthetic."""

import base64
import hashlib
import io
import tarfile

import pytest

from appliance.agents.programs import install as installer
from appliance.errors import InfraError
from appliance.utils.paths import shipped_path


@pytest.fixture
def publish(tmp_path, monkeypatch):
    def publish(name="package/bin/tool"):
        with tarfile.open(tmp_path / "tool-1.tgz", "w:gz") as archive:
            member = tarfile.TarInfo(name)
            member.size, member.mode = 2, 0o700
            archive.addfile(member, io.BytesIO(b"hi"))
        digest = base64.b64encode(hashlib.sha512((tmp_path / "tool-1.tgz").read_bytes()).digest()).decode()
        (tmp_path / "agents/tool.txt").write_text(f"npm tool-1.tgz sha512-{digest} node_modules/tool\n")

    (tmp_path / "agents").mkdir()
    monkeypatch.setenv("APPLIANCE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("NPM_CONFIG_REGISTRY", tmp_path.as_uri())
    monkeypatch.setattr(installer, "shipped_path", lambda _: tmp_path)
    return publish


def install():
    return installer.install_program("tool", lambda *_: None)


def test_it_is_installed_once_and_for_every_user(publish, tmp_path):
    publish()
    assert (install() / "node_modules/tool/bin/tool").stat().st_mode & 0o777 == 0o755
    (tmp_path / "tool-1.tgz").unlink()
    assert (install() / "node_modules/tool/bin/tool").read_text() == "hi"


@pytest.mark.parametrize("said", ["pinned checksum", "Cannot download", "outside its folder"])
def test_a_failure_leaves_nothing(publish, tmp_path, said):
    publish("package/../beside")
    if said == "pinned checksum":
        (tmp_path / "tool-1.tgz").write_text("other")
    elif said == "Cannot download":
        (tmp_path / "tool-1.tgz").unlink()
    with pytest.raises(InfraError, match=f"(?s){said}.*NPM_CONFIG_REGISTRY"):
        install()
    assert not any(each.is_dir() for each in (tmp_path / "state/cache").iterdir())


def test_the_pins_name_no_host():
    assert not any("://" in file.read_text() for file in (shipped_path("setup") / "agents").glob("*.txt"))
