"""A scheduler that goes on from the step that a trainer restored, with no task lost and none used twice."""

import json
from typing import Any

from appliance.recipe.keys import Affects
from appliance.recipe.schema import keys, settings_affecting
from appliance.rollout.dispatcher import Dispatcher
from appliance.rollout.scheduler import Scheduler, meets_deadlines, split_filtered
from appliance.rollout.task_sampler import PassRateSampler, epoch_order
from appliance.store.rewind import latest_rewards, rewind, used_tasks
from appliance.store.writer import Writer
from appliance.supervisor.context import RunContext


def resume_scheduler(context: RunContext, dispatcher: Dispatcher, step: int) -> Scheduler:
    train, store = context.recipe.train, context.store
    tasks = context.tasks
    ready = rewind(store, step, tasks)
    # Groups that were played under other settings, or that no longer have a place, are played again.
    settings = settings_affecting(context.recipe, Affects.EPISODES)
    if not _were_sampled_with(store, settings) or not meets_deadlines(
        split_filtered(ready, step, train)[0], step, train
    ):
        store.void_groups([group.id for group in ready])
        ready = []
    store.set(sampled_with=json.dumps(settings), checkpoint_step=step or None)
    order, rates = epoch_order(tasks, train.seed, used_tasks(store)), PassRateSampler(f"{train.seed}/{step}")
    if train.draw == "pass_rate":
        order = rates.mixed_into(order, tasks)
        for name, rewards in latest_rewards(store).items():
            if name in tasks:
                rates.measured(name, rewards)
    if context.pilot.alone:
        train = train.model_copy(update={"steps": 1})
    feed = context.task_queue.feed(order, len(tasks), ahead=2 * train.groups)
    return Scheduler(train, feed, dispatcher, store, step, ready, rates.finished)


def _were_sampled_with(store: Writer, settings: dict[str, dict[str, Any]]) -> bool:
    """Whether the waiting groups were played under these settings. A key that is newer than they had its default."""
    stored = json.loads(str(store.get("sampled_with") or "{}"))
    return bool(stored) and all(
        stored.get(table, {}).get(name, keys()[f"{table}.{name}"].default) == value
        for table, values in settings.items()
        for name, value in values.items()
    )
