"""The GPU stack: some way to a Python that has the packages, and our own checkouts ahead of them."""

from collections.abc import Sequence
from pathlib import Path

from appliance.errors import UserError
from appliance.trainers.slime.stack.checkouts import check_out
from appliance.trainers.slime.stack.pins import Pins
from appliance.trainers.slime.stack.provider import StackCommand, StackProvider
from appliance.trainers.slime.stack.sglang import patch_sglang
from appliance.trainers.slime.stack.steps import digest, making, reporter, stack_folder
from appliance.trainers.slime.stack.variables import stack_variables
from appliance.trainers.slime.stack.verify import verify
from appliance.trainers.slime.stack.worker_code import WorkerCode
from appliance.utils.commands import run_command
from appliance.utils.progress import Progress

_COPY_SECONDS = 1800
_CHECK_SECONDS = 900


class Stack:
    def __init__(self, way: StackProvider, pins: Pins, notes: Sequence[str] = ()) -> None:
        self.way, self.pins, self._notes = way, pins, tuple(notes)
        self.title = way.title
        # The patches lie in Slime's checkout, so its commit stands for their content.
        sources = (pins.slime.commit, pins.megatron.commit, pins.patches)
        self.key = digest(sources, pins.packages, way.identity)
        self.slime = stack_folder() / f"slime-{pins.slime.commit[:12]}"
        self.megatron = stack_folder() / f"megatron-{digest(sources)}"
        self._sglang = stack_folder() / f"sglang-{self.key}"
        self._caches = stack_folder() / f"caches-{self.key}"
        self._bridge = WorkerCode()

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self._notes, *self.way.notes)

    def ensure(self, progress: Progress) -> None:
        """Blocks. It may be interrupted at any point, and then does only what is left."""
        if ":" in str(stack_folder()):
            raise UserError(f"Python cannot import from {stack_folder()}.", "Choose an APPLIANCE_HOME without a colon.")
        pins = self.pins
        patches = self.slime / pins.patches.folder
        check_out("Slime", pins.slime, "APPLIANCE_SLIME_URL", self.slime, (), progress)
        for_megatron = [patches / name for name in pins.patches.megatron]
        check_out("Megatron-LM", pins.megatron, "APPLIANCE_MEGATRON_URL", self.megatron, for_megatron, progress)
        self.way.ensure(progress)

        def in_stack(arguments: Sequence[str], folder: Path) -> None:
            self._run("Patching SGLang", self._command(arguments, (), (), (), [folder]), _COPY_SECONDS, progress)

        for_sglang = [patches / name for name in pins.patches.sglang]
        patch_sglang(self._sglang, for_sglang, pins.patches.sglang_mark, in_stack, self.way.repair)

    def verify(self, gpus: Sequence[int], progress: Progress) -> list[str]:
        """Lines that say what was found. Raises with the repair if the stack cannot train."""

        def check(what: str, arguments: Sequence[str]) -> list[str]:
            return self.run(what, arguments, gpus=gpus, seconds=_CHECK_SECONDS, progress=progress)

        origins = {"slime": self.slime, "megatron.core": self.megatron, "megatron.training": self.megatron}
        return verify(check, self.pins.packages, origins, gpus, self.way.repair)

    def command(
        self,
        arguments: Sequence[str],
        *,
        gpus: Sequence[int] = (),
        readable: Sequence[Path] = (),
        writable: Sequence[Path] = (),
    ) -> StackCommand:
        """`python ARGUMENTS` in the stack, on the GPUs that nvidia-smi numbers `gpus`. Paths must be absolute.

        Start it from a thread that outlives it: bubblewrap ends with the thread that started it.
        """
        return self._command(arguments, gpus, [self.slime, self.megatron, self._sglang], readable, writable)

    def run(
        self,
        what: str,
        arguments: Sequence[str],
        *,
        gpus: Sequence[int] = (),
        readable: Sequence[Path] = (),
        writable: Sequence[Path] = (),
        seconds: float,
        progress: Progress,
    ) -> list[str]:
        """The command's lines of output. Raises `CommandFailed`."""
        return self._run(
            what, self.command(arguments, gpus=gpus, readable=readable, writable=writable), seconds, progress
        )

    def _command(
        self,
        arguments: Sequence[str],
        gpus: Sequence[int],
        sources: Sequence[Path],
        readable: Sequence[Path],
        writable: Sequence[Path],
    ) -> StackCommand:
        imports = [self._bridge.folder, *sources]
        return self.way.command(
            ["-I", "-S", str(self._bridge.keeper), *arguments],
            stack_variables(gpus, imports, self._caches),
            [*imports, *readable],
            [self._caches, *writable],
        )

    def _run(self, what: str, command: StackCommand, seconds: float, progress: Progress) -> list[str]:
        self._bridge.ensure()
        with making(self._caches):
            (self._caches / "tmp").mkdir(parents=True, exist_ok=True)
        return run_command(
            what, command.argv, seconds=seconds, env=command.env, guarded=False, report=reporter(what, progress)
        )
