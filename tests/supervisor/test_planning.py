import os

import pytest

from appliance.errors import UserError
from appliance.machine import detect, headroom
from appliance.machine.detect import Machine, this_machine
from appliance.plan.plan import open_ports, recipe_notes
from appliance.recipe.loading import dump_recipe, load_recipe
from appliance.store.folder import run_folder
from appliance.supervisor.planning import planned
from appliance.supervisor.setup import set_up
from tests.plan.published import CLUSTER_RECIPE, box, config_folder

IDLE = Machine(gpus=[], cpus=4, memory_gib=64, disk_gib=100)
BUSY = IDLE.model_copy(update={"busy_cpus": 2, "used_memory_gib": 3})


@pytest.fixture
def recipe(tiny_model):
    return lambda *words: load_recipe("single-gpu", [f"model.name={tiny_model}", "model.context=512", *words])


def test_a_busy_machine_gets_fewer_episodes_and_is_told(recipe):
    idle, busy, asked = planned(recipe(), IDLE), planned(recipe(), BUSY), planned(recipe("train.concurrency=99"), BUSY)
    assert [each.recipe.train.concurrency for each in (idle, busy, asked)] == [128, 64, 99]
    assert "2 of 4 cores" in busy.load_notes[0] and "train.concurrency = 128" in busy.load_notes[0]
    assert not idle.load_notes and not asked.load_notes


@pytest.mark.parametrize("first", [IDLE, BUSY])
def test_a_run_keeps_its_concurrency_whatever_the_load_but_not_on_a_smaller_machine(recipe, state, first):
    (folder := run_folder("kept")).create()
    folder.recipe.write_text(dump_recipe(began := planned(recipe(), first).recipe))
    for machine in (IDLE, BUSY):
        assert planned(recipe(), machine, folder).recipe.train.concurrency == began.train.concurrency
    assert planned(recipe(), IDLE.model_copy(update={"cpus": 1}), folder).recipe.train.concurrency == 32


@pytest.mark.parametrize(("minute", "now", "share"), [(4, 9, 0.5), (8, 1, 0), (0, 9, 0), (99, 99, 1)])
def test_cores_are_busy_only_with_work_that_lasts_and_goes_on(monkeypatch, minute, now, share):
    monkeypatch.setattr(headroom, "_ALL_CORES", 8)
    monkeypatch.setattr(headroom, "runnable", lambda: now)
    monkeypatch.setattr(os, "getloadavg", lambda: (minute, 0, 0))
    monkeypatch.setattr(detect, "free_memory_share", lambda: 0.25)
    machine = this_machine()
    assert machine.busy_cpus == round(share * machine.cpus)
    assert machine.free_memory_gib == pytest.approx(machine.memory_gib / 4, abs=0.2)
    assert Machine(**machine.model_dump()) == machine.idle()


def test_slime_spans_nodes_only_on_a_network_that_is_said_to_be_private():
    assert "cluster.private_network = true" in open_ports(shipped := load_recipe(CLUSTER_RECIPE)).fix
    assert "will not start" in recipe_notes(shipped)[0]
    assert not open_ports(load_recipe(CLUSTER_RECIPE, ["cluster.private_network=true"]))
    assert not open_ports(load_recipe("starter", ["cluster.address=auto"]))


async def test_the_refusal_comes_before_any_set_up(tmp_path, state):
    words = [f"model.name={config_folder(tmp_path, 'Qwen3-235B-A22B-Instruct-2507')}"]
    plan = planned(load_recipe(CLUSTER_RECIPE, words), box())
    with pytest.raises(UserError, match="no secret"):
        await set_up(plan, folder=None, store=None, stack=None)
