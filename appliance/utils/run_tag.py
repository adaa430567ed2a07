"""The mark by which a run knows its own processes and folders again, after its supervisor was killed."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

VARIABLE = "APPLIANCE_OWNER"
"""A supervisor sets it, and so hands it to all that it starts."""
FOLDER_PREFIX, MARK_FILE = "appliance-", "owner"


def tag_variables() -> dict[str, str]:
    """For a process that is given an environment of its own. Empty outside a run."""
    return {VARIABLE: os.environ[VARIABLE]} if VARIABLE in os.environ else {}


@contextmanager
def socket_folder(longest: int) -> Iterator[Path]:
    """A private folder. A socket's path holds 107 bytes, so TMPDIR is used only if it has at most `longest`."""
    short = len(os.fsencode(tempfile.gettempdir())) <= longest
    with tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX, dir=None if short else "/tmp") as folder:
        # A link to nowhere holds the mark without a block of the disk, which may be full.
        Path(folder, MARK_FILE).symlink_to(tag_variables().get(VARIABLE, "none"))
        yield Path(folder)
