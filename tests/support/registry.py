"""A real registry on loopback, and images to put into it."""

import base64
import gzip
import hashlib
import http.client
import io
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.commands import until

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

USER, PASSWORD = "tester", "made-up:secret"
BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MTIME = 1_700_000_000
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BCRYPT_OF_PASSWORD = "$2b$04$0T70AR/LILJZa46V5BHTXOlnQjoPXPM7kYBMVAU6u0w7fd7gx3GS2"
_OCI, _DOCKER = "application/vnd.oci.image", "application/vnd.docker"
_ZSTD_MAGIC, _GZIP_MAGIC = b"\x28\xb5\x2f\xfd", b"\x1f\x8b"


@contextmanager
def running_registry(password=False, tls=None, storage=None):
    """Yield `127.0.0.1:PORT`. With `password` it admits only USER and PASSWORD; `tls` is (certificate, key)."""
    if not (program := shutil.which("docker-registry")):
        # Imported late, so that conftest.py can import this module.
        from tests.conftest import missing

        missing("docker-registry is missing; apt-get install it.")
    with tempfile.TemporaryDirectory(prefix="registry-") as name:
        folder = Path(name)
        settings = {
            "version": "0.1",
            "log": {"accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(storage or folder / "data")}},
            "http": {"addr": "127.0.0.1:0", "secret": "made-up"},
        }
        if password:
            (folder / "htpasswd").write_text(f"{USER}:{_BCRYPT_OF_PASSWORD}\n")
            settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        if tls:
            settings["http"]["tls"] = {"certificate": str(tls[0]), "key": str(tls[1])}
        (folder / "config.yml").write_text(json.dumps(settings))
        log = folder / "log"
        with log.open("w") as output:
            # It would take REGISTRY_AUTH_FILE, like any REGISTRY_ variable, for a setting of its own.
            server = subprocess.Popen([program, "serve", folder / "config.yml"], stdout=output, stderr=output, env={})

        def address():
            assert server.poll() is None, log.read_text()
            return re.search(r"listening on (127\.0\.0\.1:\d+)", log.read_text())

        try:
            yield until(address, "the registry to listen", 60)[1]
        finally:
            server.kill()
            server.wait()


@dataclass(frozen=True)
class Entry:
    """A member of a layer, where text or bytes do not say enough."""

    data: bytes = b""
    mode: int = 0o644
    type: bytes = tarfile.REGTYPE
    target: str = ""


FOLDER = Entry(mode=0o755, type=tarfile.DIRTYPE)


def executable(text):
    return Entry(text.encode(), 0o755)


def symlink(target):
    return Entry(mode=0o777, type=tarfile.SYMTYPE, target=str(target))


def hard_link(target):
    return Entry(type=tarfile.LNKTYPE, target=str(target))


def layer(content, compression="gzip"):
    """A layer of a folder, or of a mapping from names to text, bytes or an Entry. Also `zstd`, or None for plain."""
    blob = io.BytesIO()
    packed = {
        "gzip": lambda: gzip.GzipFile(fileobj=blob, mode="wb", compresslevel=1, mtime=0),
        "zstd": lambda: zstd.ZstdFile(blob, "wb"),
        None: lambda: blob,
    }[compression]()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        if isinstance(content, Path):
            for child in sorted(content.iterdir()):
                archive.add(child, child.name, filter=_owned_by_root)
        else:
            for name, value in content.items():
                _add(archive, name, value)
    if compression:
        packed.close()
    return blob.getvalue()


def push(address, name, tag, layers, env=None, workdir="", docker=False, **config):
    """Upload an image, as OCI or in Docker's format, and return its reference. `config` overrides config fields."""
    descriptors = [_upload(address, name, blob) | {"mediaType": _layer_type(blob, docker)} for blob in layers]
    variables = [f"{key}={value}" for key, value in ({"PATH": PATH} | (env or {})).items()]
    config = {
        "architecture": ARCHITECTURE,
        "os": "linux",
        "created": "2023-11-14T22:13:20Z",
        "config": {"Env": variables, "WorkingDir": workdir, "Cmd": ["/bin/sh"]},
        "rootfs": {"type": "layers", "diff_ids": [_diff_id(blob) for blob in layers]},
        "history": [{"created_by": "tests"} for _ in layers],
    } | config
    config_type = f"{_DOCKER}.container.image.v1+json" if docker else f"{_OCI}.config.v1+json"
    manifest = {
        "mediaType": f"{_DOCKER}.distribution.manifest.v2+json" if docker else f"{_OCI}.manifest.v1+json",
        "config": _upload(address, name, json.dumps(config).encode()) | {"mediaType": config_type},
        "layers": descriptors,
    }
    return _put_manifest(address, name, tag, manifest)


def push_index(address, name, tag, tags_by_platform, docker=False):
    """Upload an index over tags of `name`. Platforms are spelled `linux/amd64` or `linux/amd64/v3`."""
    entries = [
        manifest_of(address, name, member)
        | {"platform": dict(zip(("os", "architecture", "variant"), spelled.split("/"), strict=False))}
        for spelled, member in tags_by_platform.items()
    ]
    kind = f"{_DOCKER}.distribution.manifest.list.v2+json" if docker else f"{_OCI}.index.v1+json"
    return _put_manifest(address, name, tag, {"mediaType": kind, "manifests": entries})


def manifest_of(address, name, tag):
    """The descriptor of a tag's manifest."""
    accept = f"{_OCI}.manifest.v1+json, {_DOCKER}.distribution.manifest.v2+json"
    headers = _request(address, "HEAD", f"/v2/{name}/manifests/{tag}", headers={"Accept": accept})
    size = int(headers["Content-Length"])
    return {"mediaType": headers["Content-Type"], "digest": headers["Docker-Content-Digest"], "size": size}


def digest_of(blob):
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


def _add(archive, name, value):
    entry = value if isinstance(value, Entry) else Entry(value.encode() if isinstance(value, str) else value)
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.linkname = entry.type, entry.mode, entry.target
    member.size, member.mtime = len(entry.data), MTIME
    archive.addfile(member, io.BytesIO(entry.data))


def _owned_by_root(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = int(member.mtime)
    return member


def _layer_type(blob, docker):
    if docker:
        return f"{_DOCKER}.image.rootfs.diff.tar.gzip"
    suffix = "+gzip" if blob.startswith(_GZIP_MAGIC) else "+zstd" if blob.startswith(_ZSTD_MAGIC) else ""
    return f"{_OCI}.layer.v1.tar{suffix}"


def _diff_id(blob):
    if not blob.startswith((_GZIP_MAGIC, _ZSTD_MAGIC)):
        return digest_of(blob)
    with (gzip if blob.startswith(_GZIP_MAGIC) else zstd).open(io.BytesIO(blob)) as plain:
        return f"sha256:{hashlib.file_digest(plain, 'sha256').hexdigest()}"


def _upload(address, name, blob):
    digest = digest_of(blob)
    if not _request(address, "HEAD", f"/v2/{name}/blobs/{digest}"):
        place = urlsplit(_request(address, "POST", f"/v2/{name}/blobs/uploads/")["Location"])
        _request(address, "PUT", f"{place.path}?{place.query}&digest={digest}", blob)
    return {"digest": digest, "size": len(blob)}


def _put_manifest(address, name, tag, manifest):
    body = json.dumps({"schemaVersion": 2} | manifest).encode()
    _request(address, "PUT", f"/v2/{name}/manifests/{tag}", body, {"Content-Type": manifest["mediaType"]})
    return f"{address}/{name}:{tag}"


def _request(address, method, path, body=None, headers=None):
    with closing(http.client.HTTPConnection(address, timeout=300)) as connection:
        connection.request(method, path, body, {"Authorization": BASIC} | (headers or {}))
        response = connection.getresponse()
        if (method, response.status) == ("HEAD", 404):
            return None
        assert response.status < 300, f"{method} {path}: {response.status} {response.read()}"
        return response.headers
