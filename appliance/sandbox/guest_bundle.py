"""The guest with all that it needs to run: our Python, its libraries and their loader. So an image needs no Python."""

import hashlib
import os
import py_compile
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from appliance.errors import SandboxError
from appliance.sandbox.base_env import PYTHON
from appliance.sandbox.client import GUEST
from appliance.utils.files import new_folder, open_to_all
from appliance.utils.locks import locked
from appliance.utils.paths import home
from appliance.utils.text import one_line

GUEST_BUNDLE = "/.appliance/kit"
_PARTS = [GUEST, *map(GUEST.with_name, ("relay.py", "signal_watch.py", "copies.py"))]
_LIBRARY = f"{sys.platlibdir}/python{sys.version_info.major}.{sys.version_info.minor}"
_START = f"import sys; sys.path.append('{GUEST_BUNDLE}'); import main as guest; guest.main()"
# A library is loaded under its short name, which the process's memory map does not show.
_PROBE = """
import ctypes, sys
for source in sys.argv[1:]:
    exec(compile(open(source).read(), "guest", "exec"), {"__name__": "guest"})
import _blake2, encodings.ascii, encodings.latin_1
for name, module in list(sys.modules.items()):
    print("module", name, getattr(module, "__file__", None) or "", sep="\\t")
@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.c_size_t, ctypes.c_void_p)
def show(found, size, data):
    print("library", "", (found[1] or b"").decode(), sep="\\t")
    return 0
ctypes.CDLL(None).dl_iterate_phdr(show, None)
"""


def guest_command(*flags: str) -> list[str]:
    loader = [
        f"{GUEST_BUNDLE}/ld.so",
        "--inhibit-cache",
        "--inhibit-rpath",
        "",
        "--library-path",
        f"{GUEST_BUNDLE}/libraries",
    ]
    return [*loader, f"{GUEST_BUNDLE}/bin/python", "-I", "-S", "-B", "-X", "utf8", "-c", _START, *flags]


def build_guest_bundle() -> Path:
    final = home() / "cache" / f"guest-{_key()}"
    with locked(final.with_suffix(".lock"), "another process to build the sandbox's guest"):
        if not final.is_dir():
            with new_folder(final) as folder:
                _build(folder)
                open_to_all(folder)
    return final


@cache
def _key() -> str:
    sources = b"".join(map(Path.read_bytes, [*_PARTS, Path(__file__)]))
    return hashlib.sha256(f"{sys.version}{PYTHON}".encode() + sources).hexdigest()[:16]


def _build(folder: Path) -> None:
    done = subprocess.run([PYTHON, "-I", "-S", "-c", _PROBE, *_PARTS], capture_output=True, text=True, env={})
    if done.returncode:
        raise SandboxError(f"{PYTHON} cannot run the guest: {one_line(done.stderr, 600)}", "Use a Python with ctypes.")
    files = {"bin/python": PYTHON} | {part.name: part for part in _PARTS}
    found = [line.split("\t") for line in done.stdout.splitlines()]
    modules = {file for kind, _, file in found if kind == "module"}
    for kind, module, file in found:
        name = os.path.basename(file)
        if not os.path.isabs(file):
            continue
        if kind == "module" and name.endswith(".py"):
            ending = "/__init__.py" if name == "__init__.py" else ".py"
            files[f"{_LIBRARY}/{module.replace('.', '/')}{ending}"] = Path(file)
        elif kind == "module":
            files[f"{_LIBRARY}/lib-dynload/{name}"] = Path(file)
        elif file not in modules:
            files["ld.so" if name.startswith(("ld-", "ld64")) else f"libraries/{name}"] = Path(file)
    files.pop(f"{_LIBRARY}/os/path.py", None)
    (folder / _LIBRARY / "lib-dynload").mkdir(parents=True)
    for name, source in files.items():
        (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
        if target.suffix == ".py":
            compiled = target.parent / "__pycache__" / f"{target.stem}.{sys.implementation.cache_tag}.pyc"
            unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
            py_compile.compile(str(target), str(compiled), name, invalidation_mode=unchecked)
