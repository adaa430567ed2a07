"""Removes secrets from text that may be published: those that this process holds, and whatever looks like one."""

import os
import re
from urllib.parse import quote, unquote

from huggingface_hub import get_token

from appliance.doctor.variables import HARMLESS, reported_variables
from appliance.utils.text import without_credentials

REMOVED = "[removed]"
_MIN_SECRET_LENGTH = 6
"""A shorter value, such as `true` or `8080`, would match all over the text."""
_MIN_POSSIBLE_SECRET_LENGTH = 12
"""The same for a value that is not known to be a secret, and is often a word such as `enabled`."""
_URL = re.compile(r"""(\b(?:https?|wss?|socks5h?)://[^/?#\s"'<>]*)([/?#][^\s"'<>]*[^\s"'<>.,:;)])""", re.IGNORECASE)
"""Matches a URL, as its host and the rest. Webhooks, package indexes and signed links keep their secret in the rest."""
_PASSWORD_IN_URL = re.compile(r"://[^/\s:]*:(\S+)@")
_SECRET_WORD = "(?:token|secret|passw(?:or)?d|passphrase|credentials?|cookie|signature|authorization|apikey)"
_SECRET_VARIABLE = re.compile(rf"{_SECRET_WORD}(?![a-z])|(?<![a-z])(?:key|pass|pat|auth)(?![a-z])", re.IGNORECASE)
_SECRET_SETTING = rf"""(?:{_SECRET_WORD}|[_-]key|[?&]sig)\\?["']? *[=:] *"""
_SECRET_FLAG = rf"""--(?:[a-z-]{{0,40}}-)?(?:{_SECRET_WORD}|key)["',]*\s+"""
_VALUE = r"""(?:(?:bearer|basic) +)?(?:\\?"[^"\n]*"|'[^'\n]*'|[^\s&,"']+)"""
_LABELLED_SECRET = re.compile(rf"({_SECRET_SETTING}|{_SECRET_FLAG}|\bbearer +){_VALUE}", re.IGNORECASE)
"""Matches a value after a name that marks it as a secret, as in `api_key=...` or `--token ...`."""
_KNOWN_TOKEN_FORMAT = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|dckr_pat_|sk-|xox[a-z]-)[\w-]{16,}|A[KS]IA[A-Z0-9]{16}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
)


def without_secrets(text: str) -> str:
    # The longest go first, since one secret may be part of another.
    for secret in sorted(_known_secrets(), key=len, reverse=True):
        text = text.replace(secret, REMOVED)
    text = without_credentials(text)
    text = _URL.sub(rf"\1/{REMOVED}", text)
    text = _KNOWN_TOKEN_FORMAT.sub(REMOVED, text)
    return _LABELLED_SECRET.sub(rf"\1{REMOVED}", text)


def _known_secrets() -> set[str]:
    """The secrets that this process knows of, in each spelling that a log may have."""
    secrets = [get_token() or ""]
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name):
            secrets += value.splitlines()
        else:
            secrets += _PASSWORD_IN_URL.findall(value)
    secrets += [value for value in _possible_secrets() if len(value) >= _MIN_POSSIBLE_SECRET_LENGTH]
    spellings = set()
    for secret in map(str.strip, secrets):
        spellings |= {secret, quote(secret, safe=""), unquote(secret)}
    return {spelling for spelling in spellings if len(spelling) >= _MIN_SECRET_LENGTH}


def _possible_secrets() -> list[str]:
    """The values that a report withholds. For a URL that is the path, which an HTTP client may log without the host."""
    withheld = [value for name, value in reported_variables().items() if name not in HARMLESS]
    url_paths = [path for value in os.environ.values() for _, path in _URL.findall(value)]
    return url_paths + [value for value in withheld if not _URL.search(value)]
