"""Which checkpoint is kept as the best, on a real store and real folders."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest

from appliance.evaluation.best import best_candidates, keep_best
from appliance.evaluation.conditions import score_conditions
from appliance.evaluation.run_migration import complete_settings, complete_tasks, complete_trained
from appliance.evaluation.task_digests import task_digests
from appliance.recipe.loading import load_recipe
from appliance.records import Task
from appliance.store.rewind import rewind
from appliance.supervisor.recovery import set_aside_voided
from appliance.tasks.held_out import trained_tasks
from appliance.trainers.checkpoints import find_checkpoint
from tests.support.evaluations import evaluated, held_out, played, saved, weights_in
from tests.support.stores import add_trained, stored_run

HALF = [1] * 5 + [0] * 5


class Run:
    def __init__(self):
        self.folder, self.store = stored_run()

    def scores(self, step, rewards, *words, **options):
        """Save and evaluate a step. Returns the name of the best checkpoint."""
        if step:
            saved(self.folder, self.store, step, f"step {step}".encode())
        evaluated(self.store, step, rewards, *words, **options)
        self.notes = keep_best(self.folder, best_candidates(self.store))
        return int(best.name[5:]) if (best := self.folder.best()) else None


@pytest.fixture
def run(state):
    return Run()


def test_the_highest_score_wins_and_of_equal_ones_the_later(run):
    assert run.scores(0, HALF) is None
    assert run.scores(1, [1] * 4 + [0] * 6) is None
    assert [run.scores(2, HALF), run.scores(3, HALF), run.scores(4, [0] * 10)] == [2, 3, 3]
    assert [each.name for each in (run.folder.path / "best").iterdir()] == ["step-00000003"]


@pytest.mark.parametrize(
    "later",
    [
        pytest.param([1] * 4 + [None] * 6, id="an outage on the hard tasks"),
        pytest.param([1] * 4 + [0] * 4 + [None] * 2, id="few are unscored, and raise the rate to a tie"),
        pytest.param([1] * 6 + [None] * 4, id="more are solved, and many are unscored"),
        pytest.param([1] * 5, id="the hard tasks could not be checked, and were never played"),
        pytest.param([[1, None]] * 8 + [[None, None]] * 2, id="with more samples"),
    ],
)
def test_unscored_episodes_never_win(run, later):
    run.scores(1, HALF)
    assert run.scores(2, later, tasks=held_out(10)) == 1
    assert weights_in(run.folder.best()) == b"step 1"


def test_a_few_unscored_episodes_or_other_samples_do_not_keep_a_better_step_from_winning(run):
    run.scores(1, HALF)
    assert run.scores(2, [1] * 6 + [0] * 3 + [None]) == 2
    assert run.scores(3, [[1, 0]] * 10, "eval.samples=2") == 2
    assert run.scores(4, [[1, 1]] * 7 + [[0, 0]] * 3, "eval.samples=2", "train.lr=0.1", "sandbox.parallel_pulls=1") == 4
    assert not run.notes


@pytest.mark.parametrize(
    ("words", "tasks"),
    [
        (["model.thinking=false"], None),
        (["sandbox.command_timeout=5"], None),
        ([], [replace(task, test_command="true") for task in held_out(10)]),
    ],
)
def test_other_conditions_begin_a_new_contest_and_the_earlier_best_is_kept(run, words, tasks):
    run.scores(1, [1] * 10)
    assert run.scores(2, HALF, *words, tasks=tasks) == 2
    earlier = run.folder.path / "checkpoints/earlier-best-step-00000001"
    assert weights_in(earlier) == b"step 1" and str(earlier) in run.notes[0]


def test_a_step_that_is_trained_again_brings_its_new_weights(run):
    run.scores(3, HALF)
    shutil.rmtree(run.folder.checkpoint(3))
    rewind(run.store, 2, {})
    saved(run.folder, run.store, 3, b"the second step 3")
    evaluated(run.store, 3, HALF)
    keep_best(run.folder, best_candidates(run.store))
    assert weights_in(run.folder.best()) == b"the second step 3"


def test_a_winner_whose_weights_are_gone_gives_way(run):
    run.scores(1, [1] * 10)
    for name in ("checkpoints", "best"):
        shutil.rmtree(run.folder.path / name)
    assert run.scores(2, HALF) == 2


@pytest.mark.parametrize(
    ("words", "count", "expected"), [([], 10, 1), (["model.thinking=false"], 10, 2), ([], 9, 2)], ids=str
)
def test_a_run_of_the_first_release_keeps_its_best_unless_the_conditions_change(run, words, count, expected):
    settings = load_recipe("starter").model_dump(include={"agent": True, "model": {"context"}, "eval": {"temperature"}})
    conditions = repr((settings, [f"t{n}" for n in range(10)]))
    run.store.set(evaluated_with=conditions, contest=hashlib.sha256(conditions.encode()).hexdigest(), comparable_from=0)
    run.store.set(**{"eval_conditions/1": json.dumps(settings)})
    run.store.add_eval(1, played(run.store, [1] * 10, 1), 10, 0)
    shutil.copytree(saved(run.folder, run.store, 1), run.folder.path / "best/step-00000001")

    digests = task_digests(held_out(count))
    complete_settings(run.store)
    notes = complete_tasks(run.store, score_conditions(load_recipe("starter", words), digests), digests)
    assert len(notes) == (count == 10)
    assert run.scores(2, HALF[:count], *words) == expected


def test_the_earlier_best_can_be_exported_and_wins_again_under_its_own_conditions(run):
    run.scores(1, [1] * 10)
    shutil.rmtree(run.folder.checkpoint(1))
    run.scores(2, HALF, "eval.temperature=0")
    assert weights_in(find_checkpoint(run.folder, 1).path) == b"step 1"
    assert run.scores(3, HALF) == 1
    assert weights_in(run.folder.best()) == b"step 1"
    assert list(map(weights_in, run.folder.earlier_best())) == [b"step 2"]


def test_an_earlier_best_of_a_voided_step_cannot_come_back(run):
    run.scores(3, [1] * 10)
    run.scores(4, HALF, "eval.temperature=0")
    set_aside_voided(run.folder, run.store, 2)
    assert run.folder.earlier_best() == []
    assert weights_in(run.folder.path / "checkpoints/voided-step-00000003") == b"step 3"


def test_the_tasks_that_the_first_release_trained_on_are_known_by_content_after_a_resume(run):
    task = Task("t0", "The mean is wrong.", patch="+ the fix")
    add_trained(run.store, 1, task)
    with run.store.db:
        run.store.db.execute("DELETE FROM trained_tasks")
    complete_trained(run.store, {"t0": task})
    assert trained_tasks(run.folder) == [task]
