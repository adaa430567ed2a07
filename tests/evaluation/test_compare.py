from dataclasses import replace

import pytest

from appliance.errors import UserError
from appliance.evaluation.compare import compare_scores, load_scores
from appliance.evaluation.conditions import recipe_conditions
from appliance.evaluation.folder import EvalDescription, evaluation_folder, open_evaluation
from appliance.recipe.loading import load_recipe
from appliance.store.rewind import rewind
from appliance.store.writer import Writer
from tests.support.commands import appliance, as_json
from tests.support.evaluations import evaluated, held_out, played
from tests.support.stores import stored_run
from tests.trainers.export.runs import run_of

BEFORE, AFTER = [1] * 10 + [0] * 30, [0] + [1] * 24 + [0] * 15


def evaluation(name, rewards, *words):
    conditions = recipe_conditions(load_recipe("starter", words))
    description = EvalDescription("m", conditions, [f"t{n}" for n in range(len(rewards))], 1)
    with open_evaluation(evaluation_folder(name), description, {}, None) as store:
        played(store, rewards)


@pytest.fixture
def store(state):
    store = Writer(run_of("a/model").store)
    store.add_eval(0, played(store, BEFORE), 40, 0)
    # Neither an evaluation of discarded weights nor one that was interrupted counts.
    store.add_eval(9, played(store, [1] * 40, 9), 40, 0)
    rewind(store, 0, {})
    played(store, [1] * 40, 9)
    store.add_eval(9, played(store, AFTER, 9), 40, 0)
    for step in (0, 9):
        store.set_eval_conditions(step, recipe_conditions(load_recipe("starter")))
    yield store
    store.close()


@pytest.mark.slow
def test_a_run_alone_is_its_first_evaluation_against_its_last(store):
    found = as_json("compare", "run")
    assert (found["a"]["name"], found["b"]["name"], found["verdict"]) == ("run:0", "run:9", "better")
    assert (found["difference"]["value"], found["worse_on"], found["warnings"]) == (0.35, ["t0"], [])
    # Bonett and Price: (16 - 2) / 42, and 1.96 * sqrt((18 / 42 - (14 / 42) ** 2) / 42) to each side.
    assert (found["difference"]["low"], found["difference"]["high"]) == pytest.approx((0.1629, 0.5037), abs=1e-4)
    assert "run:0 is worse than run:9." in appliance("compare", "run", "run:0").stdout


def test_a_small_gain_is_unclear_and_what_differs_is_named(store):
    words = ["agent.name=builtin", "model.context=1024", "eval.temperature=0"]
    words += ["agent.max_turns=2", "agent.max_turn_tokens=40"]
    evaluation("mine", [1] * 11 + [0] * 18 + [None], *words)
    found = compare_scores(*load_scores("run:0", "mine"))
    assert (found.verdict, found.difference.tasks, found.a.pass_at_1.value) == ("unclear", 29, 10 / 29)
    assert sorted(found.warnings) == [
        "The agent differs: agent.name is 'rewrite' against 'builtin'.",
        "The budget differs: model.context is 512 against 1024.",
        "The tasks differ: run:0 has 40 and mine has 29. Only the 29 that they share count.",
        "The temperature differs: eval.temperature is 1.0 against 0.0.",
        "mine lacks a score for 1 episodes.",
    ]


def test_a_runs_evaluation_keeps_the_conditions_that_it_had(store):
    store.set_eval_conditions(0, {"agent": {"max_turns": 7}})
    assert compare_scores(*load_scores("run", None)).warnings == ["The budget differs: agent.max_turns is 7 against 2."]


def test_tasks_that_were_edited_under_their_ids_show_no_gain(state):
    _, store = stored_run()
    easier = [replace(task, test_command="true") for task in held_out(40)]
    evaluated(store, 0, [0] * 40)
    evaluated(store, 1, [1] * 30 + [0] * 10, tasks=[*easier[:30], *held_out(40)[30:]])
    found = compare_scores(*load_scores("run", None))
    assert (found.verdict, found.difference.value, found.difference.tasks) == ("unclear", 0, 10)
    assert found.warnings == [
        "The tasks differ: 30 have the same id and other content, such as t0. Only the 10 that are the same count."
    ]
    evaluated(store, 2, [1] * 40, tasks=easier)
    with pytest.raises(UserError, match="The 40 with the same id differ in content"):
        compare_scores(*load_scores("run", None))


def test_a_runs_evaluations_have_every_condition_that_eval_has(state):
    _, store = stored_run()
    evaluated(store, 0, BEFORE)
    evaluated(store, 1, AFTER, "model.thinking=false", "sandbox.processes=9")
    assert compare_scores(*load_scores("run", None)).warnings == [
        "The set-up differs: model.thinking is 'auto' against False.",
        "The sandbox differs: sandbox.processes is 512 against 9.",
    ]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("run:4", "run", "Choose one of 0, 9"),
        ("run", "emptx", "Did you mean 'empty'"),
        ("empty", None, "Name two"),
        ("run", "empty", "no scored task in common"),
    ],
)
def test_mistakes_are_named(store, first, second, expected):
    evaluation("empty", [None])
    with pytest.raises(UserError, match=expected):
        compare_scores(*load_scores(first, second))
