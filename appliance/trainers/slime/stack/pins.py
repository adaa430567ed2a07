"""setup/stack.toml."""

import tomllib

from pydantic import BaseModel, ConfigDict

from appliance.utils.paths import shipped


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Repository(_Table):
    url: str
    commit: str


class Patches(_Table):
    folder: str
    megatron: tuple[str, ...]
    sglang: tuple[str, ...]
    sglang_mark: str


class ImagePins(_Table):
    name: str
    cuda: str
    gib: float


class Download(_Table):
    path: str
    size: int
    sha256: str


class EnvironmentPins(_Table):
    cuda: str
    gib: float
    python: str
    glibc: str
    released: str
    tools: tuple[str, ...]
    also: tuple[str, ...]
    built: tuple[str, ...]
    left_out: tuple[str, ...]
    replaced: dict[str, str]
    micromamba: Download


class Pins(_Table):
    slime: Repository
    megatron: Repository
    patches: Patches
    image: ImagePins
    environment: EnvironmentPins
    packages: dict[str, str]


def read_pins() -> Pins:
    return Pins.model_validate(tomllib.loads((shipped("setup") / "stack.toml").read_text()))
