"""A script that has the first release write `stored/` again.

    git worktree add /tmp/first-release 9a425a3
    python -m tests.released.make_fixtures /tmp/first-release

It needs the tests' environment and bubblewrap. Never run it to make a test pass after a change to the appliance:
users still have what the release wrote.

`stored/work` is the folder in which the release worked, with each SQLite store as a dump. It lacks the base model's
weights and tokenizer, the tasks' repository, and the files in LEFT_OUT. `stored/recorded` is what the release printed.
"""

import getpass
import json
import os
import platform
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.released.fixtures import (
    DEMONSTRATIONS,
    EVAL_COMMAND,
    HOME,
    MODEL,
    PROJECT,
    RECIPE,
    RUN,
    SFT_COMMAND,
    STORED,
    TASK_FILE,
    WORK,
    commit_repository,
    complete_model,
    empty_work_folder,
    query,
)
from tests.support.commands import until
from tests.support.endpoint import says, scripted_endpoint
from tests.support.models import save_tiny_model

RELEASED_COMMIT = "9a425a3"
TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Logs name the machine's paths. A fine-tune's checkpoint holds a model card and a 3 MB tokenizer, which nothing reads.
LEFT_OUT = ("*.log", "README.md", "tokenizer*.json", "__pycache__", "run.sqlite*")

AGENT = '''"""An agent that lets one sampled token decide whether it solves the task."""

from appliance.agents import Message


class Coin:
    async def run(self, attempt):
        reply = await attempt.chat.reply(Message("user", "Heads or tails?"))
        if len(reply) % 2 == 0:
            await attempt.sandbox.write_text("won", "yes\\n")
'''

RECIPE_TEXT = f"""model = {{name = "{MODEL}", context = 128}}
tasks = {{source = "tasks.jsonl", admission_runs = 1}}
sandbox.runtime = "bubblewrap"
agent = {{name = "coin.py:Coin", max_turn_tokens = 1}}
eval = {{samples = 2, every = 1}}
health = {{pilot = false, pause = false}}
train = {{steps = 50, groups = 2, group_size = 4, lr = 1e-2, updates_per_step = 1, lora_rank = 1, save_every = 1}}
"""


class Release:
    """The `appliance` command of the released checkout."""

    def __init__(self, checkout):
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True)
        changes = subprocess.check_output(["git", "status", "--porcelain"], cwd=checkout, text=True)
        if changes or not commit.startswith(RELEASED_COMMIT):
            sys.exit(f"{checkout} is not a clean checkout of {RELEASED_COMMIT}.")
        self._environment = os.environ | {"PYTHONPATH": str(checkout), "APPLIANCE_HOME": str(HOME)}

    def _start(self, words):
        command = [sys.executable, "-P", "-m", "appliance", *map(str, words)]
        return subprocess.Popen(command, cwd=WORK, env=self._environment, stdout=subprocess.PIPE, text=True)

    def run(self, *words):
        with self._start(words) as process:
            output = process.stdout.read()
        assert process.returncode == 0, output
        return output

    def record(self, name, *words):
        record(name, json.loads(self.run(*words, "--json")))

    def interrupt(self, words, when):
        """Run a command, and stop it as soon as `when()` is true."""
        with self._start(words) as process:
            try:
                until(lambda: process.poll() is not None or when(), "the moment to stop")
            finally:
                process.terminate()
        assert process.returncode == 130, "The command ended before it was stopped."


def record(name, value):
    (WORK / "recorded").mkdir(exist_ok=True)
    (WORK / "recorded" / f"{name}.json").write_text(json.dumps(value) + "\n")


def make_model():
    tokenizer = Path(snapshot_download(TOKENIZER_MODEL, allow_patterns="tokenizer*.json"))
    with tempfile.TemporaryDirectory() as scratch:
        tiny_model = save_tiny_model(Path(scratch), "llama", tokenizer)
        MODEL.mkdir()
        shutil.copyfile(tiny_model / "config.json", MODEL / "config.json")
        record("model_sizes", complete_model(tiny_model))


def make_project(release):
    commit = commit_repository()
    with TASK_FILE.open("w") as file:
        for number, split in enumerate(["train"] * 4 + ["test"] * 2):
            row = {
                "format_version": 1,
                "instance_id": f"t{number}",
                "problem_statement": f"Win toss {number}.",
                "repo_path": "repo",
                "base_commit": commit,
                "patch": "--- /dev/null\n+++ b/won\n@@ -0,0 +1 @@\n+yes\n",
                "test_command": "test -e won && echo PASSED won",
                "FAIL_TO_PASS": ["won"],
                "split": split,
            }
            file.write(json.dumps(row) + "\n")
    (PROJECT / "coin.py").write_text(AGENT)
    RECIPE.write_text(RECIPE_TEXT)
    release.record("tasks", "tasks", "show", TASK_FILE)


def make_run(release):
    folder = HOME / "runs" / RUN
    release.run("up", RECIPE, f"run.name={RUN}", "--detach")
    try:
        until(lambda: any(folder.glob("best/step-*")), "a best checkpoint")
    finally:
        release.run("stop", RUN)
    release.record("run_status", "status", RUN)
    release.record("run_episodes", "episodes", RUN)
    release.record("run_episode", "episodes", RUN, "--id", 1)
    release.record("run_comparison", "compare", RUN)


def make_evaluation(release):
    """Stop it in the middle of its second task."""

    def count_scores():
        statement = "SELECT id FROM episodes WHERE reward IS NOT NULL"
        return sum(len(query(store.parent, statement)) for store in HOME.glob("evals/*/run.sqlite"))

    release.interrupt(EVAL_COMMAND, when=lambda: count_scores() >= 5)
    (folder,) = HOME.glob("evals/*")
    release.record("eval_status", "status", folder)
    release.record("eval_episodes", "episodes", folder)
    release.record("eval_comparison", "compare", folder.name, RUN)


def make_demonstrations(release):
    """The tiny model never ends a reply, and a cut reply is not learnt. So a scripted teacher plays."""
    replies = [says(f"It is heads, {number} times in a row.") for number in range(2, 10)]
    with scripted_endpoint(replies) as (url, _):
        teacher = ("--endpoint", url, "--model", "teacher")
        release.run("gym", "collect", RECIPE, "--out", DEMONSTRATIONS, "--samples", 2, *teacher)


def make_finetune(release):
    """Stop it at step 28 of 40, so that most of what it learns is in the checkpoint."""
    release.interrupt(SFT_COMMAND, when=lambda: any(HOME.glob("finetunes/*/checkpoint-28/whole")))


def dump_store(store_path, dump_path):
    """Write a store as SQL, with placeholders for the machine's boot id and kernel."""
    with closing(sqlite3.connect(store_path)) as store:
        statements = list(store.iterdump())
        for pragma in ("user_version", "journal_mode"):
            (value,) = store.execute(f"PRAGMA {pragma}").fetchone()
            statements.append(f"PRAGMA {pragma} = {value};")
    dump = "\n".join(statements) + "\n"
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    dump_path.write_text(dump.replace(boot_id, "an-earlier-boot").replace(platform.platform(), "Linux"))


def store_fixtures():
    shutil.rmtree(STORED, ignore_errors=True)
    shutil.copytree(WORK / "recorded", STORED / "recorded")
    ignore = shutil.ignore_patterns(*LEFT_OUT, "repo", "model.safetensors")
    for name in ("model", "project", "home/runs", "home/evals", "home/finetunes"):
        shutil.copytree(WORK / name, STORED / "work" / name, ignore=ignore)
        for store_path in (WORK / name).glob("*/run.sqlite"):
            dump_store(store_path, STORED / "work" / store_path.relative_to(WORK).with_suffix(".sql"))


def refuse_traces_of_this_machine(checkout):
    traces = [str(checkout), sys.prefix, str(Path.home()), socket.gethostname(), getpass.getuser()]
    pattern = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, traces))})(?!\w)")
    for path in filter(Path.is_file, STORED.rglob("*")):
        if found := pattern.search(path.read_text(errors="ignore")):
            sys.exit(f"{path} names {found[0]}, which belongs to this machine.")


def main(checkout):
    release = Release(checkout)
    with empty_work_folder():
        make_model()
        make_project(release)
        make_run(release)
        make_evaluation(release)
        make_demonstrations(release)
        make_finetune(release)
        store_fixtures()
    refuse_traces_of_this_machine(checkout)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
