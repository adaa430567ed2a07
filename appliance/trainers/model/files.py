"""Writing a Hugging Face folder that is the original one, but with other weights."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from appliance.errors import InfraError, UserError
from appliance.trainers.model.tensors import INDEX, StoredTensor, tensors_in, write_tensors
from appliance.utils.files import MIB, read_text

_SHARD_BYTES = 4096 * MIB
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# By name, since a local model's folder may hold anything else too, and an export may be published.
_OTHER_FILES = (
    *("generation_config.json", "*processor_config.json", "chat_template*", "*.jinja", "LICENSE*", "NOTICE*"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
)


def read_config(model: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(model / "config.json", "model's configuration", limit_mib=16)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{model / 'config.json'} is not a JSON object: {error}.", "Restore the file.") from error


def write_model(
    folder: Path, original: Path, tensors: Mapping[str, StoredTensor], wrote: Callable[[int], None] = lambda _: None
) -> None:
    shards: list[dict[str, StoredTensor]] = [{}]
    room = _SHARD_BYTES
    for name, each in sorted(tensors.items()):
        if shards[-1] and each.size > room:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][name] = each
        room -= each.size
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_tensors(folder / file, shard, wrote)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(each.size for each in tensors.values())}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    (folder / "config.json").write_text(json.dumps(_config(original, tensors.values()), indent=2) + "\n")
    copy_other_files(original, folder)


def copy_other_files(original: Path, folder: Path) -> None:
    for pattern in _OTHER_FILES:
        for path in filter(Path.is_file, original.glob(pattern)):
            shutil.copyfile(path, folder / path.name)


def check_model(folder: Path, original: Path, read: Callable[[int], None] = lambda _: None) -> None:
    """Raises unless `folder` has exactly the tensors of `original`, with their shapes and with finite values."""
    wanted, found = tensors_in(original), tensors_in(folder)
    refuse("lacks", wanted.keys() - found.keys())
    refuse("has, unlike the original,", found.keys() - wanted.keys())
    shapes = {name: (found[name].shape, each.shape) for name, each in wanted.items()}
    refuse(
        "has the wrong shape for", [f"{name}: {new}, not {old}" for name, (new, old) in shapes.items() if new != old]
    )
    check_finite(found, read)


def check_finite(tensors: Mapping[str, StoredTensor], read: Callable[[int], None] = lambda _: None) -> None:
    for name, each in tensors.items():
        if not each.finite():
            raise InfraError(
                f"The tensor {name} has values that are not finite.",
                "Training may have diverged. `appliance export --step N` takes an earlier checkpoint.",
            )
        read(each.size)


def refuse(verb: str, names: Collection[str]) -> None:
    if names:
        raise InfraError(
            f"The exported model {verb} {len(names)} of the tensors, such as {min(names)}.",
            "Check that the original model's folder is unchanged, and any slime.model_flags. The checkpoint is kept.",
        )


def _config(original: Path, tensors: Collection[StoredTensor]) -> dict[str, Any]:
    """With the trained tensors' type. Loaders round to the type named here, which could undo a small update."""
    config, sizes = read_config(original), Counter[str]()
    for each in tensors:
        if each.spans[0].path.parent != original:
            sizes[each.dtype] += each.size
    if dtype := _DTYPES.get(max(sizes, key=sizes.__getitem__, default="")):
        for table in (config, *(each for each in config.values() if isinstance(each, dict))):
            table.update({key: dtype for key in ("dtype", "torch_dtype") if key in table})
        if "torch_dtype" not in config:
            config["dtype"] = dtype
    return config
