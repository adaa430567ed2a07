"""A small task that lives in an image, laid out as the public ones are. It is synthetic."""

import subprocess
import sys
from dataclasses import replace

from appliance.records import Task
from tests.support.registry import layer, push
from tests.support.tasks import BUGGY, FIXED, HIDDEN, diff

PATH = "/opt/env/bin:/usr/bin:/bin"
_HISTORY = """set -e; git init -q -b main; git config user.name t; git config user.email t@example.com
git add --all; git add --force tracked.log; git commit -qm bug; git tag v1.2
cp ../../fixed src/maths.py; git commit -qam 'the fix'; git tag v2; git branch future; git rev-parse HEAD >../../fix
git reset -q --hard HEAD~; echo dirt >>README; echo old >old.log"""


def push_task(folder, registry, base_layers):
    """The task, and the hash of the commit in its image that holds the fix."""
    files = {"src/maths.py": BUGGY, "README": "Maths\n", ".gitignore": "*.log\nbuild/\n", "tracked.log": ""}
    files |= {"dos.txt": "a\r\nb\r\n", "gone.py": "", "old name": "text\n", "tests/test_secret.py": "SECRET\n"}
    for name, text in files.items():
        (path := folder / "root/testbed" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    (folder / "fixed").write_text(FIXED)
    subprocess.run(_HISTORY, shell=True, cwd=folder / "root/testbed", check=True)
    site = f"opt/env/lib/python3.{sys.version_info.minor}/site-packages"
    extras = {f"{site}/maths.pth": "/testbed/src\n", "opt/activate": f"export PATH={PATH} ACTIVE=yes\n"}
    extras |= {"r2e_tests/test_1.py": HIDDEN}
    layers = [*base_layers, layer(folder / "root"), layer(extras)]
    task = Task(
        id="mean-1",
        problem="`mean` is wrong for three numbers.",
        patch=diff(BUGGY, FIXED, "src/maths.py"),
        test_patch=diff("", HIDDEN, "tests/test_maths.py"),
        fail_to_pass=("tests/test_maths.py::test_mean",),
        pass_to_pass=("tests/test_maths.py::test_one",),
        test_command="pytest -rA tests/test_maths.py",
        activate=". /opt/activate",
    )
    image = push(registry, "maths", "1", layers, env={"FROM_IMAGE": "a b"}, workdir="/testbed")
    return replace(task, image=image), (folder / "fix").read_text().strip()
