"""When two scores compare."""

import shutil
import subprocess
from dataclasses import replace

import pytest

from appliance.evaluation.conditions import incomparable, score_conditions
from appliance.evaluation.task_digests import task_digests
from appliance.recipe.loading import load_recipe
from appliance.records import Task
from appliance.tasks.loading import load_tasks
from tests.support.tasks import make_task, row, write_rows

TASK = Task("t", "It is wrong.", "a fix", "tests", ("a", "b"), ("c",), "pytest", "an/image:1", base_commit="abc")


def digest_of(task):
    return task_digests([task])[task.id]


@pytest.mark.parametrize(
    "changes",
    [
        *({name: "other"} for name in ("problem", "patch", "test_patch", "setup_patch", "test_command", "image")),
        {"base_commit": "def"},
        {"fail_to_pass": ("a",), "pass_to_pass": ("b", "c")},
        {"test_timeout": 5},
    ],
    ids=str,
)
def test_what_the_agent_or_the_grader_gets_is_a_tasks_content(changes):
    assert digest_of(replace(TASK, **changes)) != digest_of(TASK)


def test_a_stored_digest_stays_valid_whatever_we_derive():
    derived = {"activate": "conda activate x", "rebuild_command": "make", "hidden_paths": ("a",), "format": "swe-gym"}
    same = replace(TASK, fail_to_pass=("b", "a"), split="test", test_timeout=0.0, **derived)
    assert digest_of(same) == digest_of(TASK) == "efb04370a24ff8a3"


@pytest.mark.parametrize("committed", [False, True])
def test_a_repository_counts_by_its_content_and_not_by_its_place(state, tmp_path, committed):
    def commit(folder):
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "A change"]) if committed else ():
            subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], cwd=folder, check=True)

    (tmp_path / "here").mkdir()
    here = make_task(tmp_path / "here", base_commit="HEAD" if committed else "")
    commit(here.repo_path)
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    (there,) = load_tasks(tmp_path / "there/tasks.jsonl")
    assert digest_of(there) == digest_of(here)
    (there.repo_path / "maths.py").write_text("def mean(numbers): ...\n")
    commit(there.repo_path)
    assert digest_of(there) != digest_of(here)


def test_other_tasks_inside_the_repository_change_nothing(state, tmp_path):
    first = row(tmp_path, repo_path=".")
    before = digest_of(load_tasks(write_rows(tmp_path, [first]))[0])
    shutil.copy(tmp_path / "tasks.jsonl", tmp_path / "more.jsonl")
    assert digest_of(load_tasks(write_rows(tmp_path, [first, first | {"instance_id": "new"}]))[0]) == before


@pytest.mark.parametrize(
    ("word", "matters"),
    [
        *((word, True) for word in ("model.thinking=false", "model.tool_format=hermes", "eval.temperature=0")),
        *((word, True) for word in ("sandbox.memory_mib=99", "sandbox.command_timeout=5", "agent.timeout=5")),
        *((word, False) for word in ("eval.samples=7", "train.lr=0.5", "sandbox.hub_mirror=mirror.example")),
    ],
)
def test_which_settings_matter(word, matters):
    before, after = (score_conditions(load_recipe("starter", words), {}) for words in ([], [word]))
    assert incomparable(before, after) == ([word.partition("=")[0]] if matters else [])


def test_the_agents_files_matter_by_their_content(tmp_path):
    (script := tmp_path / "agent.sh").write_text("true")
    recipe = load_recipe("starter", ["agent.name=command", "agent.command=sh agent.sh", f"agent.folder={tmp_path}"])
    before = score_conditions(recipe, {})
    script.write_text("true")
    assert incomparable(before, score_conditions(recipe, {})) == []
    script.write_text("exit")
    assert incomparable(before, score_conditions(recipe, {})) == ["the agent's code"]


def test_an_agent_that_has_only_moved_still_compares(tmp_path):
    def conditions(place, result):
        (folder := tmp_path / place).mkdir()
        (folder / "own.py").write_text(f"class Own:\n    async def run(self, attempt):\n        return {result}\n")
        return score_conditions(load_recipe("starter", [f"agent.name={folder}/own.py:Own"]), {})

    before = conditions("here", None)
    assert incomparable(before, conditions("there", None)) == []
    assert incomparable(before, conditions("edited", 1)) == ["the agent's code"]
