"""One update on Slime's training ranks, with the flags that the plan gives a made-up model."""

import json
import shutil
from pathlib import Path

from tests.slime.parsing import planned_flags
from tests.trainers.slime.plan.published import box, config_folder

HERE = Path(__file__).parent


def narrow_model(folder, tokenizer_from, vocabulary, tied):
    """The folder of a model with two narrow layers. It has no weights, since the ranks draw their own."""
    folder.mkdir()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"head_dim": 16, "num_hidden_layers": 2, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    model = config_folder(folder, "Qwen2.5-7B", **sizes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_from / name, model / name)
    return model


def flags_for(model, *settings):
    words = ["swegym-qwen3.5-4b", f"model.name={model}", "train.importance_cap=0", "gpus.serve=1", *settings]
    return [*planned_flags(model.parent, box(count=3), *words), "--init-method-std", "0.3"]


def train_cases(stack, folder, cases):
    """For each case of `training_ranks.py`, what each of its ranks saved."""
    (path := folder / "cases.json").write_text(json.dumps(cases))
    script = [str(HERE / "training_ranks.py"), str(path)]
    stack.run("train", script, readable=[HERE], writable=[folder], seconds=3600, progress=lambda *_: None)
    ranks = [sorted(folder.glob(f"case-{number}.[0-9]")) for number in range(len(cases))]
    return [[json.loads(file.read_text()) for file in files] for files in ranks]
