import os
import tarfile

from appliance.sandbox.remote import worker


def test_a_worker_keeps_only_the_bundles_that_are_recent(tmp_path, monkeypatch):
    monkeypatch.setenv("APPLIANCE_HOME", str(tmp_path))
    monkeypatch.setattr(worker, "_KEPT_BUNDLES", 2)
    for number, digest in enumerate("abcdef"):
        tarfile.open(tmp_path / digest, "w").close()
        worker._unpack(tmp_path / digest)
        if digest in "abc":
            os.utime(worker._bundle_folder(digest).parent, (number, number))
    assert [digest for digest in "abcdef" if worker._bundle_folder(digest).is_dir()] == ["d", "e", "f"]
