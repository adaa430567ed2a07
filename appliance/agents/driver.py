"""The one interface through which episodes are played, by a Python class or by an agent program alike."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from appliance.gateway.session import Session
from appliance.records import Ending, Task
from appliance.sandbox.client import Sandbox
from appliance.sandbox.runtime import Runtime
from appliance.utils.progress import Progress


@dataclass(frozen=True)
class AgentOutcome:
    """How an agent's part of an episode ended. `INFRA_ERROR` means that it crashed before the model had replied."""

    ending: Ending
    error_class: str = ""
    error: str = ""


class AgentDriver(ABC):
    """Runs the agent that a recipe names, in any number of episodes at once."""

    @abstractmethod
    def source_files(self) -> list[Path]:
        """The files that define the agent. Scores compare only while these stay the same."""

    def check_runtime(self, runtime: Runtime) -> None:  # noqa: B027
        """Raise `UserError` if the agent cannot work in this runtime's sandboxes."""

    @asynccontextmanager
    async def start(self, runtime: Runtime, progress: Progress) -> AsyncIterator[Runtime]:
        """Get ready for episodes during the block. Yields the runtime in which their sandboxes are to be opened."""
        yield runtime

    @abstractmethod
    async def run(self, task: Task, session: Session, sandbox: Sandbox) -> AgentOutcome:
        """Let the agent work on one task. A failure of the machine or the engine raises `ApplianceError`."""
