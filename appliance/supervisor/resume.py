"""A scheduler that goes on from the step that a trainer restored, with no task lost and none used twice."""

from typing import Any

from appliance.rollout.episode import EpisodeRunner
from appliance.rollout.scheduler import Scheduler, meets_deadlines, split_filtered
from appliance.rollout.task_sampler import PassRateSampler, epoch_order
from appliance.store.rewind import latest_rewards, rewind, used_tasks, void
from appliance.supervisor.context import RunContext

_NO_EFFECT_ON_EPISODES: dict[str, Any] = {
    **dict.fromkeys(("eval", "health", "report"), True),
    "train": {"steps", "max_hours", "lr", "warmup_steps", "lr_decay", "save_every", "restarts"},
}


def resume_scheduler(context: RunContext, player: EpisodeRunner, step: int) -> Scheduler:
    train, store = context.recipe.train, context.store
    tasks = context.tasks
    ready = rewind(store.db, step, tasks)
    # Groups that were played under other settings, or that no longer have a place, are played again.
    settings = context.recipe.model_dump_json(exclude=_NO_EFFECT_ON_EPISODES)
    if store.get("sampled_with") != settings or not meets_deadlines(split_filtered(ready, step, train)[0], step, train):
        void(store.db, [group.id for group in ready])
        ready = []
    store.set(sampled_with=settings, checkpoint_step=step or None)
    order, rates = epoch_order(tasks, train.seed, used_tasks(store.db)), PassRateSampler(f"{train.seed}/{step}")
    if train.draw == "pass_rate":
        order = rates.mixed_into(order, tasks)
        for name, rewards in latest_rewards(store.db).items():
            if name in tasks:
                rates.measured(name, rewards)
    if context.pilot.alone:
        train = train.model_copy(update={"steps": 1})
    feed = context.task_queue.feed(order, len(tasks), ahead=2 * train.groups)
    return Scheduler(train, feed, player.play, store, step, ready, rates.finished, player.stock.expecting)
