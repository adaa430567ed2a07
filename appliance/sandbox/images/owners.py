"""Images whose files belong to users that a rootless Docker or Podman cannot stand for."""

import re

from appliance.errors import InfraError

_UNMAPPED = re.compile(r"(?i)insufficient UIDs or GIDs|lchown .*: invalid argument")


def check_owners(engine: str, reference: str, complaint: str) -> None:
    """Raise if an engine's complaint about a pull is of such an owner. Another try would fail in the same way."""
    if _UNMAPPED.search(complaint):
        raise InfraError(
            f"Rootless {engine} cannot unpack {reference}: a file's owner is beyond your subordinate ids. {complaint}",
            "Set sandbox.runtime to bubblewrap, whose image store drops owners. "
            "Or give your user more ids in /etc/subuid and /etc/subgid, such as 262144. docs/images.md says how.",
        )
