"""What the embedded trainer's worker is told when it starts."""

from dataclasses import dataclass, field

from appliance.trainers.schedule import Schedule

GPU_CHUNK_TOKENS = 4096
"""The most tokens in one pass over a tree of shared prefixes. With fewer, a GPU would mostly wait for Python."""


@dataclass(frozen=True)
class LossSettings:
    """The settings of the policy loss. Each is the recipe's key of the same name under [train]."""

    temperature: float = 1.0
    clip_low: float = 0.2
    clip_high: float = 0.28
    kl: float = 0.0
    importance_cap: float = 2.0
    ratio: str = "token"
    dual_clip: float = 0.0
    dppo_tv: float = 0.0
    dppo_kl: float = 0.0


@dataclass(frozen=True)
class EngineSettings:
    """Which engine samples, and how it gets the trained weights."""

    name: str = "embedded"
    adapters: bool = False
    """Whether it gets an adapter for each version. Otherwise it gets merged weights."""
    shares_gpu: bool = False
    takes_turns: bool = False
    """Whether it and the learner take turns on one GPU, while the other waits in host memory."""
    python: str = ""
    """The Python that has SGLang."""
    variables: dict[str, str] = field(default_factory=dict)
    """What that Python needs in its environment besides ours."""
    gpus: list[list[int]] = field(default_factory=lambda: [[]])
    """The GPUs of each SGLang server, as they count among the visible ones. A server with none runs on the CPU."""
    flags: list[str] = field(default_factory=list)
    adapter_modules: list[str] = field(default_factory=list)
    """The kinds of layer for which SGLang sets aside room for adapters."""
    url: str = ""
    """The address of a vLLM server."""


@dataclass(frozen=True)
class EmbeddedSettings:
    """The embedded worker's settings, as `trainer.json` holds them.

    A field that is named like a key under [train] gets that key's value.
    """

    model: str
    folder: str
    """The run's folder, which gets `checkpoints` and `model`."""
    sockets: str
    """A private folder with `supervisor.sock`, where the trainer may put its own socket."""
    devices: list[str] = field(default_factory=lambda: ["cpu"])
    """The device of each rank, such as `cuda:1`. Our own sampler runs on the first."""
    context: int = 4096
    seed: int = 0
    lr: float = 1e-5
    lora_rank: int = 16
    updates_per_step: int = 1
    max_grad_norm: float = 1.0
    keep_checkpoints: int = 2
    loss: LossSettings = LossSettings()
    adam_beta2: float = 0.99
    weight_decay: float = 0.0
    schedule: Schedule = field(default_factory=Schedule)
    bfloat16: bool = False
    lora_layers: int = 0
    rslora: bool = False
    quantize: str = "none"
    optimizer: str = "adamw"
    whole_segments: bool = False
    """Whether the learner shares no prefixes, even if it could. For a large model that takes less memory."""
    engine: EngineSettings = field(default_factory=EngineSettings)
    on_policy: bool = False
    """Whether sampling waits for each update, so that the sampler has no use for its cache during training."""
    serve_only: bool = False
    """Whether only the engine runs, as for `eval`. No second copy of the model is loaded for training."""

    @property
    def device(self) -> str:
        return self.devices[0]

    @property
    def bfloat16_base(self) -> bool:
        """Whether the weights are held in bfloat16. Trained ones never are, since a small update would be lost."""
        return self.bfloat16 and self.lora_rank > 0
