"""Checks that an engine samples from the right state when it reuses its cache between an episode's turns.

A few made-up episodes are played at once. Each is then scored in one pass that uses no cache, and the logprobs at the
start of each turn must agree with those that were sampled.
"""

import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean

from appliance.errors import InfraError
from appliance.trainers.slime.worker.probe import BUG_REPORT_FIX, TEXT, TOLERANCE, generate

_EPISODES = 4
_TURNS = 3
_RESULT_TOKENS = 8
_COMPARED_TOKENS = 32
"""A wrong state shows most in a turn's first tokens."""


@dataclass(frozen=True)
class _Turn:
    start: int
    """The position of its first sampled token."""
    logprobs: list[float]


def check_caches(engine_urls: Sequence[str], context: int, reply_tokens: int) -> None:
    """Raise `InfraError` if an engine's cache changes what it samples. Replies have about `reply_tokens` tokens."""
    room = context // (_TURNS + 2)
    # The replies differ in length, so that one episode's next prompt arrives while the others decode.
    lengths = [max(1, min(reply_tokens, room - _RESULT_TOKENS) - number) for number in range(_EPISODES)]
    episodes = [(url, length) for url in engine_urls for length in lengths]
    with ThreadPoolExecutor(len(episodes)) as pool:
        playing = [(pool.submit(_largest_gap, url, length, room), url) for url, length in episodes]
    gap, url = max((future.result(), url) for future, url in playing)
    if gap > TOLERANCE:
        raise InfraError(
            f"The engine {url} samples from a wrong state when it reuses its cache: in a later turn, its logprobs "
            f"differ from those of a fresh pass by {gap:.2f} nats a token.",
            f"Add --sglang-disable-radix-cache to slime.flags, which is slower. {BUG_REPORT_FIX}",
        )


def _largest_gap(url: str, reply_tokens: int, prompt_characters: int) -> float:
    """Play one episode, and return the largest mean gap in any of its turns."""
    # The first line keeps the episodes from sharing a prefix.
    opening = f"# {secrets.token_hex(2)}\n{TEXT}"[:prompt_characters]
    tokens = [token for _, token, *_ in generate(url, {"text": opening}, score_prompt=True)["input_token_logprobs"]]
    result = tokens[-_RESULT_TOKENS:]
    turns = []
    for _ in range(_TURNS):
        sampled = generate(url, {"input_ids": tokens}, new_tokens=reply_tokens)["output_token_logprobs"]
        turns.append(_Turn(len(tokens), [row[0] for row in sampled[:_COMPARED_TOKENS]]))
        tokens = tokens + [row[1] for row in sampled] + result
    fresh = [row[0] for row in generate(url, {"input_ids": tokens}, score_prompt=True)["input_token_logprobs"]]
    return max(
        fmean(abs(logprob - fresh[position]) for position, logprob in enumerate(turn.logprobs, turn.start))
        for turn in turns
    )
