"""Asking each engine for the logprobs of one fixed text, to see that a weight update gave it the right weights."""

import json
import math
import urllib.request
from collections.abc import Sequence
from statistics import fmean

from appliance.errors import InfraError

_TEXT = '''def median(values):
    """Return the middle value of a list of numbers, or the mean of the two in the middle."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2
'''
_SECONDS = 900
# In nats a token: well above the noise of bfloat16, and well below what a misplaced tensor does.
_TOLERANCE = 0.25
_FIX = "Run `appliance doctor --full`, and attach its report to a bug report."


def probe(engines: Sequence[str], context: int) -> list[float]:
    """The answer on which all engines agree."""
    # A token is at least one character.
    first, *others = (_ask(url, _TEXT[: context - 8]) for url in engines)
    for url, other in zip(engines[1:], others, strict=True):
        expect(first, other, f"The engines {engines[0]} and {url} hold different weights")
    return first


def expect(wanted: Sequence[float], found: Sequence[float], cause: str) -> None:
    # A smaller context cuts the text, and its last token may then be another.
    gap = fmean(abs(a - b) for a, b in zip(wanted[:-1], found[:-1], strict=False))
    if gap > _TOLERANCE:
        raise InfraError(f"{cause}: the logprobs of a fixed text differ by {gap:.2f} nats a token.", _FIX)


def _ask(url: str, text: str) -> list[float]:
    sampling = {"max_new_tokens": 1, "temperature": 0}
    body = {"text": text, "sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0}
    request = urllib.request.Request(f"{url}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_SECONDS) as answer:
            rows = json.load(answer)["meta_info"]["input_token_logprobs"]
    except OSError as error:
        raise InfraError(f"The engine {url} does not answer: {error}.", "See `appliance logs --trainer`.") from error
    logprobs = [math.nan if row[0] is None else row[0] for row in rows[1:]]
    if not logprobs or not all(map(math.isfinite, logprobs)):
        raise InfraError(f"The engine {url} gives logprobs that are not finite.", _FIX)
    return logprobs
