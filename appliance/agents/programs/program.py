"""What tells one agent program from another: its command, its variables and its settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from appliance.recipe.schema import AgentConfig

MODEL = "policy"


@dataclass(frozen=True)
class LaunchContext:
    """What a program is started with. The paths are the sandbox's."""

    settings: AgentConfig
    context: int
    url: str
    key: str
    folder: str
    """Where the program is installed. For `command`, the copy of `agent.folder`."""
    home: str
    problem_file: str

    @property
    def turn_tokens(self) -> int:
        return min(self.settings.max_turn_tokens, self.context)

    @property
    def timeout_ms(self) -> int:
        """For a program's own time-outs, which must not come before ours. JavaScript's timers end at 2**31."""
        return min(int(self.settings.timeout * 1000), 2**31 - 1)

    @property
    def node(self) -> str:
        return f"{self.folder}/start/node"

    def package(self, path: str) -> str:
        return f"{self.folder}/node_modules/{path}"


@dataclass(frozen=True)
class Invocation:
    words: list[str]
    """Others on the machine may see these, so the key and the problem are never among them."""
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """By their paths in the program's home folder."""


@dataclass(frozen=True)
class Program:
    invocation: Callable[[LaunchContext], Invocation]
    pinned: bool = True
    """Whether it is a maker's, which we install from setup/agents/."""
