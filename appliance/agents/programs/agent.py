"""Runs an agent program in a sandbox until it ends, or the gateway ends it."""

import asyncio
import inspect
import math
import shlex
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from appliance.agents.driver import AgentDriver, AgentOutcome
from appliance.agents.programs.command_limit import limit_commands
from appliance.agents.programs.folder import prepare_program_folder
from appliance.agents.programs.program import LaunchContext, Program
from appliance.errors import InfraError, SandboxError, UserError
from appliance.gateway.server import Gateway
from appliance.gateway.session import Session
from appliance.recipe.schema import Recipe
from appliance.records import REGULAR, Ending, FileChange, Task
from appliance.sandbox.client import CommandResult, Sandbox
from appliance.sandbox.runtime import GATEWAY_MOUNT, PROGRAM_MOUNT, Mount, Runtime
from appliance.sandbox.scratch import gateway_folder
from appliance.utils.paths import shipped_path
from appliance.utils.progress import Progress
from appliance.utils.text import printable

# The time limit is kept here, where it can stand still during a pause. So the sandbox's own is set out of reach.
_SANDBOX_SECONDS = 365 * 86400
_INTERRUPT_SECONDS = 120
# A text that begins with / or ! is a command to some programs.
_PROBLEM_PREFIX = "Resolve this issue in the repository in the current folder.\n\n"
_XDG_FOLDERS = {"CONFIG": ".config", "CACHE": ".cache", "DATA": ".local/share", "STATE": ".local/state"}
_LIMIT_KEYS = {"memory": "sandbox.memory_mib", "processes": "sandbox.processes", "time": "agent.timeout"}


class ProgramFailed(InfraError):
    """The program ended before the model had said anything, so the policy is not to blame."""


class ProgramKilled(Exception):
    """The program, with what the model ran, passed a limit of the sandbox."""


class ProgramAgent(AgentDriver):
    """Runs an agent program inside the sandbox. The program reaches the model through a gateway on a Unix socket."""

    def __init__(self, program: Program, recipe: Recipe) -> None:
        self.program = program
        self.recipe = recipe
        self.gateway = Gateway()
        self.socket = ""
        """The gateway's socket, as the sandboxes see it."""
        self.folder = ""
        """The program's folder, as the sandboxes see it."""

    def source_files(self) -> list[Path]:
        pins = shipped_path("setup") / "agents" / f"{self.recipe.agent.name}.txt"
        return [pins, Path(inspect.getfile(self.program.invocation))]

    def check_runtime(self, runtime: Runtime) -> None:
        if not runtime.shows_folders:
            raise UserError(
                f"sandbox.runtime = {self.recipe.sandbox.runtime!r} has no way to the gateway, "
                f"which agent.name = {self.recipe.agent.name!r} needs.",
                "Use one of our runtimes, or an agent that runs outside the sandbox, such as `builtin`.",
            )

    @asynccontextmanager
    async def start(self, runtime: Runtime, progress: Progress) -> AsyncIterator[Runtime]:
        """Install the program and start the gateway. Only the yielded runtime's sandboxes see the two."""
        folder = await asyncio.to_thread(prepare_program_folder, self.program, self.recipe, runtime.scratch, progress)
        with gateway_folder() as sockets:
            try:
                await self.gateway.listen_unix(sockets / "socket")
                (sockets / "socket").chmod(0o666)
                mounts = [Mount(sockets, GATEWAY_MOUNT), Mount(folder, PROGRAM_MOUNT)]
                own_runtime, (sockets_inside, self.folder) = runtime.with_mounts(mounts)
                self.socket = f"{sockets_inside}/socket"
                yield own_runtime
            finally:
                await self.gateway.close()

    async def run(self, task: Task, session: Session, sandbox: Sandbox) -> AgentOutcome:
        try:
            await self._run_program(task.problem, session, sandbox)
        except TimeoutError:
            return AgentOutcome(Ending.TIME_LIMIT)
        except ProgramKilled as error:
            return AgentOutcome(Ending.AGENT_ERROR, type(error).__name__, str(error))
        return AgentOutcome(session.ending or Ending.FINISHED)

    async def _run_program(self, problem: str, session: Session, sandbox: Sandbox) -> None:
        """Run the program to its end, whatever its exit status. Raises `TimeoutError` after `agent.timeout`."""
        with self.gateway.register(session) as key:
            command, variables = await self._prepare_launch(problem, key, sandbox)
            running = asyncio.create_task(sandbox.run_agent(command, variables, _SANDBOX_SECONDS))
            try:
                async with session.clock.timeout(self.recipe.agent.timeout):
                    await _wait_until_over(running, session)
            except TimeoutError:
                sandbox.channel.interrupt()
                await asyncio.wait([running], timeout=_INTERRUPT_SECONDS)
                if not running.done():
                    raise SandboxError(f"Waited {_INTERRUPT_SECONDS} s for the sandbox to end the agent.") from None
            finally:
                # The sandbox's next call, or its end, kills the program.
                running.cancel()
        if session.failure:
            raise session.failure
        if not session.ending:
            self._check_exit(running.result(), session, key)

    async def _prepare_launch(self, problem: str, key: str, sandbox: Sandbox) -> tuple[str, dict[str, str]]:
        """Write the program's files into the sandbox, and return its shell command and its variables."""
        # Some programs put this path into their prompt, which the episodes of a group should share.
        home = f"{sandbox.variables['TMPDIR']}/.appliance-home"
        port = await sandbox.forward(self.socket)
        launch = LaunchContext(
            settings=self.recipe.agent,
            context=self.recipe.model.context,
            url=f"http://127.0.0.1:{port}",
            key=key,
            folder=self.folder,
            home=home,
            problem_file=f"{home}/problem.md",
        )
        invocation = self.program.invocation(launch)
        if self.program.pinned:
            problem = _PROBLEM_PREFIX + problem
        files = {"problem.md": problem, **invocation.files}
        changes = [FileChange(f"{home}/{name}", REGULAR, text.encode(errors="replace")) for name, text in files.items()]
        await sandbox.write_anywhere(*changes)
        variables = {"HOME": home, **_no_proxy_variables(sandbox.variables), **invocation.variables}
        variables |= {f"XDG_{kind}_HOME": f"{home}/{name}" for kind, name in _XDG_FOLDERS.items()}
        command = f"{shlex.join(invocation.argv)} <{shlex.quote(launch.problem_file)}"
        seconds = self.recipe.sandbox.command_timeout
        if self.program.pinned:
            variables["PATH"] = f"{sandbox.variables['PATH']}:{self.folder}/path"
            command = await limit_commands(sandbox, seconds, self.folder, home) + command
        else:
            # Nothing tells its commands from a shell or a server that it keeps, so it must apply the limit itself.
            variables["APPLIANCE_COMMAND_TIMEOUT"] = str(math.ceil(seconds))
        return command, variables

    def _check_exit(self, result: CommandResult, session: Session, key: str) -> None:
        """Raise if the program ended before the model's first reply, or passed a limit of the sandbox."""
        name = f"The agent {self.recipe.agent.name}"
        if result.limit:
            what_happened = f"{name} passed {_LIMIT_KEYS[result.limit]}"
            fix = f"Raise {_LIMIT_KEYS[result.limit]}."
        else:
            what_happened = f"{name} exited with status {result.exit_code}"
            fix = "docs/agent-programs.md says what it needs."
        waited_for_the_model = result.limit == "time" and session.reached_gateway and not session.last_refusal
        if not session.turns and not waited_for_the_model:
            when = "before the model's first reply" if session.reached_gateway else "and never reached the gateway"
            refusal = f" The gateway refused it: {session.last_refusal}" if session.last_refusal else ""
            output = printable(result.output.replace(key, "<key>")[-2000:]).strip() or "(nothing)"
            raise ProgramFailed(f"{what_happened} {when}.{refusal} It said:\n{output}", fix)
        if result.limit == "time":
            raise TimeoutError
        if result.limit:
            raise ProgramKilled(f"{what_happened}.")


async def _wait_until_over(running: asyncio.Task[CommandResult], session: Session) -> None:
    """Wait until the program has exited, or its session has run into a limit or failed."""
    # Another request of the same program may lift an ending before we have seen it.
    while not (running.done() or session.ending or session.failure):
        session.over.clear()
        session_over = asyncio.create_task(session.over.wait())
        try:
            await asyncio.wait([running, session_over], return_when=asyncio.FIRST_COMPLETED)
        finally:
            session_over.cancel()


def _no_proxy_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep requests to the gateway from going through a proxy that the image names."""
    if not any(name.lower().endswith("_proxy") for name in variables):
        return {}
    return {name: f"127.0.0.1,{variables.get(name, 'localhost')}" for name in ("no_proxy", "NO_PROXY")}
