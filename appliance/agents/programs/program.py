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
        """The value for a program's own time-outs, which must not come before ours. JavaScript's end at 2**31."""
        return min(int(self.settings.timeout * 1000), 2**31 - 1)

    @property
    def node(self) -> str:
        return f"{self.folder}/start/node"

    def package(self, path: str) -> str:
        """Return the full path of a file in the installed npm packages."""
        return f"{self.folder}/node_modules/{path}"


@dataclass(frozen=True)
class Invocation:
    """A program's command line for one episode, with the variables and the files that it needs."""

    argv: list[str]
    """Others on the machine may see the command line, so the key and the problem are never in it."""
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """The text of each file, by its path in the program's home folder."""


@dataclass(frozen=True)
class Program:
    """A kind of agent program. Each module of this package that has a `PROGRAM` defines one."""

    invocation: Callable[[LaunchContext], Invocation]
    pinned: bool = True
    """Whether we install it from its pins in setup/agents/. Otherwise it is the user's own."""
