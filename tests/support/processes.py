"""Looking at processes that may end at any moment."""

from contextlib import suppress

import psutil

TRAINER = "appliance.trainers.embedded.worker"


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def named(parent, word):
    """The descendants that have `word` on their command line."""
    found = []
    for process in parent.children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (word in process.cmdline())
    return found
