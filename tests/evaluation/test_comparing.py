import json

import pytest

from appliance.errors import UserError
from appliance.evaluation.comparing import compared, pair_named
from appliance.evaluation.conditions import recipe_conditions
from appliance.evaluation.folder import Description, evaluation_folder, opened
from appliance.recipe.loading import load_recipe
from appliance.records import Ending, Episode, Task
from appliance.store.rewind import rewind
from appliance.store.writer import Writer
from tests.export.runs import run_of
from tests.support.commands import appliance, as_json

BEFORE, AFTER = [1] * 10 + [0] * 30, [0] + [1] * 24 + [0] * 15


def played(store, rewards, step=0):
    groups = [store.begin_group("eval", Task(f"t{n}", ""), 0, step) for n in range(len(rewards))]
    for group, reward in zip(groups, rewards, strict=True):
        ending = Ending.INFRA_ERROR if reward is None else Ending.FINISHED
        group.episodes.append(Episode(store.begin_episode(group, 0), ending=ending, reward=reward))
        store.end_episode(group.episodes[0], None)
    return groups


def evaluation(name, rewards, *words):
    conditions = recipe_conditions(load_recipe("starter", words))
    with opened(
        evaluation_folder(name), Description("m", conditions, [f"t{n}" for n in range(len(rewards))], 1)
    ) as store:
        played(store, rewards)


@pytest.fixture
def store(state):
    store = Writer(run_of("a/model").store)
    store.add_eval(0, played(store, BEFORE), 40, 0)
    # Neither an evaluation of discarded weights nor one that was interrupted counts.
    store.add_eval(9, played(store, [1] * 40, 9), 40, 0)
    rewind(store.db, 0, {})
    played(store, [1] * 40, 9)
    store.add_eval(9, played(store, AFTER, 9), 40, 0)
    yield store
    store.close()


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
    found = compared(*pair_named("run:0", "mine"))
    assert (found.verdict, found.difference.tasks, found.a.pass_at_1.value) == ("unclear", 29, 10 / 29)
    assert sorted(found.warnings) == [
        "The agent differs: agent.name is 'rewrite' against 'builtin'.",
        "The budget differs: model.context is 512 against 1024.",
        "The tasks differ: run:0 has 40 and mine has 29. Only the 29 that they share count.",
        "The temperature differs: eval.temperature is 1.0 against 0.0.",
        "mine lacks a score for 1 episodes.",
    ]


def test_a_runs_evaluation_keeps_the_conditions_that_it_had(store):
    store.set(**{"eval_conditions/0": json.dumps({"agent": {"max_turns": 7}})})
    assert compared(*pair_named("run", None)).warnings == ["The budget differs: agent.max_turns is 7 against 2."]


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
        compared(*pair_named(first, second))
