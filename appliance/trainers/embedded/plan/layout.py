"""One way in which the embedded trainer and its engine can use a machine, with the estimate behind it."""

from dataclasses import dataclass, field

from appliance.machine.gpus import USABLE_GPU_SHARE
from appliance.trainers.embedded.plan.engines import OWN, SGLANG
from appliance.trainers.embedded.plan.learner_memory import LearnerMemory
from appliance.trainers.engine_memory import EngineMemory

SAMPLER_CACHE = "the sampler's cache"
_PROCESS_GIB = 3.0
"""Host memory for the process behind each GPU."""


@dataclass(frozen=True, kw_only=True)
class EmbeddedLayout:
    """Which GPUs train and which serve, as nvidia-smi numbers them. By default there are none, and no estimate."""

    engine: str = OWN
    train_gpus: tuple[int, ...] = ()
    serve_gpus: tuple[int, ...] = ()
    gpus_per_engine: int = 1
    memory_fraction: float = 0
    """The share of each of its GPUs that SGLang takes for the weights and the cache."""
    takes_turns: bool = False
    whole_segments: bool = False
    """Whether the learner shares no prefixes although it could, because that takes less memory."""
    learner: LearnerMemory | None = None
    serving: EngineMemory | None = None
    """SGLang's estimate."""
    memory_gib: float = 0
    """The memory of the smallest GPU that trains, or that our own sampler has."""
    beside_learner: dict[str, float] = field(default_factory=dict)
    """The GiB that the engine takes of that GPU."""

    @property
    def shares_gpu(self) -> bool:
        return self.engine == SGLANG and (self.takes_turns or bool(set(self.train_gpus) & set(self.serve_gpus)))

    @property
    def data_parallel(self) -> int:
        return max(1, len(self.train_gpus))

    @property
    def pipeline_parallel(self) -> int:
        return 1

    @property
    def title(self) -> str:
        parts = [f"{self.data_parallel} ranks under FSDP" if self.data_parallel > 1 else "one rank"]
        if self.whole_segments:
            parts.append("no shared prefixes")
        if self.shares_gpu:
            parts.append("taking turns with SGLang" if self.takes_turns else "beside SGLang")
        return ", ".join(parts)

    @property
    def gpu_gib(self) -> float:
        """The estimate for each of the trainer's own processes, which is what a rehearsal measures."""
        if self.engine == OWN:
            # A rehearsal samples nothing, so the cache stays empty.
            return self.total_gib - self.beside_learner.get(SAMPLER_CACHE, 0)
        return sum(self.learner.terms.values()) if self.learner else 0

    @property
    def total_gib(self) -> float:
        """The estimate for each training GPU in all."""
        return sum(self._terms.values())

    @property
    def spare_gib(self) -> float:
        """What is left of the share of a training GPU that a plan may fill. It is negative if that is too small."""
        return USABLE_GPU_SHARE * self.memory_gib - self.total_gib

    @property
    def engine_holds_an_episode(self) -> bool:
        return not self.serving or self.serving.cached_episodes() > 0

    @property
    def host_gib(self) -> float:
        """The host memory that the trainer and the engine keep. Sandboxes get what is left."""
        parked = self.learner.weights_gib if self.learner and self.takes_turns else 0
        return self._engine_host_gib + parked

    @property
    def peak_host_gib(self) -> float:
        return max(self.host_gib, self._engine_host_gib + (self.learner.host_gib if self.learner else 0))

    @property
    def _engine_host_gib(self) -> float:
        """The processes, and the engine's weights if it takes turns."""
        processes = len(self.train_gpus) + (len(self.serve_gpus) if self.engine == SGLANG else 0)
        return _PROCESS_GIB * processes + (self.serving.weights_gib if self.serving and self.takes_turns else 0)

    @property
    def _terms(self) -> dict[str, float]:
        return (self.learner.terms if self.learner else {}) | self.beside_learner

    def estimate_lines(self) -> list[str]:
        lines = []
        if self._terms:
            heading = "The GPU:"
            if self.learner:
                billions = self.learner.sizes.parameters / 1e9
                heading = f"Each training GPU ({self.title}; {billions:.2f} billion parameters):"
            usable = f"{USABLE_GPU_SHARE * self.memory_gib:.1f} usable ({USABLE_GPU_SHARE:.0%} of {self.memory_gib:g})"
            lines += [heading, *(f"{gib:7.1f} GiB  {what}" for what, gib in self._terms.items())]
            lines.append(f"{self.total_gib:7.1f} GiB  in all, of {usable}")
        if self.serving:
            lines.append(f"Each serving GPU (engines: {self.serving.engines}, GPUs for each: {self.gpus_per_engine}):")
            lines += self.serving.estimate_lines()
        return lines
