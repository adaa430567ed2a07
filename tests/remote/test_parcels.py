import os
import tarfile

from appliance.provision import station


def test_a_station_keeps_only_the_parcels_that_are_recent(tmp_path, monkeypatch):
    monkeypatch.setenv("APPLIANCE_HOME", str(tmp_path))
    monkeypatch.setattr(station, "_KEPT_PARCELS", 2)
    for number, digest in enumerate("abcdef"):
        tarfile.open(tmp_path / digest, "w").close()
        station._unpack(tmp_path / digest)
        if digest in "abc":
            os.utime(station._kept(digest).parent, (number, number))
    assert [digest for digest in "abcdef" if station._kept(digest).is_dir()] == ["d", "e", "f"]
