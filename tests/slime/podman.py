"""Rootless Podman as it would be on a GPU box, with the tests' CPU stack in the place of Slime's image."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

IMAGE = "localhost/cpu-stack:1"


def prepare(folder, python, monkeypatch):
    """The image is little more than links. Its packages, which are several GB, are mounted when it runs."""
    podman = shutil.which("podman")
    root = folder / "image"
    for name in ("usr", "tmp", "etc"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "tmp").chmod(0o1777)
    archive = subprocess.check_output(["tar", "c", "-C", root, "."])
    path = f"ENV PATH={python.parent}:/usr/bin"
    subprocess.run([podman, "import", "--quiet", "--change", path, "-", IMAGE], input=archive, cwd="/", check=True)

    (listing,) = python.parents[1].glob("lib/*/site-packages/cpu.pth")
    shown = {"/usr", sysconfig.get_config_var("prefix"), python.parents[1], *listing.read_text().splitlines()[:2]}
    shown.add(Path(os.environ["APPLIANCE_TEST_STACK_PYTHON"]).parents[1])
    mounts = shlex.join(f"--volume={each}:{each}:ro" for each in shown)
    (folder / "podman").write_text(
        f'#!/bin/sh\ncd /\n[ "$1" = run ] || exec {podman} "$@"\nshift\n'
        'for word; do shift; [ "$word" = --device=nvidia.com/gpu=all ] || set -- "$@" "$word"; done\n'
        f'exec {podman} run {mounts} "$@"\n'
    )
    (folder / "podman").chmod(0o755)
    (folder / "nvidia.yaml").write_text("kind: nvidia.com/gpu\n")
    (folder / "sitecustomize.py").write_text(
        "import pathlib\nfrom appliance.trainers.slime.stack import containers\n"
        f"containers.CDI_FOLDERS = (pathlib.Path({str(folder)!r}),)\n"
    )
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, str(folder), prepend=":")
