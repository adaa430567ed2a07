import asyncio
from random import Random
from statistics import fmean
from types import SimpleNamespace

import pytest

from appliance.errors import InfraError
from appliance.grading.admission import AdmissionDecision
from appliance.records import Ending, Episode, Task, Verdict
from appliance.rollout import task_queue
from appliance.rollout.task_pool import NEW, PoolSampler, TaskPool
from appliance.rollout.task_queue import AdmissionQueue
from appliance.rollout.task_sampler import REDRAWN, epoch_order
from appliance.store.made_tasks import MadeTask, made_tasks
from appliance.store.rewind import used_tasks
from appliance.store.writer import Writer

SOURCE = {name: Task(name, "", image="image") for name in ("always", "never", "half")}
SOLVED = {"always": 2, "never": 0}


class Run:
    """A pool over a real store, whose tasks are solved as their names say, and otherwise half the time."""

    def __init__(self, path):
        self.has_failed = False
        self.solved = dict(SOLVED)
        self.store = Writer(path)
        self.queue = AdmissionQueue(self._decide, lambda *_: None)
        self.sampler = PoolSampler(TaskPool(SOURCE, self.store, made_tasks(self.store)), self.queue, groups=2)
        used = used_tasks(self.store)
        self.sampler.restore(self.store, used)
        order = self.sampler.without_retired(epoch_order(SOURCE, 0, used), len(SOURCE))
        self._draws = self.sampler.draws(self.queue.feed(order, len(SOURCE), ahead=4), "0")

    async def _decide(self, task):
        if task.id == "slow":
            await asyncio.Event().wait()
        if task.id == "unlucky" and not self.has_failed:
            self.has_failed = True
            raise InfraError("The disk is gone.")
        return AdmissionDecision("It is flaky." if task.id == "refused" else "")

    def make(self, *names):
        for name in names:
            row = {"instance_id": name, "problem_statement": "", "FAIL_TO_PASS": ["t"], "test_command": "t"}
            self.store.add_made_task(task := MadeTask(name, "half", "", {}), row, step=0)
            self.sampler.add(task)

    async def play(self, count):
        played = []
        for _ in range(count):
            await asyncio.sleep(0.001)
            epoch, task = await anext(self._draws)
            group = self.store.begin_group("train", task, epoch, 0)
            for rollout in range(2):
                reward = float(rollout < self.solved.get(task.id, 1))
                episode = Episode(self.store.begin_episode(group, rollout), ending=Ending.FINISHED, reward=reward)
                self.store.end_episode(episode, Verdict(reward))
                group.episodes.append(episode)
            self.store.end_group(group, "ready")
            self.sampler.record_group(group)
            played.append((epoch, task.id))
        return played


@pytest.fixture
async def start(tmp_path):
    runs = []
    yield lambda: runs.append(Run(tmp_path / "run.sqlite")) or runs[-1]
    for run in runs:
        run.queue.close()


@pytest.mark.parametrize("resumes", [False, True])
async def test_a_task_with_equal_rewards_retires_for_ever_longer_and_only_a_mixed_one_is_replayed(start, resumes):
    run = start()
    played = await run.play(60)
    played += await (start() if resumes else run).play(140)
    for name in ("always", "never"):
        assert [epoch for epoch, task in played if task == name][:6] == [0, 2, 6, 14, 30, 46]
    assert {task for epoch, task in played if epoch == REDRAWN} == {"half"}


async def test_lucky_groups_do_not_leave_a_long_run_with_the_tasks_that_cannot_be_solved(tmp_path):
    rates = {f"easy-{number}": 0.8 for number in range(30)} | {f"hard-{number}": 0 for number in range(10)}
    source = {name: Task(name, "") for name in rates}
    queue = AdmissionQueue(lambda _: asyncio.sleep(0, AdmissionDecision("")), lambda *_: None)
    sampler = PoolSampler(TaskPool(source, Writer(tmp_path / "run.sqlite")), queue, groups=8)
    order = sampler.without_retired(epoch_order(source, 0, ()), len(source))
    draws = sampler.draws(queue.feed(order, len(source), ahead=16), "0")
    random = Random(0)
    is_mixed = []
    for _ in range(800):
        epoch, task = await anext(draws)
        rewards = [float(random.random() < rates[task.id]) for _ in range(8)]
        scored = [Episode(0, reward=reward) for reward in rewards]
        sampler.record_group(SimpleNamespace(task=task, epoch=epoch, scored=scored))
        is_mixed.append(len(set(rewards)) > 1)
    share_of_plain_epochs = 0.75 * (1 - 0.8**8)
    assert fmean(is_mixed[-200:]) > share_of_plain_epochs


async def test_a_new_task_is_played_once_and_replayed_three_times_even_across_a_resume(start):
    run = start()
    run.make("first", "second", "third")
    played = await run.play(3)
    played += await start().play(60)
    for name in ("first", "second", "third"):
        assert [epoch for epoch, task in played if task == name] == [NEW, REDRAWN, REDRAWN, REDRAWN]


async def share_of_new_tasks(run, solved, groups=100):
    """Keeps new tasks waiting, of each of which so many episodes are solved."""
    played = []
    for _ in range(groups):
        if not run.sampler.unplayed():
            names = [f"made-{len(made_tasks(run.store)) + number}" for number in range(4)]
            run.solved |= dict.fromkeys(names, solved)
            run.make(*names)
        played += await run.play(1)
    return fmean(epoch == NEW for epoch, _ in played)


async def test_new_tasks_that_are_never_solved_get_few_draws_until_they_are(start):
    run = start()
    await share_of_new_tasks(run, solved=0)
    run = start()
    run.solved |= {task.id: 0 for task in made_tasks(run.store)}
    assert 0 < await share_of_new_tasks(run, solved=0) < 0.1
    await share_of_new_tasks(run, solved=1, groups=500)
    assert await share_of_new_tasks(run, solved=1) > 0.2


async def test_no_draw_waits_for_a_new_task_or_takes_one_that_is_refused_or_excluded(start):
    run = start()
    run.make("slow", "refused", "excluded", "good")
    run.queue.excluded.add("excluded")
    assert {task for _, task in await run.play(12)} - SOURCE.keys() == {"good"}
    assert run.sampler.unplayed() == 1


async def test_retired_tasks_are_played_if_the_others_cannot_be(start):
    run = start()
    run.queue.excluded |= {"never", "half"}
    assert [task for _, task in await asyncio.wait_for(run.play(4), 60)] == ["always"] * 4


async def test_a_new_task_whose_check_met_an_error_is_checked_again(start, monkeypatch):
    monkeypatch.setattr(task_queue, "_RETRY_SECONDS", 0)
    run = start()
    run.make("unlucky")
    assert (NEW, "unlucky") in await run.play(12) and run.has_failed
