"""Time to the first command and for each further one, on every runtime and on an Apptainer instance.

Run it on an idle machine with `bash launch.sh benchmark runtimes`. It needs what the runtimes' tests need.
"""

import asyncio
import os
import shutil
import subprocess
import time
from statistics import median

from appliance.recipe.schema import SandboxConfig
from appliance.sandbox.create import temporary_runtime
from tests.support.images import push_task
from tests.support.registry import running_registry
from tests.support.runtimes import WITH_IMAGES, open_folder, python_layer, rootless_podman, shell_layer

SANDBOXES, COMMANDS = 25, 10


async def ours(name, task):
    firsts, others = [], []
    async with temporary_runtime(SandboxConfig(runtime=name), lambda *_: None) as runtime:
        root = await runtime.fetch(task.image)
        for _ in range(SANDBOXES + 1):
            began = time.perf_counter()
            async with runtime.open(task) as sandbox:
                for number in range(COMMANDS + 1):
                    assert (await sandbox.run("echo hello")).output == "hello\n"
                    (others if number else firsts).append(time.perf_counter() - began)
                    began = time.perf_counter()
    # The first sandbox of a task also prepares it, as the first instance warms the caches.
    return root, firsts[1:], others


def apptainer_instance(image):
    firsts, others, name = [], [], f"benchmark{os.getpid()}"
    isolation = ["--containall", "--no-privs", "--writable-tmpfs", "--net", "--network", "none"]
    for _ in range(SANDBOXES + 1):
        began = time.perf_counter()
        subprocess.run(["apptainer", "instance", "start", *isolation, image, name], check=True, capture_output=True)
        try:
            for number in range(COMMANDS + 1):
                command = ["apptainer", "exec", "--no-privs", f"instance://{name}", "bash", "-c", "echo hello"]
                assert subprocess.run(command, capture_output=True, cwd="/").stdout == b"hello\n"
                (others if number else firsts).append(time.perf_counter() - began)
                began = time.perf_counter()
        finally:
            subprocess.run(["apptainer", "instance", "stop", "--force", name], check=True, capture_output=True)
    return firsts[1:], others


def main():
    with open_folder() as folder, running_registry() as registry, rootless_podman(shutil.which("podman")) as podman:
        os.environ.update(podman, APPLIANCE_HOME=str(folder), PATH=f"{podman['PATH']}:{os.environ['PATH']}")
        task, _ = push_task(folder / "task", registry, [shell_layer(folder / "shell"), python_layer(folder / "python")])
        roots, times = {}, {}
        for name in [*WITH_IMAGES, "proot"]:
            roots[name], *times[name] = asyncio.run(ours(name, task))
        times["apptainer instance"] = peer = apptainer_instance(roots["apptainer"].handle)
    print(f"{'Median':<20}{'first command':>24}{'each further one':>24}")
    for name, both in times.items():
        cells = [f"{1000 * median(a):.1f} ms ({median(b) / median(a):.1f}x)" for a, b in zip(both, peer, strict=True)]
        print(f"{name:<20}{cells[0]:>24}{cells[1]:>24}")


if __name__ == "__main__":
    main()
