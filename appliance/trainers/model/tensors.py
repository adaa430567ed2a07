"""Reading and writing safetensors files as bytes, so that no PyTorch and little memory are needed."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from appliance.errors import InfraError
from appliance.utils.files import MIB

INDEX = "model.safetensors.index.json"
_HEADER_MIB = 100
_CHUNK = 16 * MIB
# Bytes of a number, and which bits of its last two bytes are all set if it is infinite or not a number.
_FLOATS = {"F64": (8, 0x7F, 0xF0), "F32": (4, 0x7F, 0x80), "BF16": (2, 0x7F, 0x80), "F16": (2, 0x7C, 0x00)}


@dataclass(frozen=True)
class ByteSpan:
    path: Path
    start: int
    size: int


@dataclass(frozen=True)
class StoredTensor:
    """A tensor, whose bytes are those of its spans in order."""

    dtype: str
    shape: tuple[int, ...]
    spans: tuple[ByteSpan, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    def chunks(self) -> Iterator[bytes]:
        for span in self.spans:
            with span.path.open("rb") as file:
                file.seek(span.start)
                for done in range(0, span.size, _CHUNK):
                    yield file.read(min(_CHUNK, span.size - done))

    def finite(self) -> bool:
        if self.dtype not in _FLOATS:
            return True
        width, high, low = _FLOATS[self.dtype]
        suspect = bytes(byte & high == high for byte in range(256))
        for chunk in self.chunks():
            marks, at = chunk[width - 1 :: width].translate(suspect), -1
            while (at := marks.find(1, at + 1)) >= 0:
                if chunk[(at + 1) * width - 2] & low == low:
                    return False
        return True


def tensors_in(folder: Path) -> dict[str, StoredTensor]:
    """The tensors that transformers would load. An index must agree with the files that it names."""
    single = folder / "model.safetensors"
    if single.exists() or not (folder / INDEX).exists():
        files = [single] if single.exists() else sorted(folder.glob("*.safetensors"))
        return {name: each for path in files for name, each in _read(path).items()}
    try:
        places = dict(json.loads((folder / INDEX).read_bytes())["weight_map"])
        found = {name: each for file in sorted(set(places.values())) for name, each in _read(folder / file).items()}
    except (ValueError, KeyError, TypeError) as error:
        raise InfraError(f"{folder / INDEX} is damaged: {error!r}") from error
    if wrong := [
        name for name, file in places.items() if name not in found or found[name].spans[0].path != folder / file
    ]:
        raise InfraError(f"{folder / INDEX} names the wrong file for {wrong[0]}.")
    return {name: each for name, each in found.items() if name in places}


def write_tensors(path: Path, tensors: Mapping[str, StoredTensor], wrote: Callable[[int], None]) -> None:
    # The widest numbers come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].size // max(1, math.prod(tensors[name].shape)), name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        each = tensors[name]
        header[name] = {"dtype": each.dtype, "shape": each.shape, "data_offsets": [end, end + each.size]}
        end += each.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for chunk in tensors[name].chunks():
                wrote(file.write(chunk))


def _read(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > _HEADER_MIB * MIB:
                raise ValueError(f"its header is over the limit of {_HEADER_MIB} MiB")
            header = dict(json.loads(file.read(length)))
        header.pop("__metadata__", None)
        found = {}
        for name, each in header.items():
            start, end = each["data_offsets"]
            found[name] = StoredTensor(
                each["dtype"], tuple(each["shape"]), (ByteSpan(path, 8 + length + start, end - start),)
            )
        if 8 + length + sum(each.size for each in found.values()) != path.stat().st_size:
            raise ValueError("its size differs from what its header says")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InfraError(f"Cannot read the weights in {path}: {error}.") from error
    return found
