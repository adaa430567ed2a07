from array import array

from appliance.recipe.schema import Train
from appliance.records import Ending, Episode, Message, Task, Turn, Verdict
from appliance.rollout.advantages import assign_advantages


def add_group(store, task_id, version=0, newest=0, text="text", kind="train"):
    """A finished group of a win and a loss."""
    group = store.begin_group(kind, Task(task_id, ""), 0, version)
    for rollout, reward in enumerate((1.0, 0.0)):
        tokens = array("i", [1, 2]), 1.0, array("i", [3, 70_000]), array("f", [-0.5, -1]), array("i", [version, newest])
        turn = Turn(0, 0, [Message("user", text)], *tokens, text, "stop", 2.0)
        episode = Episode(store.begin_episode(group, rollout), [turn], Ending.FINISHED, reward=reward)
        store.add_turn(episode, turn)
        store.end_episode(episode, Verdict(reward, patch=text, output=text))
        group.episodes.append(episode)
    assign_advantages(group, Train())
    store.end_group(group, "ready")
    return group
