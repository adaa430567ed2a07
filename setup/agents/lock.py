"""Rewrites the pins beside it from the versions below. Needs npm, micromamba and uv on PATH, and runs no package.

The pins hold paths and hashes but no hosts, so they work with any mirror.
"""

import json
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# A maker's binary is a package of its own, and what is wrapped around it only picks one.
NPM = {
    "claude_code": "@anthropic-ai/claude-code-linux-x64@2.1.358",
    "codex": "@openai/codex@0.177.3-linux-x64",
    "opencode": "opencode-linux-x64-baseline@1.19.5",
    "pi": "@earendil-works/pi-coding-agent@1.10.0",
    "qwen_code": "@qwen-code/qwen-code@0.24.4",
}
PYPI = {"mini_swe_agent": "mini-swe-agent==2.4.6"}
SOLVED = ("nodejs=22.22.3", "python=3.12", "ripgrep", "sysroot_linux-64=2.28")
LIBRARIES = "sysroot_linux-64 libgcc libstdcxx libzlib openssl icu"
NODE = f"{LIBRARIES} libuv nodejs"
CONDA = {
    "mini_swe_agent": f"{LIBRARIES} bzip2 libexpat libffi liblzma libsqlite libuuid python",
    "opencode": "sysroot_linux-64 libgcc ripgrep",
    "pi": NODE,
    "qwen_code": f"{NODE} ripgrep",
}


def output(*command: str, folder: str, stdin: str = "") -> str:
    return subprocess.run(command, cwd=folder, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def npm_lines(wanted: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "package.json").write_text("{}")
        output("npm", "install", "--package-lock-only", "--ignore-scripts", "--no-audit", wanted, folder=folder)
        packages = json.loads(Path(folder, "package-lock.json").read_text())["packages"]
    lines = []
    for place, package in packages.items():
        if place and not package.get("optional"):
            name = package.get("name") or place.rpartition("node_modules/")[2]
            path = f"{name}/-/{name.rpartition('/')[2]}-{package['version']}.tgz"
            lines.append(f"npm {path} {package['integrity']} {place}")
    return lines


def conda_lines() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        solve = ("create", "--dry-run", "--json", "-y", "-p", f"{folder}/env", "-c", "conda-forge", *SOLVED)
        packages = json.loads(output("micromamba", *solve, folder=folder))["actions"]["LINK"]
    return {package["name"]: "conda {subdir}/{fn} {sha256} {size}".format(**package) for package in packages}


def main() -> None:
    conda = conda_lines()
    for agent in (*NPM, *PYPI):
        lines = [conda[name] for name in CONDA.get(agent, "").split()]
        if agent in NPM:
            lines += npm_lines(NPM[agent])
        (HERE / f"{agent}.txt").write_text("\n".join(["# Written by setup/agents/lock.py.", *lines, ""]))
    for agent, wanted in PYPI.items():
        options = "--generate-hashes --only-binary :all: --no-header --no-annotate --quiet"
        target = "--python-version 3.12 --python-platform x86_64-manylinux_2_28"
        pins = output("uv", "pip", "compile", "-", *options.split(), *target.split(), folder="/", stdin=wanted)
        (HERE / f"{agent}.wheels.txt").write_text(f"# Written by setup/agents/lock.py.\n{pins}")


if __name__ == "__main__":
    main()
