"""Evaluations that the first release stored go on and compare."""

import json
import os
from dataclasses import asdict, replace

import pytest

from appliance.errors import UserError
from appliance.evaluation.compare import compare_scores, load_scores
from appliance.evaluation.conditions import MODEL, TASKS, score_conditions
from appliance.evaluation.folder import (
    FACT,
    EvalDescription,
    default_folder,
    evaluation_folder,
    evaluations_home,
    open_evaluation,
)
from appliance.evaluation.migration import older_conditions, upgrade_conditions
from appliance.evaluation.results import missing_samples
from appliance.evaluation.target import EvalTarget, files_digest, model_target
from appliance.evaluation.task_digests import task_digests
from appliance.recipe.loading import load_recipe
from appliance.recipe.schema import ModelConfig
from appliance.records import Task
from appliance.store.writer import Writer
from tests.support.evaluations import evaluated, played, safetensors
from tests.support.stores import stored_run

OWN = [Task(f"t{n}", f"Problem {n}", test_command="pytest", image="an/image:1", format="appliance") for n in range(2)]
PUBLIC = [replace(task, format="swe-gym", activate="conda activate testbed") for task in OWN]
RECIPE = load_recipe("starter", ["tasks.source=org/set"])
TARGET = EvalTarget("m", "weights")
pytestmark = pytest.mark.usefixtures("state")


def today(tasks):
    return score_conditions(RECIPE, task_digests(tasks)) | {MODEL: "weights"}


def begun_by_the_first_release(tasks):
    """It has played the first of its tasks."""
    (folder := evaluation_folder("m-0123abcd")).create()
    store = Writer(folder.store)
    description = EvalDescription("m", older_conditions(today(tasks), RECIPE, TARGET, tasks), ["t0", "t1"], 1)
    store.set(**{FACT: json.dumps(asdict(description))})
    played(store, [1])
    store.db.executescript("DROP TABLE task_digests; DROP TABLE trained_tasks; DROP TABLE prompts")
    store.close()
    return folder


def missing(tasks, folder=None):
    """What the same command would play today."""

    def upgrade(stored, ids):
        return upgrade_conditions(today(tasks), RECIPE, TARGET, tasks, stored, ids)

    description = EvalDescription("m", today(tasks), ["t0", "t1"], 1)
    folder = folder or default_folder(evaluations_home(), description, upgrade)
    with open_evaluation(folder, description, task_digests(tasks), upgrade) as store:
        return list(missing_samples(store, description))


def test_the_older_digest_is_the_one_that_the_first_release_computed():
    assert older_conditions(today(OWN), RECIPE, TARGET, OWN)[TASKS] == "86a84d16460c38f5"


def test_the_same_command_finds_it_and_plays_only_what_is_missing():
    begun_by_the_first_release(OWN)
    assert missing(OWN) == missing(OWN) == ["t1"]


def test_it_goes_on_although_we_now_activate_a_public_task_in_another_way():
    begun_by_the_first_release(PUBLIC)
    assert missing([replace(task, activate="source /opt/conda/bin/activate") for task in PUBLIC]) == ["t1"]


def test_it_is_not_mixed_with_edited_tasks():
    folder = begun_by_the_first_release(OWN)
    edited = [replace(task, test_command="true") for task in OWN]
    assert missing(edited) == ["t0", "t1"]
    with pytest.raises(UserError, match=r"other conditions: the tasks\."):
        missing(edited, folder)


def test_it_compares_with_todays_scores_without_a_false_warning():
    begun_by_the_first_release(OWN)
    evaluated(stored_run()[1], 0, [0], tasks=OWN)
    found = compare_scores(*load_scores("m-0123abcd", "run"))
    assert (found.worse_on, found.warnings) == (["t0"], ["m-0123abcd lacks a score for 1 episodes."])


def test_a_model_is_known_by_its_content_and_by_its_times_only_in_an_older_evaluation(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (weights := tmp_path / "model.safetensors").write_bytes(safetensors(b"one"))
    first = model_target(ModelConfig(name=str(tmp_path)), print)
    now, older = today(OWN) | {MODEL: first.identity}, {MODEL: files_digest(tmp_path.iterdir())}
    assert upgrade_conditions(now, RECIPE, first, OWN, older, [])[MODEL] == first.identity

    os.utime(weights, (0, 0))
    assert model_target(ModelConfig(name=str(tmp_path)), print).identity == first.identity
    weights.write_bytes(safetensors(b"two"))
    assert model_target(ModelConfig(name=str(tmp_path)), print).identity != first.identity
