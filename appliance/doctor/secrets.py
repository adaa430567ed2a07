"""Removing secrets from text that may be published: those that this process holds, and what looks like one."""

import os
import re
from urllib.parse import quote, unquote

from huggingface_hub import get_token

from appliance.doctor.variables import HARMLESS, reported_variables
from appliance.utils.text import without_credentials

REMOVED = "[removed]"
_SHORTEST = 6
"""A shorter value, such as `true` or `8080`, would match all over the text."""
_SHORTEST_UNKNOWN = 12
"""The same for a value that is not known to be a secret, and is often a word such as `enabled`."""
_URL = re.compile(r"""(\b(?:https?|wss?|socks5h?)://[^/?#\s"'<>]*)([/?#][^\s"'<>]*[^\s"'<>.,:;)])""", re.IGNORECASE)
"""Its host, and the rest. Webhooks, package indexes and signed links keep their secret in the rest."""
_NAME = "(?:token|secret|passw(?:or)?d|passphrase|credentials?|cookie|signature|authorization|apikey)"
_VARIABLE = re.compile(rf"{_NAME}(?![a-z])|(?<![a-z])(?:key|pass|pat|auth)(?![a-z])", re.IGNORECASE)
_SETTING = rf"""(?:{_NAME}|[_-]key|[?&]sig)\\?["']? *[=:] *"""
_FLAG = rf"""--(?:[a-z-]{{0,40}}-)?(?:{_NAME}|key)["',]*\s+"""
_VALUE = r"""(?:(?:bearer|basic) +)?(?:\\?"[^"\n]*"|'[^'\n]*'|[^\s&,"']+)"""
_ANNOUNCED = re.compile(rf"({_SETTING}|{_FLAG}|\bbearer +){_VALUE}", re.IGNORECASE)
_SHAPED = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|dckr_pat_|sk-|xox[a-z]-)[\w-]{16,}|A[KS]IA[A-Z0-9]{16}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
)


def without_secrets(text: str) -> str:
    for secret in sorted(_held(), key=len, reverse=True):
        text = text.replace(secret, REMOVED)
    text = _URL.sub(rf"\1/{REMOVED}", without_credentials(text))
    return _ANNOUNCED.sub(rf"\1{REMOVED}", _SHAPED.sub(REMOVED, text))


def _held() -> set[str]:
    """The secrets that this process knows of, in each spelling that a log may have."""
    values = [get_token() or ""]
    for name, value in os.environ.items():
        values += value.splitlines() if _VARIABLE.search(name) else re.findall(r"://[^/\s:]*:(\S+)@", value)
    values += [value for value in _possible_secrets() if len(value) >= _SHORTEST_UNKNOWN]
    spellings = {each for value in map(str.strip, values) for each in (value, quote(value, safe=""), unquote(value))}
    return {each for each in spellings if len(each) >= _SHORTEST}


def _possible_secrets() -> list[str]:
    """The values that a report withholds. Of a URL it is the path, which an HTTP client may log without the host."""
    withheld = [value for name, value in reported_variables().items() if name not in HARMLESS]
    paths = [path for value in os.environ.values() for _, path in _URL.findall(value)]
    return [*paths, *(value for value in withheld if not _URL.search(value))]
