"""The stack that runs on a CPU, made from the checkouts and the Python that environment variables name."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
_NEEDED = ("APPLIANCE_TEST_SLIME", "APPLIANCE_TEST_MEGATRON", "APPLIANCE_TEST_STACK_PYTHON")


def what_is_lacking():
    """A sentence on the variables that are not set, or nothing."""
    if lacking := [name for name in _NEEDED if not os.environ.get(name)]:
        return (
            f"Needs checkouts of Slime and Megatron-LM, and a Python for them: set {', '.join(lacking)}. "
            "See CONTRIBUTING.md."
        )
    return ""


def stack_variables(folder):
    """Make the stack's Python in the state folder `folder`, and return the variables that lead to the stack."""
    slime, megatron, python = (os.environ[name] for name in _NEEDED)
    subprocess.run([python, "-m", "venv", "--without-pip", folder / "python"], check=True)
    ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    (site,) = folder.glob("python/lib/*/site-packages")
    (site / "cpu.pth").write_text(f"{subprocess.check_output(ask, text=True)}{HERE / 'cpu'}\nimport without_gpus\n")
    return {
        "APPLIANCE_HOME": str(folder),
        "APPLIANCE_SLIME_URL": slime,
        "APPLIANCE_MEGATRON_URL": megatron,
        "APPLIANCE_STACK_PYTHON": str(folder / "python/bin/python"),
    }
