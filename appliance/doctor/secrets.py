"""Removing secrets from text that may be published: those that this process holds, and what looks like one."""

import os
import re
from urllib.parse import quote, unquote

from huggingface_hub import get_token

from appliance.text import without_credentials

REMOVED = "[removed]"
_SHORTEST = 6
"""A shorter value, such as `true` or `8080`, would match all over the text."""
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
    return _ANNOUNCED.sub(rf"\1{REMOVED}", _SHAPED.sub(REMOVED, without_credentials(text)))


def _held() -> set[str]:
    values = [get_token() or ""]
    for name, value in os.environ.items():
        values += value.splitlines() if _VARIABLE.search(name) else re.findall(r"://[^/\s:]*:(\S+)@", value)
    spellings = {each for value in map(str.strip, values) for each in (value, quote(value, safe=""), unquote(value))}
    return {each for each in spellings if len(each) >= _SHORTEST}
