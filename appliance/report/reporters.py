"""Keeps a child process running for each place that a run reports to. Whatever happens to it, the run goes on."""

import asyncio
import logging
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from appliance.recipe.schema import Recipe
from appliance.report.entries import RULE
from appliance.report.process import MISTAKE, NOTE, OUTAGE, command, kill_children
from appliance.report.settings import TITLES, check_wandb, chosen_sinks
from appliance.store.damage import StoreError
from appliance.store.folder import RunFolder
from appliance.store.writer import Writer
from appliance.utils.retry import backoff_seconds

_log = logging.getLogger(__name__)
_FLUSH_SECONDS, _BY_HAND_SECONDS = 15, 3600
_LONGEST_PAUSE_SECONDS = 300
_RESTARTS = 5


def check_report(recipe: Recipe) -> None:
    check_wandb(recipe.report)


@asynccontextmanager
async def run_reporters(recipe: Recipe, folder: RunFolder, store: Writer) -> AsyncIterator[None]:
    """Enter it after `begin_run`, and leave it after `end_run`."""
    reporters = [_Reporter(name, folder, store) for name in chosen_sinks(recipe.report)]
    try:
        yield
    finally:
        await asyncio.gather(*(each.end() for each in reporters))


class _Reporter:
    def __init__(self, name: str, folder: RunFolder, store: Writer) -> None:
        self._name, self._folder, self._store = name, folder, store
        self._ending = asyncio.Event()
        self._process: asyncio.subprocess.Process | None = None
        self._problem, self._complained = "", False
        self._work = asyncio.create_task(self._keep_running())

    async def end(self) -> None:
        self._ending.set()
        self._close_input()
        with suppress(TimeoutError):
            if await asyncio.wait_for(self._work, _FLUSH_SECONDS):
                return
        if self._process and self._process.returncode is None:
            with suppress(psutil.Error, ProcessLookupError, TimeoutError):
                kill_children(psutil.Process(self._process.pid))
                self._process.kill()
                await asyncio.wait_for(self._process.wait(), 1)
        by_hand = shlex.join(command(self._name, self._folder, _BY_HAND_SECONDS))
        self._tell(f"{TITLES[self._name]} may lack part of this run.\nFix: Send the rest with: {by_hand} </dev/null")

    async def _keep_running(self) -> bool:
        """Returns whether the sink has everything."""
        deaths = 0
        failures = 0
        while True:
            last = self._ending.is_set()
            try:
                status = await self._run_once()
            except OSError as error:
                status, self._problem = OUTAGE, str(error)
            if status == 0 and self._ending.is_set():
                return True
            deaths += status != OUTAGE
            if status == MISTAKE or deaths > _RESTARTS:
                cause = self._problem or f"Its process died {deaths} times. See {self._folder.log('report')}."
                self._tell(f"Training goes on without {TITLES[self._name]}. {cause}")
                return False
            if last:
                _log.warning("%s did not catch up. %s", TITLES[self._name], self._problem)
                return False
            if status == OUTAGE and not self._complained and not self._ending.is_set():
                self._complained = True
                self._tell(f"{TITLES[self._name]} is behind, and will catch up. Training goes on. {self._problem}")
            failures += 1
            pause = min(backoff_seconds(failures), _LONGEST_PAUSE_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), pause)

    async def _run_once(self) -> int:
        self._problem, pipe = "", asyncio.subprocess.PIPE
        with self._folder.log("report").open("ab") as log:
            argv = command(self._name, self._folder, _FLUSH_SECONDS)
            self._process = process = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe, stderr=log)
        if self._ending.is_set():
            self._close_input()
        assert process.stdout
        async for line in process.stdout:
            kind, _, text = line.decode(errors="replace").strip().partition(" ")
            if kind == NOTE:
                self._tell(text)
            else:
                self._problem = text
        return await process.wait()

    def _close_input(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def _tell(self, message: str) -> None:
        _log.info("%s", message)
        # A full disk is for the run itself to report.
        with suppress(StoreError):
            self._store.alert(RULE, message)
