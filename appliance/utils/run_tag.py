"""The tag by which a run recognises its own processes and folders, after its supervisor was killed."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TAG_VARIABLE = "APPLIANCE_OWNER"
"""The variable that holds the tag. A supervisor sets it, and so hands it to all that it starts."""
FOLDER_PREFIX = "appliance-"
TAG_FILE = "owner"


def tag_variables() -> dict[str, str]:
    """The variables that tag a process which is given an environment of its own. Outside a run there are none."""
    return {TAG_VARIABLE: os.environ[TAG_VARIABLE]} if TAG_VARIABLE in os.environ else {}


@contextmanager
def socket_folder(max_tmpdir_bytes: int) -> Iterator[Path]:
    """Yield a private, tagged folder for Unix sockets.

    A socket's path holds only 107 bytes, so /tmp is used if TMPDIR is longer than `max_tmpdir_bytes`.
    """
    is_short = len(os.fsencode(tempfile.gettempdir())) <= max_tmpdir_bytes
    with tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX, dir=None if is_short else "/tmp") as folder:
        # A dangling link holds the tag without a block of the disk, which may be full.
        Path(folder, TAG_FILE).symlink_to(tag_variables().get(TAG_VARIABLE, "none"))
        yield Path(folder)
