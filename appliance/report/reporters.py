"""The supervisor's side of reporting: a child process for each sink. Whatever happens to one, the run goes on."""

import asyncio
import logging
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from appliance.recipe.schema import Recipe
from appliance.report.entries import REPORT_RULE
from appliance.report.process import (
    EXIT_OUTAGE,
    EXIT_USER_ERROR,
    NOTE,
    kill_children,
    reporter_command,
)
from appliance.report.settings import TITLES, check_wandb, chosen_sinks
from appliance.store.damage import StoreError
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.utils.retry import backoff_seconds

_log = logging.getLogger(__name__)
_FLUSH_SECONDS = 15
"""How long the end of a run waits for a reporter to catch up."""
_BY_HAND_SECONDS = 3600
"""How long a reporter that the user starts afterwards may take."""
_LONGEST_PAUSE_SECONDS = 300
_RESTARTS = 5


def check_report(recipe: Recipe) -> None:
    """Raise if the recipe's `[report]` table and the environment cannot work together."""
    check_wandb(recipe.report)


@asynccontextmanager
async def run_reporters(recipe: Recipe, folder: RunFolder, store: Writer) -> AsyncIterator[None]:
    """Run the recipe's reporters during the block. Enter it after `begin_run`, and leave it after `end_run`."""
    reporters = [_Reporter(sink_name, folder, store) for sink_name in chosen_sinks(recipe.report)]
    try:
        yield
    finally:
        await asyncio.gather(*(reporter.end() for reporter in reporters))


class _Reporter:
    """Keeps one sink's process running. It is restarted after any number of outages, but only after a few crashes."""

    def __init__(self, sink_name: str, folder: RunFolder, store: Writer) -> None:
        self._sink_name = sink_name
        self._title = TITLES[sink_name]
        self._folder = folder
        self._store = store
        self._ending = asyncio.Event()
        self._process: asyncio.subprocess.Process | None = None
        self._problem = ""
        """The last problem that the current process has named."""
        self._running = asyncio.create_task(self._keep_running())

    async def end(self) -> None:
        """Let the process catch up and end. If it does not in time, kill it, and tell the user how to send the rest."""
        self._ending.set()
        self._close_input()
        with suppress(TimeoutError):
            if await asyncio.wait_for(self._running, _FLUSH_SECONDS):
                return
        if self._process and self._process.returncode is None:
            with suppress(psutil.Error, ProcessLookupError, TimeoutError):
                kill_children(psutil.Process(self._process.pid))
                self._process.kill()
                await asyncio.wait_for(self._process.wait(), 1)
        by_hand = shlex.join(reporter_command(self._sink_name, self._folder, _BY_HAND_SECONDS))
        self._alert(f"{self._title} may lack part of this run.\nFix: Send the rest with: {by_hand} </dev/null")

    async def _keep_running(self) -> bool:
        """Start the process again and again until the run ends. Returns whether the sink has everything."""
        crashes = 0
        failures = 0
        told_of_outage = False
        while True:
            is_last_try = self._ending.is_set()
            try:
                status = await self._run_process()
            except OSError as error:
                status = EXIT_OUTAGE
                self._problem = str(error)
            if status == 0 and self._ending.is_set():
                return True
            if status != EXIT_OUTAGE:
                crashes += 1
            if status == EXIT_USER_ERROR or crashes > _RESTARTS:
                cause = self._problem or f"Its process died {crashes} times. See {self._folder.log('report')}."
                self._alert(f"Training goes on without {self._title}. {cause}")
                return False
            if is_last_try:
                _log.warning("%s did not catch up. %s", self._title, self._problem)
                return False
            if status == EXIT_OUTAGE and not told_of_outage and not self._ending.is_set():
                told_of_outage = True
                self._alert(f"{self._title} is behind, and will catch up. Training goes on. {self._problem}")
            failures += 1
            pause = min(backoff_seconds(failures), _LONGEST_PAUSE_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), pause)

    async def _run_process(self) -> int:
        """Run the process once, pass its notes on to the user, and return its exit status."""
        self._problem = ""
        command = reporter_command(self._sink_name, self._folder, _FLUSH_SECONDS)
        with self._folder.log("report").open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE, stderr=log
            )
        if self._ending.is_set():
            self._close_input()
        assert self._process.stdout
        async for line in self._process.stdout:
            kind, _, text = line.decode(errors="replace").strip().partition(" ")
            if kind == NOTE:
                self._alert(text)
            else:
                self._problem = text
        return await self._process.wait()

    def _close_input(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def _alert(self, message: str) -> None:
        _log.info("%s", message)
        # A full disk is for the disk monitor to report.
        with suppress(StoreError):
            self._store.alert(REPORT_RULE, message)
