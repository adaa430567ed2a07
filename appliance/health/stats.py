"""What some groups of a run looked like, in the counts that the pilot and the rules judge by."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from appliance.gateway.tokens.tool_formats import TOOL_CALL_OPEN
from appliance.store.queries import Queries
from appliance.store.views import EpisodeView
from appliance.utils.text import one_line

_LIMIT_KEYS = {"context_limit": "model.context", "time_limit": "agent.timeout", "turn_limit": "agent.max_turns"}
# How other families of models write a call, or this one does with no tags around it.
_OTHER_CALL = re.compile(
    r'\[TOOL_CALLS\]|<\|python_tag\|>|<function|<invoke |<tool_use|tool.calls?.begin|"name"\s*:\s*"\w+",\s*"(arg|param)'
)
_ROOM_FOR_A_CALL = {"turn_tokens": 32, "context": 512}
"""A reply that was cut off after so many tokens had the room to begin a call, by the limit that cut it."""


@dataclass
class EpisodeStats:
    groups: int = 0
    """Those with a reward."""
    mixed: int = 0
    """Those whose rewards differ, and of which `train.mask_unfinished` leaves something."""
    masked: Counter[str] = field(default_factory=Counter)
    """The episodes that it leaves out of the other mixed groups, by the recipe key that cut them off."""
    all_solved: int = 0
    episodes: int = 0
    """Those with a reward."""
    solved: int = 0
    endings: Counter[str] = field(default_factory=Counter)
    cut_off: Counter[str] = field(default_factory=Counter)
    """Unsolved episodes that met a limit, by the recipe key that set it."""
    flags: Counter[str] = field(default_factory=Counter)
    without_call: int = 0
    """Episodes in which the model never wrote a call that could be read."""
    misspelt: int = 0
    """Those of them in which it tried."""
    rambling: int = 0
    """Those of them in which it wrote on until it was cut off, and began no call."""
    replies: int = 0
    malformed: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    """Infrastructure errors, by the part that failed: `sandbox`, `grader`, `engine` or `agent`."""
    last_error: dict[str, str] = field(default_factory=dict)
    reply_tokens: list[int] = field(default_factory=list)
    context_tokens: list[int] = field(default_factory=list)
    """Of each episode's longest conversation."""

    def share(self, episodes: int) -> float:
        return episodes / max(1, self.episodes)


def episode_stats(store: Queries, groups: Collection[int], turns: bool = True, masking: bool = False) -> EpisodeStats:
    """Without `turns` it is quick, and knows nothing of tokens and tool calls."""
    sample, rewards = EpisodeStats(), defaultdict[int, list[float]](list)
    unfinished = defaultdict[int, list[str]](list)
    for episode in store.ended_episodes(groups):
        sample.endings[episode.ending or ""] += 1
        if episode.reward is None:
            sample.failures[part := _failed_part(episode)] += 1
            sample.last_error[part] = last_line(store.body(episode.id).error)
        else:
            rewards[episode.group].append(episode.reward)
            _add_scored(sample, episode)
            last_cut = turns and _add_turns(sample, store, episode) == "turn_tokens"
            if masking and (key := limit_key(episode.ending, ["turn_cut_off"] * last_cut)):
                unfinished[episode.group].append(key)
    sample.groups = len(rewards)
    for group in (group for group, each in rewards.items() if len(set(each)) > 1):
        if len(unfinished[group]) < len(rewards[group]):
            sample.mixed += 1
        else:
            sample.masked.update(unfinished[group])
    sample.all_solved = sum(min(each) >= 1 for each in rewards.values())
    return sample


def limit_key(ending: str | None, flags: Collection[str]) -> str:
    """The recipe key that cut an episode off. Replies that are cut use up the turns, so they are the first cause."""
    key = _LIMIT_KEYS.get(ending or "", "")
    return "agent.max_turn_tokens" if "turn_cut_off" in flags and key in ("", "agent.max_turns") else key


def last_line(error: str) -> str:
    """Of a traceback, the last line says what happened."""
    return one_line(error.strip().splitlines()[-1] if error.startswith("Traceback") else error, 600)


def _add_scored(sample: EpisodeStats, episode: EpisodeView) -> None:
    flags = episode.flags
    sample.episodes += 1
    sample.flags.update(flags)
    if (episode.reward or 0) >= 1:
        sample.solved += 1
    elif key := limit_key(episode.ending, flags):
        sample.cut_off[key] += 1


def _add_turns(sample: EpisodeStats, store: Queries, episode: EpisodeView) -> str:
    """Returns how the last one ended."""
    lengths, called, tried, whole = Counter[int](), False, False, False
    finish = ""
    rambles = cut_calls = 0
    for turn in store.turn_sizes(episode.id):
        reply = turn.reply
        finish = turn.finish
        sampled = turn.completion_tokens
        lengths[turn.segment] += turn.prompt_tokens + sampled
        sample.reply_tokens.append(sampled)
        other = finish == "stop" and TOOL_CALL_OPEN not in reply and bool(_OTHER_CALL.search(reply))
        sample.replies += 1
        sample.malformed += finish == "malformed_call" or other
        called |= finish == "stop" and TOOL_CALL_OPEN in reply
        tried |= finish == "malformed_call" or other
        whole |= finish in ("stop", "malformed_call")
        if finish in _ROOM_FOR_A_CALL:
            began_call = TOOL_CALL_OPEN in reply or bool(_OTHER_CALL.search(reply))
            cut_calls += began_call
            rambles += not began_call and sampled >= _ROOM_FOR_A_CALL[finish]
    sample.context_tokens.append(max(lengths.values(), default=0))
    # A model that was cut off in its calls or its reasoning never had the chance.
    rambled = rambles > cut_calls and "reasoning_cut_off" not in episode.flags
    if (whole or rambled) and not called:
        sample.without_call += 1
        sample.misspelt += tried
        sample.rambling += rambled
    return finish


def _failed_part(episode: EpisodeView) -> str:
    if episode.error_class == "EngineError":
        return "engine"
    if not episode.acting or episode.error_class in ("SandboxError", "Killed"):
        return "sandbox"
    return "grader" if episode.grading else "agent"
