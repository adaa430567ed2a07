"""Slime's patches for SGLang. The installed SGLang is only read: if it lacks them, a patched copy goes before it."""

import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from appliance.errors import UserError
from appliance.trainers.slime.stack.checkouts import apply
from appliance.trainers.slime.stack.steps import digest, log, making
from appliance.utils.files import new_folder

# Runs in the stack, whose files we may be unable to see. The arguments are the target and the files wanted, where none
# means all. Links are followed, so nothing is shared with the original.
_COPY = """
import importlib.util, os, shutil, sys
target, *names = sys.argv[1:]
found = importlib.util.find_spec("sglang")
if found and found.origin:
    source, target = os.path.dirname(found.origin), os.path.join(target, "sglang")
    for folder, folders, files in os.walk(source, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for file in files:
            name = os.path.relpath(os.path.join(folder, file), source)
            if (name in names or not names) and os.path.exists(os.path.join(source, name)):
                os.makedirs(os.path.dirname(os.path.join(target, name)), exist_ok=True)
                shutil.copyfile(os.path.join(source, name), os.path.join(target, name))
"""
_STAMP = "made-from"

InStack = Callable[[Sequence[str], Path], object]
"""Runs Python in the stack with these arguments, and lets it write to this folder."""


def patch_sglang(folder: Path, patches: Sequence[Path], mark: str, in_stack: InStack, repair: str) -> None:
    """Afterwards `folder` holds a patched `sglang`, or none if the installed one needs nothing."""
    changed = {name for each in patches for name in re.findall(r"(?m)^\+\+\+ b/python/sglang/(\S+)", each.read_text())}
    sample = folder.with_name(f".{folder.name}.sample")

    def copy(target: Path, *names: str) -> None:
        in_stack(["-c", _COPY, str(target), *names], target)

    with making(folder):
        shutil.rmtree(sample, ignore_errors=True)
        sample.mkdir()
        try:
            copy(sample, "__init__.py", "_version.py", *sorted(changed))
            if not (installed := _contents(sample)):
                raise UserError("The GPU stack has no SGLang.", repair)
            stamp = digest(installed)
            if (folder / _STAMP).exists() and (folder / _STAMP).read_text() == stamp:
                return
            refusal = _bring_up_to_date(sample, patches)
            if refusal and not any(mark.encode() in content for content in installed.values()):
                raise UserError(f"Slime's patches do not fit the SGLang of the GPU stack. {refusal}", repair)
            with new_folder(folder) as partial:
                if refusal:
                    log.warning("SGLang has another edition of Slime's patches, and is used as it is. %s", refusal)
                elif _contents(sample) == installed:
                    log.info("SGLang has Slime's patches already.")
                else:
                    copy(partial)
                    shutil.copytree(sample, partial, dirs_exist_ok=True)
                    log.info("A patched copy of SGLang is in %s", folder)
                (partial / _STAMP).write_text(stamp)
        finally:
            shutil.rmtree(sample, ignore_errors=True)


def _bring_up_to_date(folder: Path, patches: Sequence[Path]) -> str:
    # Later patches change the lines around earlier ones, so one that is there shows only once they are off again.
    for patch in reversed(patches):
        apply(patch, folder, "-p2", "--reverse")
    for patch in patches:
        if refusal := apply(patch, folder, "-p2"):
            return f"{patch.name}: {refusal}"
    return ""


def _contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
