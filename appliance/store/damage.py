"""Telling a damaged store from a bug of ours. SQLite finds damage only in the pages that a query reads."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from appliance.errors import UserError
from appliance.store.schema import STORE_FIX, connect
from appliance.utils.text import one_line

_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_PRIMARY_CODE_MASK = 0xFF


StoreError = sqlite3.Error
"""What a query raises when the disk is full or the store is damaged."""


class DamagedValue(sqlite3.DatabaseError):
    """The error for a stored value that does not decode. SQLite has no checksums, so it does not notice."""


def stored_json(text: str) -> Any:
    """Decode a column that holds JSON."""
    try:
        return json.loads(text)
    except (ValueError, TypeError) as error:
        raise DamagedValue("a stored value is not JSON") from error


def damage_error(error: BaseException | None, store: Path) -> UserError | None:
    """Return the error to show in place of `error`, or None if `error` does not mean that the store is damaged."""
    if not isinstance(error, sqlite3.DatabaseError):
        return None
    code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK
    if isinstance(error, DamagedValue) or code in _DAMAGE_CODES:
        return _damaged_store_error(store, str(error))
    if str(error).startswith("Could not decode to UTF-8"):
        return _damaged_store_error(store, "a stored text is not UTF-8")
    return None


@contextmanager
def explain_damage(store: Path) -> Iterator[None]:
    """Turn the damage that the block meets into an error that names the store."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if explanation := damage_error(error, store):
            raise explanation from error
        raise


def refuse_damaged(store: Path) -> None:
    """Check every page of a store, if it exists. Writing to a damaged store would spread the damage."""
    if not store.exists():
        return
    with explain_damage(store), closing(connect(store, "ro")) as db:
        (finding,) = db.execute("PRAGMA quick_check(1)").fetchone()
    if finding != "ok":
        raise _damaged_store_error(store, finding.splitlines()[-1])


def _damaged_store_error(store: Path, finding: str) -> UserError:
    return UserError(f"The run store {store} is damaged: {one_line(finding)}.", STORE_FIX)
