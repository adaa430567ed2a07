"""Few endpoints can continue a reply that we begin. So the model is asked to begin it so, and that part is cut off."""

import re


def request_for(prefill: str) -> str:
    return f"Begin your reply with exactly the following text, and go on from there.\n\n{prefill}"


def end_of_echo(reply: str, prefill: str) -> int:
    """Where the model's own words begin. It may have left out lines of `prefill`, or all of it."""
    if (at := reply.find(prefill)) >= 0:
        return at + len(prefill)
    end = 0
    for line in filter(None, map(str.strip, prefill.splitlines())):
        if found := re.compile(rf"^[ \t]*{re.escape(line)}[ \t]*$", re.MULTILINE).search(reply, end):
            end = found.end()
    return end
