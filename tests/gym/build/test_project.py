"""Copying a project for a gym."""

import shutil
import subprocess

from appliance.gym.build.project import copy_project

GIT = "git -c user.name=t -c user.email=t@example.com"


def test_a_clone_has_its_submodules_and_says_when_one_is_gone(tmp_path, monkeypatch):
    for name, value in {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    script = f"""set -e; git init -q units; git init -q shapes
    cd units; echo 'METRE = 1' >units.py; git add .; {GIT} commit -qm units
    cd ../shapes; touch shapes.py; git submodule -q add ../units vendor; git add .; {GIT} commit -qm shapes"""
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    url = f"file://{tmp_path}/shapes"
    said = []

    project = copy_project(url, tmp_path / "whole", said.append)
    assert (project.copy / "vendor/units.py").read_text() == "METRE = 1\n"

    shutil.rmtree(tmp_path / "units")
    project = copy_project(url, tmp_path / "partial", said.append)
    assert (project.copy / "shapes.py").exists()
    assert sum(line.startswith("A submodule stays empty.") for line in said) == 1
