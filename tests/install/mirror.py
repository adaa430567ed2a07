"""A package index on loopback, small wheels for it, and other helpers for the tests of set-up."""

import base64
import contextlib
import hashlib
import os
import shutil
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest


class Mirror:
    """Serves a folder. Its listings link to their files, which is all that a simple index is."""

    def __init__(self, folder: Path, password: str = "") -> None:
        self.folder = folder
        self.requests: list[str] = []
        self.held = ""  # Requests whose path holds this wait for `release`.
        self.holding = threading.Event()
        self.release = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        mirror = self
        authorization = "Basic " + base64.b64encode(f"user:{password}".encode()).decode()

        class Handler(SimpleHTTPRequestHandler):
            def send_head(self):
                if password and self.headers["Authorization"] != authorization:
                    self.send_response(401)
                    self.send_header("WWW-Authenticate", 'Basic realm="mirror"')
                    self.send_header("Content-Length", "0")
                    self.end_headers()
                    return None
                mirror.requests.append(self.path)
                if mirror.held and mirror.held in self.path:
                    mirror.holding.set()
                    mirror.release.wait(120)
                return super().send_head()

            def handle(self) -> None:
                with contextlib.suppress(ConnectionError):
                    super().handle()

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=str(folder)))
        self.url = f"http://{f'user:{password}@' if password else ''}127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> "Mirror":
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release.set()
        self._server.shutdown()
        self._server.server_close()


def make_wheel(folder: Path, name: str, version: str, origin: str = "", padding: int = 0) -> Path:
    """A wheel whose one module says its VERSION and ORIGIN."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION, ORIGIN = {version!r}, {origin!r}\n#{'.' * padding}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{member},,\n" for member in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


def pin(wheel: Path, operator: str = "==") -> str:
    name, version, *_ = wheel.name.split("-")
    return f"{name}{operator}{version} --hash=sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}\n"


def is_package_setting(variable: str) -> bool:
    return variable.startswith(("PIP_", "UV_", "APPLIANCE_")) or variable.lower().endswith("_proxy")


def script(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def link_programs(folder: Path, *names: str) -> Path:
    """Fill `folder` so that, as the whole PATH, it stands for a machine that has only these programs."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        found = shutil.which(name, path=os.defpath) or shutil.which(name)
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        (folder / name).symlink_to(found)
    return folder


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"Still waiting for {what}."
        time.sleep(0.05)


def living(processes: list[psutil.Process]) -> Iterator[psutil.Process]:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                yield process
