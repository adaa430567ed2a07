"""Checks for the C compiler and the headers that Triton needs, for the models that train with Triton's kernels."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from appliance.errors import UserError
from appliance.machine.detect import Machine
from appliance.trainers.embedded.environment import trainer_has_fla
from appliance.trainers.model.config import HubConfig
from appliance.trainers.model.sizes import HYBRID
from appliance.utils.commands import quick_output

_WITH_FLA = (*HYBRID, "qwen3_5_text", "qwen3_5_moe_text")


def check_compiler(machine: Machine, config: HubConfig) -> None:
    """Raise `UserError` if the model would train with Triton's kernels, and Triton could not build its launcher."""
    if machine.described or not machine.gpus or not _uses_triton(config):
        return
    if lack := _what_triton_lacks():
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise UserError(
            f"A {config.kind} model trains with Triton's kernels, which need {lack}.",
            f"On Debian or Ubuntu, run `sudo apt-get install gcc libc6-dev python{version}-dev`. "
            "Without root, set CC to a C compiler and APPLIANCE_PYTHON to a Python with headers, such as conda's.",
        )


def _uses_triton(config: HubConfig) -> bool:
    return config.kind in _WITH_FLA and trainer_has_fla()


def _what_triton_lacks() -> str:
    """Look where Triton does. The trainer's environment is built on the running Python, and so has its headers."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if not compiler:
        return "a C compiler"
    headers = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (headers / "Python.h").exists():
        return f"Python's headers in {headers}"
    compile_headers = ["-fsyntax-only", f"-I{headers}", "-include", "Python.h", "-x", "c", os.devnull]
    if quick_output(compiler, *compile_headers) is None:
        return f"a C compiler that can compile Python's headers, and {compiler} cannot"
    return ""
