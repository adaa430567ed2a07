"""The environment of tasks without an image: our own Python, with pytest and pip and none of our other packages."""

import importlib.metadata
import os
import py_compile
import shutil
import sys
from pathlib import Path

from appliance.sandbox import cores
from appliance.utils.files import new_folder, open_to_all
from appliance.utils.hashing import digest
from appliance.utils.locks import file_lock
from appliance.utils.paths import home
from appliance.utils.text import without_credentials

PYTHON = Path(os.path.realpath(sys.executable))
if (Path(sys.prefix) / "pyvenv.cfg").exists() and PYTHON.is_relative_to(os.path.realpath(sys.prefix)):
    # A virtual environment made with copies has no link to follow.
    PYTHON = Path(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))

# Python runs this line at start-up. It loads the grader's result hook, when the grader has named its folder.
RESULT_HOOK_LOADER = (
    "import os, sys; os.environ.get('APPLIANCE_WITNESS') and (sys.path.insert(0, os.environ['APPLIANCE_WITNESS']), "
    "__import__('appliance_witness'), sys.path.pop(0))\n"
)
_PACKAGES = ("pytest", "pluggy", "iniconfig", "packaging", "pygments", "pip")
_PRECOMPILED = (
    "_pytest/**/*.py",
    "pytest/**/*.py",
    "pluggy/**/*.py",
    "iniconfig/**/*.py",
    "packaging/**/*.py",
    "pygments/*.py",
    "pygments/*/__init__.py",
    "pygments/*/_mapping.py",
    "pygments/*/terminal.py",
    "pygments/lexers/python.py",
    "pygments/lexers/diff.py",
)
"""The files that every start of pytest imports."""
_INSTALL_VARIABLES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_NO_INDEX")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def base_environment(python: Path) -> Path:
    """Return the virtual environment for sandboxes that see our interpreter at `python`. It is built on first use."""
    packages = [importlib.metadata.distribution(name) for name in _PACKAGES]
    versions = [package.version for package in packages]
    key = digest((sys.version, python, RESULT_HOOK_LOADER, cores.HOOK, _PRECOMPILED, versions))
    final = home() / "cache" / f"base-{key}"
    with file_lock(final.with_suffix(".lock"), "another process to build the sandbox's Python environment"):
        if not final.is_dir():
            with new_folder(final) as folder:
                _build(folder, python, packages)
    return final


def command_variables(environment: Path, scratch: Path) -> dict[str, str]:
    """Return the whole environment of a sandbox's commands."""
    return {
        "PATH": f"{environment}/bin:/usr/local/bin:/usr/bin:/bin",
        "VIRTUAL_ENV": str(environment),
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",
        # Python takes a stale .pyc for fresh if an edit keeps the file's size and its second.
        "PYTHONDONTWRITEBYTECODE": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }


def network_variables() -> dict[str, str]:
    """Return the host's index and proxy settings, without credentials, for an install command."""
    names = (*_INSTALL_VARIABLES, *_PROXY_VARIABLES)
    return {name: without_credentials(os.environ[name]) for name in names if name in os.environ}


def _build(folder: Path, python: Path, packages: list[importlib.metadata.Distribution]) -> None:
    site = folder / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    for package in packages:
        for file in package.files or []:
            if file.parts[0] != ".." and file.suffix != ".pyc" and file.name != "direct_url.json":
                (site / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(str(file.locate()), site / file)
    for pattern in _PRECOMPILED:
        for path in site.glob(pattern):
            # Named in full, because our own environment may keep its bytecode elsewhere.
            target = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
            py_compile.compile(str(path), str(target), str(path.relative_to(site)))
    (site / "appliance_witness.pth").write_text(RESULT_HOOK_LOADER)
    (site / cores.HOOK_FILE).write_text(cores.HOOK)
    (folder / "lib64").symlink_to("lib")
    (folder / "pyvenv.cfg").write_text(f"home = {python.parent}\ninclude-system-site-packages = false\n")
    (folder / "bin").mkdir()
    for name in ("python", "python3"):
        (folder / "bin" / name).symlink_to(python)
    for name in ("pytest", "pip"):
        script = f"#!/usr/bin/env python\nimport runpy\nrunpy.run_module({name!r}, run_name='__main__')\n"
        (folder / "bin" / name).write_text(script)
        (folder / "bin" / name).chmod(0o755)
    open_to_all(folder)
