"""Every recipe key, with its type, bounds and default. docs/recipes.md explains them."""

import re
import shlex
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Name = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]*$")]
OptionalName = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00-\x1f]*$")]
Split = Annotated[Name, AfterValidator(lambda name: name.strip().lower() or "train")]
Count = Annotated[int, Field(ge=1, le=10_000_000)]
CountOrZero = Annotated[int, Field(ge=0, le=10_000_000)]
Seconds = Annotated[float, Field(gt=0, le=7 * 86400)]

RUN_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"


def _listed(value: object) -> object:
    """On the command line a list is `a,b`, or as in TOML, with or without the quotes that the shell eats."""
    if not isinstance(value, str):
        return value
    inside = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    return [word for each in inside.split(",") if (word := each.strip().strip("'\""))]


Globs = Annotated[list[Name], BeforeValidator(_listed), Field(description="a list of globs")]


def _words(value: object) -> object:
    """Flags are one text, split as a shell would, or a list in which a flag may share an entry with its value."""
    if isinstance(value, str):
        return _listed(value) if value.startswith("[") else shlex.split(value)
    if not isinstance(value, list):
        return value
    paired = re.compile(r"(--[\w-]+) +(.+)")
    words = [str(each) if type(each) in (int, float) else each for each in value]
    matches = [(each, paired.fullmatch(each) if isinstance(each, str) else None) for each in words]
    return [word for each, match in matches for word in (match.groups() if match else [each])]


Flags = Annotated[
    list[Name], BeforeValidator(_words), Field(max_length=1000, description="flags, as one text or as a list of texts")
]


def _address(value: str) -> str:
    """`urlsplit` raises the same error for a broken host or port."""
    parts = urlsplit(value if "//" in value else f"//{value}")
    if value and (parts.port == 0 or not parts.hostname):
        raise ValueError(value)
    return value


Address = Annotated[str, AfterValidator(_address)]
GpuCount = Annotated[int, Field(ge=0, le=1024)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class RunConfig(Table):
    name: str = Field(
        default="", pattern=f"^({RUN_NAME})?$", description="letters, digits, '.', '_' and '-', at most 100"
    )


class ModelConfig(Table):
    name: Name
    revision: OptionalName = ""
    context: int = Field(default=4096, ge=32, le=10_000_000)
    tool_format: Literal["auto", "hermes", "qwen3_coder"] = "auto"
    thinking: bool | Literal["auto"] = Field(default="auto", description='true, false or "auto"')


class TasksConfig(Table):
    source: Name
    format: Name = "auto"
    revision: OptionalName = ""
    split: Split = "train"
    include: Globs = []
    exclude: Globs = []
    held_out: CountOrZero = 0
    held_out_seed: int = Field(default=0, ge=0, lt=2**32)
    limit: CountOrZero = 0
    admission_runs: int = Field(default=3, ge=0, le=100)


class AgentConfig(Table):
    name: Name = "rewrite"
    max_turns: Count = 2
    max_turn_tokens: Count = 512
    timeout: Seconds = 1800.0
    api: Literal["auto", "chat", "responses", "messages"] = "auto"
    command: str = Field(default="", max_length=100_000, pattern=r"^[^\x00]*$")
    folder: OptionalName = ""
    skill: OptionalName = ""


class SandboxConfig(Table):
    runtime: Name = "auto"
    command_timeout: Seconds = 300.0
    memory_mib: int = Field(default=4096, ge=64, le=10_000_000)
    output_kib: int = Field(default=8192, ge=1, le=65536)
    processes: int = Field(default=512, ge=4, le=100_000)
    cores: int = Field(default=2, ge=1, le=1024)
    parallel_pulls: int = Field(default=4, ge=1, le=64)
    hub_mirror: str = Field(
        default="",
        pattern=r"^((localhost|[a-z0-9-]+\.[a-z0-9.-]+|[a-z0-9-]+:[0-9]+)(:[0-9]+)?(/[a-z0-9._/-]*)?)?$",
        description="a registry's host, with an optional port and path, and without https://",
    )
    swerex: Annotated[
        list[Annotated[Address, Field(max_length=2000, pattern=r"^(https?://[^\s@?#]+|modal(:[1-9][0-9]{0,2})?)$")]],
        BeforeValidator(_listed),
    ] = Field(default=[], max_length=1000, description='a list of URLs without passwords, or "modal:COUNT"')


class TrainConfig(Table):
    trainer: Literal["auto", "embedded", "slime"] = "auto"
    steps: Count = 100
    max_hours: float = Field(default=0.0, ge=0, le=100_000)
    groups: int = Field(default=8, ge=1, le=4096)
    group_size: int = Field(default=8, ge=2, le=1024)
    seed: int = Field(default=0, ge=0, lt=2**32)
    temperature: float = Field(default=1.0, ge=0.01, le=10)
    concurrency: int = Field(default=64, ge=1, le=4096)
    max_staleness: int = Field(default=1, ge=0, le=100)
    drop_stale: bool = False
    draw: Literal["epochs", "pass_rate"] = "epochs"
    refill: int = Field(default=0, ge=0, le=4096)
    advantage: Literal["grpo", "leave_one_out"] = "grpo"
    scale_by_std: bool = True
    mask_unfinished: bool = False
    loss_mean: Literal["episode", "token", "constant"] = "episode"
    ratio: Literal["token", "sequence"] = "token"
    lr: float = Field(default=1e-5, ge=0, le=1)
    warmup_steps: CountOrZero = 0
    lr_decay: Literal["none", "linear", "cosine"] = "none"
    adam_beta2: float = Field(default=0.99, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0, le=1)
    lora_rank: int = Field(default=16, ge=0, le=1024)
    lora_layers: int = Field(default=0, ge=0, le=1024)
    updates_per_step: int = Field(default=1, ge=1, le=4096)
    clip_low: float = Field(default=0.2, gt=0, le=1)
    clip_high: float = Field(default=0.28, gt=0)
    dual_clip: float = Field(default=0.0, ge=0)
    kl: float = Field(default=0.0, ge=0)
    importance_cap: float = Field(default=2.0, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    step_timeout: Seconds = 6 * 3600.0
    restarts: int = Field(default=3, ge=0, le=1000)
    save_every: Count = 10
    keep_checkpoints: Count = 2

    @model_validator(mode="after")
    def _dual_clip_is_above_one(self) -> Self:
        if 0 < self.dual_clip <= 1:
            raise ValueError("train.dual_clip must be above 1, such as 3, or 0 to turn it off")
        return self


class WarmStartConfig(Table):
    demonstrations: CountOrZero = 0
    epochs: float = Field(default=1.0, gt=0, le=10_000)
    lr: float = Field(default=3e-4, gt=0, le=1)
    batch_size: int = Field(default=8, ge=1, le=65536)
    lora_rank: int = Field(default=16, ge=0, le=1024)
    cold_tasks: CountOrZero = 0


class EvalConfig(Table):
    enabled: bool = True
    every: CountOrZero = 25
    source: OptionalName = ""
    revision: OptionalName = ""
    split: Split = "test"
    limit: CountOrZero = 0
    samples: int = Field(default=1, ge=1, le=1024)
    temperature: float = Field(default=1.0, ge=0, le=10)


class HealthConfig(Table):
    pilot: bool = True
    pilot_groups: int = Field(default=16, ge=1, le=4096)
    pause: bool = True
    min_free_gib: float = Field(default=1.0, ge=0, le=1e9)


class ReportConfig(Table):
    wandb: Literal["auto", "online", "offline", "off"] = "auto"
    project: OptionalName = ""
    tensorboard: bool = False


class GpusConfig(Table):
    train: GpuCount = 0
    serve: GpuCount = 0


class ClusterConfig(Table):
    address: Address = Field(
        default="", pattern=r"^(auto|[A-Za-z0-9_.\[\]:-]{1,255}:[0-9]{1,5})?$", description='"auto" or HOST:PORT'
    )
    train_nodes: GpuCount = 0
    serve_nodes: GpuCount = 0
    private_network: bool = False

    @model_validator(mode="after")
    def _nodes_have_a_cluster(self) -> Self:
        if (self.train_nodes or self.serve_nodes) and not (self.address and self.train_nodes and self.serve_nodes):
            raise ValueError("cluster.train_nodes and cluster.serve_nodes need each other, and cluster.address")
        return self


class SlimeConfig(Table):
    stack: Literal["auto", "present", "docker", "podman", "apptainer", "environment"] = "auto"
    image: OptionalName = ""
    tensor_parallel: GpuCount = 0
    context_parallel: GpuCount = 0
    expert_parallel: GpuCount = 0
    pipeline_parallel: GpuCount = 0
    optimizer_offload: bool | Literal["auto"] = Field(default="auto", description='true, false or "auto"')
    gpus_per_engine: GpuCount = 0
    model_flags: Flags = []
    flags: Flags = []


class Recipe(Table):
    run: RunConfig = RunConfig()
    model: ModelConfig
    tasks: TasksConfig
    agent: AgentConfig = AgentConfig()
    sandbox: SandboxConfig = SandboxConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    health: HealthConfig = HealthConfig()
    report: ReportConfig = ReportConfig()
    gpus: GpusConfig = GpusConfig()
    cluster: ClusterConfig = ClusterConfig()
    slime: SlimeConfig = SlimeConfig()

    @model_validator(mode="after")
    def _eval_is_held_out(self) -> Self:
        if self.eval.revision and not self.eval.source:
            raise ValueError("eval.revision is the revision of eval.source, which is not set")
        if self.eval.enabled and self.eval.source and self.tasks.held_out:
            raise ValueError("tasks.held_out and eval.source both say what is evaluated. Remove one of them")
        if self.eval.enabled and not (self.eval.source or self.tasks.held_out) and self.eval.split == self.tasks.split:
            raise ValueError(
                f"eval.split and tasks.split are both {self.eval.split!r}, so nothing is held out. "
                "Change one of them, or set tasks.held_out or eval.source, or set eval.enabled = false"
            )
        return self


def keys() -> dict[str, tuple[type[Table], str]]:
    """Each dotted key, with the table and the field that hold it."""
    found = {}
    for table, field in Recipe.model_fields.items():
        assert isinstance(field.annotation, type) and issubclass(field.annotation, Table)
        for name in field.annotation.model_fields:
            found[f"{table}.{name}"] = (field.annotation, name)
    return found
