"""The real hub client, against a mock hub on loopback that serves synthetic rows."""

import hashlib
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.commands import appliance, as_json
from tests.support.tasks import row as own_row
from tests.tasks.synthetic import jsonl, parquet, swe_row

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("state")]

COMMITS = {"main": "1" * 40, "v1": "2" * 40}
CARD = b"""---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/part-*}
  - {split: validation, path: held.jsonl}
---
"""
REFUSED_MODELS = """
from appliance.errors import UserError
from appliance.trainers.model.download import config_folder
from appliance.recipe.schema import ModelConfig

for status in (401, 403, 404):
    try:
        config_folder(ModelConfig(name=f"org/refused-{status}"))
    except UserError as error:
        print(error.cause, error.fix)
"""
DOWNLOAD = """
import os
from appliance.trainers.model.download import model_folder
from appliance.recipe.schema import ModelConfig

print(*sorted(os.listdir(model_folder(ModelConfig(name="org/set"), lambda *_: None))))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if refused := re.search(r"/org/refused-(\d+)", self.path):
            return self.reply(int(refused[1]), b"", {})
        words = re.sub(r"^(/api)?(/datasets|/models)?/", "", unquote(urlsplit(self.path).path)).split("/", 4)
        name, action, revision, path = "/".join(words[:2]), *[*words[2:], "", "main", ""][:2], "".join(words[4:])
        self.server.asked.append(f"{action} {path}")
        commit = COMMITS.get(revision or "main", revision)
        if name == "org/gated" and action == "resolve":
            return self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        if name not in ("org/set", "org/gated"):
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if commit not in self.server.files:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.files[commit]
        if action == "resolve" and path not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            return self.reply(
                200, files[path], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[path]).hexdigest()}
            )
        tree = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]
        about = {"id": name, "sha": self.server.announced or commit}
        return self.reply(200, json.dumps(tree if action == "tree" else about).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.announced = [], None
    server.files = {
        COMMITS["main"]: {
            "README.md": CARD,
            "data/part-0.parquet": parquet([swe_row(number=1)]),
            "data/part-1.parquet": parquet([swe_row(number=2)]),
            "held.jsonl": jsonl([swe_row(number=3)]),
        },
        COMMITS["v1"]: {"data/test-00000-of-00001.parquet": parquet([swe_row(number=4)])},
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def shown(*words):
    return [(each["id"][-1], each["split"]) for each in as_json("tasks", "show", "org/set", *words)]


def test_only_the_asked_split_is_fetched_and_it_then_reads_offline(hub, monkeypatch):
    train, old = [("1", "train"), ("2", "train")], [("4", "test")]
    assert (shown("--split", "train"), shown("--revision", "v1")) == (train, old)
    assert "resolve held.jsonl" not in hub.asked and "resolve data/part-1.parquet" in hub.asked
    hub.shutdown()
    hub.server_close()
    assert shown("--split", "train") == train
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert shown("--revision", "v1") == shown("--revision", COMMITS["v1"]) == old
    done = appliance("tasks", "show", "org/set", "--split", "validation", check=False)
    assert done.returncode == 1 and "not in the cache" in done.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("org/absent", "/org/absent, and the hub has no data set"),
        ("org/gated", "Accept its terms"),
        ("org/refused-403", "HTTP 403"),
        ("org/set --revision v9", "no revision 'v9'"),
        ("org/set --split test", "one of: train, validation"),
    ],
)
def test_a_mistake_is_explained(hub, words, expected):
    done = appliance("tasks", "show", *words.split(), check=False)
    assert done.returncode == 2 and expected in done.stderr and "Fix: " in done.stderr


def test_a_refused_model_is_not_blamed_on_the_network(hub):
    # The hub's client reads its variables as it is imported, so this needs a process of its own.
    done = subprocess.run([sys.executable, "-c", REFUSED_MODELS], capture_output=True, text=True, check=True)
    unauthorised, forbidden, absent = done.stdout.splitlines()
    assert "HTTP 403" in forbidden
    assert all("HF_TOKEN" in line and "disk" not in line for line in (unauthorised, forbidden, absent))


def test_a_data_set_cannot_name_a_folder_of_this_machine(hub, tmp_path):
    hub.files[COMMITS["main"]] = {"tasks.jsonl": jsonl([own_row(tmp_path, repo_path=str(tmp_path / "repo"))])}
    assert "has a repo_path" in appliance("tasks", "show", "org/set", check=False).stderr


def test_a_plan_asks_the_hub_nothing_about_tasks(hub, real_model):
    plan = as_json("plan", "starter", f"model.name={real_model}", "tasks.source=org/set", "eval.source=org/gated")
    assert plan["recipe"]["tasks"]["source"] == "org/set" and not hub.asked
    assert "org/set is no local path, so it is read from the hub." in plan["notes"]


def test_a_model_comes_from_a_mirror_that_names_a_commit_which_it_lacks(hub, monkeypatch):
    def download():
        return subprocess.run([sys.executable, "-c", DOWNLOAD], capture_output=True, text=True)

    assert "has no config.json" in download().stderr

    hub.files[COMMITS["main"]] = {"config.json": b"{}", "model.safetensors": b"weights", "training.bin": b""}
    hub.announced = "3" * 40
    assert download().stdout == "config.json model.safetensors\n"

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert download().stdout == "config.json model.safetensors\n"
