"""The stored fixtures of the first release, and how they are unpacked into the folder where they were made.

That release knew an evaluation's tasks by their absolute path and their commit, and a model by the names, sizes and
times of its files. So all of these are made again exactly, and no stored identity needs an edit.
"""

import fcntl
import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

STORED = Path(__file__).resolve().with_name("stored")

WORK = Path("/tmp/appliance-released")
HOME = WORK / "home"
MODEL = WORK / "model"
PROJECT = WORK / "project"
RECIPE = PROJECT / "coin.toml"
TASK_FILE = PROJECT / "tasks.jsonl"
DEMONSTRATIONS = PROJECT / "demonstrations.jsonl"

RUN = "coin"
EVAL_COMMAND = ("eval", RECIPE, "eval.samples=4", "train.concurrency=1")
SFT_OPTIONS = ("--epochs", 10, "--batch-size", 2, "--lora-rank", 1, "--lr", 0.01)
SFT_COMMAND = ("gym", "sft", DEMONSTRATIONS, RECIPE, "--out", WORK / "tuned", *SFT_OPTIONS)

_MODEL_TIME = 1_700_000_000
_GIT_VARIABLES = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_SYSTEM": os.devnull,
    "GIT_AUTHOR_NAME": "Author",
    "GIT_AUTHOR_EMAIL": "author@example.com",
    "GIT_AUTHOR_DATE": "2025-01-01T00:00:00Z",
    "GIT_COMMITTER_NAME": "Author",
    "GIT_COMMITTER_EMAIL": "author@example.com",
    "GIT_COMMITTER_DATE": "2025-01-01T00:00:00Z",
}


@contextmanager
def empty_work_folder():
    """Hold WORK for one user at a time. Its path is fixed, so parallel tests wait for their turn."""
    lock = os.open(WORK.with_suffix(".lock"), os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A killed test leaves its folder behind.
        shutil.rmtree(WORK, ignore_errors=True)
        WORK.mkdir()
        try:
            yield
        finally:
            shutil.rmtree(WORK)
    finally:
        os.close(lock)


def commit_repository():
    """Make the tasks' repository, and return its commit, which is the same on every machine."""
    repository = PROJECT / "repo"
    repository.mkdir(parents=True)
    (repository / "notes.txt").write_text("Toss a coin.\n")

    def git(*words):
        environment = {"PATH": os.environ["PATH"]} | _GIT_VARIABLES
        return subprocess.check_output(["git", *words], cwd=repository, env=environment, text=True)

    git("init", "--quiet", "--initial-branch=main", "--object-format=sha1")
    git("add", ".")
    git("commit", "--quiet", "--message=Start")
    return git("rev-parse", "HEAD").strip()


def complete_model(tiny_model):
    """Add weights and a tokenizer to the config in MODEL, and give all files a fixed time. Return their sizes."""
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tiny_model / name, MODEL / name)
    sizes = {}
    for path in sorted(MODEL.iterdir()):
        os.utime(path, (_MODEL_TIME, _MODEL_TIME))
        sizes[path.name] = path.stat().st_size
    return sizes


def unpack(tiny_model):
    """Fill the empty WORK with what the release left there."""
    shutil.copytree(STORED / "work", WORK, dirs_exist_ok=True)
    for dump in list(HOME.rglob("run.sql")):
        with closing(sqlite3.connect(dump.with_suffix(".sqlite"))) as store:
            store.executescript(dump.read_text())
        dump.unlink()
    commit_repository()
    sizes = complete_model(tiny_model)
    assert sizes == recorded("model_sizes"), "The tiny model's files have other sizes now. Run make_fixtures.py."


def recorded(name):
    """Return what was noted under this name when the fixtures were made, such as the output of a command."""
    return json.loads((STORED / "recorded" / f"{name}.json").read_text())


def query(folder, statement):
    """Return the rows that a statement selects from the store of a run or an evaluation."""
    with closing(sqlite3.connect(f"{(folder / 'run.sqlite').as_uri()}?mode=ro", uri=True)) as store:
        return store.execute(statement).fetchall()
