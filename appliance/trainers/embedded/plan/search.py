"""Lists the layouts that an engine allows for a workload, in order of preference, and finds those that fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from appliance.errors import UserError
from appliance.machine.detect import GIB, has_bfloat16
from appliance.machine.gpus import USABLE_GPU_SHARE
from appliance.trainers.embedded.plan.engines import OWN, SGLANG, VLLM, adapter_modules, fixed_memory_fraction
from appliance.trainers.embedded.plan.layout import SAMPLER_CACHE, EmbeddedLayout
from appliance.trainers.embedded.plan.learner_memory import LearnerMemory
from appliance.trainers.embedded.plan.workload import Workload
from appliance.trainers.engine_memory import ENOUGH_EPISODES, EngineMemory, counts_to_divide, suits_kv_heads

SAMPLER_CACHE_SHARE = 0.2
PREFILL_TOKENS = 2048
_PREFILL_GIB = 3.75
"""What SGLang's own rule reserves for activations and CUDA graphs, when it reads `PREFILL_TOKENS` at once."""
_SGLANG_CUDA_GIB = 0.5
_SLEEPING_SGLANG_GIB = 1.5
_PARKED_LEARNER_GIB = 0.75
_ADAPTER_SLOTS = 3
_BLIND_FRACTION = 0.4
"""SGLang's share of the learner's GPU, for a model without an estimate."""
_WORTH_A_REHEARSAL_GIB = 0.5


def possible_layouts(workload: Workload, engine: str) -> list[EmbeddedLayout]:
    """Every layout that the recipe allows with this engine, whatever memory it takes. The best comes first."""
    _check_gpu_keys(workload, engine)
    if not workload.gpus or (engine == VLLM and workload.serve_only):
        takes_turns = engine == SGLANG and workload.recipe.engine.take_turns is True
        return [EmbeddedLayout(engine=engine, takes_turns=takes_turns)]
    if engine == OWN:
        return list(_with_own_sampler(workload))
    if engine == VLLM:
        return list(learner_layouts(workload, VLLM, _take(workload, _train_count(workload) or len(workload.gpus))))
    if workload.serve_only:
        layouts = list(_serving_only(workload))
    else:
        layouts = list(_on_one_gpu(workload) if len(workload.gpus) == 1 else _splits(workload))
    return sorted(layouts, key=_preference)


def fitting_layouts(workload: Workload, engine: str) -> list[EmbeddedLayout]:
    return [layout for layout in possible_layouts(workload, engine) if fits(layout, workload)]


def fits(layout: EmbeddedLayout, workload: Workload) -> bool:
    # Our own sampler is the last resort, so it is tried unless it needs more than the whole GPU.
    has_room = layout.total_gib <= layout.memory_gib if layout.engine == OWN else layout.spare_gib >= 0
    return has_room and layout.engine_holds_an_episode and layout.peak_host_gib <= workload.machine.memory_gib


def ever_leaner(layouts: Sequence[EmbeddedLayout]) -> list[EmbeddedLayout]:
    """The first layout, and those to fall back on in turn if it runs out of memory."""
    chosen = [layouts[0]]
    for layout in layouts[1:]:
        last = chosen[-1]
        if layout.learner:
            is_leaner = layout.spare_gib > last.spare_gib + _WORTH_A_REHEARSAL_GIB
        else:
            is_leaner = (layout.takes_turns, layout.data_parallel) > (last.takes_turns, last.data_parallel)
        if is_leaner:
            chosen.append(layout)
    return chosen


def _preference(layout: EmbeddedLayout) -> tuple[float, ...]:
    """The sort key that puts the best layout first."""
    episodes = layout.serving.cached_episodes() if layout.serving else ENOUGH_EPISODES
    gpus = len({*layout.train_gpus, *layout.serve_gpus})
    ranks = len(layout.train_gpus)
    return (
        -gpus,
        -min(episodes, ENOUGH_EPISODES),
        layout.takes_turns,
        abs(ranks - gpus // 2),
        ranks,
        layout.gpus_per_engine,
        layout.whole_segments,
    )


def _check_gpu_keys(workload: Workload, engine: str) -> None:
    recipe = workload.recipe
    train = recipe.gpus.train
    serve = recipe.gpus.serve
    total = len(workload.gpus)
    if engine == OWN and max(train, serve) > 1:
        raise UserError(
            "gpus.train or gpus.serve asks for several GPUs, but the embedded trainer's own sampler uses one.",
            'Set both to 0, or set engine.name = "sglang".',
        )
    needed = max(train, serve)
    if engine == SGLANG and total > 1:
        needed = max(train, 1) + max(serve, 1)
    if needed > total:
        raise UserError(
            f"gpus.train = {train} and gpus.serve = {serve} need {needed} GPUs, and {total} can be used.",
            "Set both to 0 to let the plan choose, or check CUDA_VISIBLE_DEVICES.",
        )
    if recipe.train.optimizer == "adamw_8bit" and train > 1:
        raise UserError(
            f'train.optimizer = "adamw_8bit" needs one training GPU, and gpus.train = {train}.',
            'Set gpus.train = 1, or train.optimizer = "adamw".',
        )
    if engine == SGLANG and total > 1 and recipe.engine.take_turns is True:
        raise UserError(
            f"engine.take_turns = true is for one GPU, and {total} can be used.",
            'Set it to "auto", or name one GPU in CUDA_VISIBLE_DEVICES.',
        )


def _train_count(workload: Workload) -> int:
    """How many GPUs must train, or 0 if the plan may choose."""
    return 1 if workload.recipe.train.optimizer == "adamw_8bit" else workload.recipe.gpus.train


def _take(workload: Workload, count: int) -> tuple[int, ...]:
    return tuple(sorted(workload.gpus[:count]))


def learner_layouts(workload: Workload, engine: str, gpus: tuple[int, ...]) -> Iterator[EmbeddedLayout]:
    """Yield the ways to train on these GPUs, as layouts in which no GPU serves yet."""
    layout = EmbeddedLayout(engine=engine, train_gpus=gpus, memory_gib=workload.smallest_gib(gpus))
    if not workload.sizes:
        yield layout
        return
    learner = LearnerMemory(
        sizes=workload.sizes,
        train=workload.recipe.train,
        context=workload.recipe.model.context,
        ranks=len(gpus),
        number_bytes=number_bytes(workload, gpus),
        shares_prefixes=False,
    )
    can_share = workload.has_plain_attention and len(gpus) == 1
    if can_share:
        yield replace(layout, learner=replace(learner, shares_prefixes=True))
    yield replace(layout, learner=learner, whole_segments=can_share)


def number_bytes(workload: Workload, gpus: Sequence[int]) -> int:
    """The size of the numbers in which these GPUs compute. Without any, it is the CPU's."""
    return 2 if gpus and all(has_bfloat16(workload.machine.by_index[index]) for index in gpus) else 4


def _with_own_sampler(workload: Workload) -> Iterator[EmbeddedLayout]:
    gpu = tuple(workload.machine.by_index)[:1]
    memory_gib = workload.smallest_gib(gpu)
    sampler = {}
    if workload.sizes:
        sampler["the sampler's weights"] = number_bytes(workload, gpu) * workload.sizes.parameters / GIB
        sampler[SAMPLER_CACHE] = SAMPLER_CACHE_SHARE * memory_gib
    layouts = [EmbeddedLayout(memory_gib=memory_gib)] if workload.serve_only else learner_layouts(workload, OWN, gpu)
    for layout in layouts:
        yield replace(layout, serve_gpus=gpu, beside_learner=sampler)


def _serving_only(workload: Workload) -> Iterator[EmbeddedLayout]:
    for count in range(1, len(workload.gpus) + 1):
        yield from _with_engines(workload, EmbeddedLayout(engine=SGLANG), _take(workload, count))


def _splits(workload: Workload) -> Iterator[EmbeddedLayout]:
    """Yield the layouts in which some GPUs train and the others serve."""
    total = len(workload.gpus)
    serve = workload.recipe.gpus.serve
    train = _train_count(workload) or (total - serve if serve else 0)
    for ranks in [train] if train else range(1, total):
        gpus = _take(workload, ranks + serve if serve else total)
        for layout in learner_layouts(workload, SGLANG, gpus[:ranks]):
            yield from _with_engines(workload, layout, gpus[ranks:])


def _on_one_gpu(workload: Workload) -> Iterator[EmbeddedLayout]:
    """Yield the layouts in which SGLang and the learner share a GPU, and those in which they take turns on it."""
    gpu = _take(workload, 1)
    memory_gib = workload.smallest_gib(gpu)
    recipe = workload.recipe
    for layout in learner_layouts(workload, SGLANG, gpu):
        if recipe.engine.take_turns is not True:
            left = (layout.spare_gib - _PREFILL_GIB) / memory_gib if layout.learner else _BLIND_FRACTION
            for shared in _with_engines(workload, layout, gpu, left):
                taken = {"SGLang": shared.memory_fraction * memory_gib + _PREFILL_GIB} if layout.learner else {}
                yield replace(shared, beside_learner=taken)
        if recipe.engine.take_turns is not False and recipe.train.lora_rank:
            left = _own_fraction(memory_gib) - _PARKED_LEARNER_GIB / memory_gib
            taken = {"SGLang, while it sleeps": _SLEEPING_SGLANG_GIB} if layout.learner else {}
            yield from _with_engines(workload, replace(layout, takes_turns=True, beside_learner=taken), gpu, left)


def _own_fraction(memory_gib: float) -> float:
    """SGLang's memory fraction on a GPU that it has to itself."""
    return min(USABLE_GPU_SHARE, 1 - _PREFILL_GIB / memory_gib)


def _with_engines(
    workload: Workload, layout: EmbeddedLayout, gpus: tuple[int, ...], left: float = 1
) -> Iterator[EmbeddedLayout]:
    """Yield `layout` with each division of `gpus` into SGLang engines. One may take `left` of a GPU at most."""
    memory_gib = workload.smallest_gib(gpus)
    percent = math.floor(100 * min(left, _own_fraction(memory_gib)))
    fraction = fixed_memory_fraction(workload.recipe) or max(1, percent) / 100
    layout = replace(layout, serve_gpus=gpus, memory_fraction=fraction)
    sizes = workload.sizes
    if not sizes:
        yield layout
        return
    rank = workload.recipe.train.lora_rank if adapter_modules(workload) else 0
    adapters_gib = _ADAPTER_SLOTS * 2 * sizes.adapter_parameters(rank) / GIB
    common = math.gcd(*counts_to_divide(sizes, len(gpus)).values())
    for per_engine in range(1, common + 1):
        if common % per_engine == 0 and suits_kv_heads(sizes, per_engine):
            serving = EngineMemory(
                sizes=sizes,
                context=workload.recipe.model.context,
                gpus=len(gpus),
                gpus_per_engine=per_engine,
                memory_gib=memory_gib,
                memory_fraction=fraction,
                runtime_gib=_SGLANG_CUDA_GIB + adapters_gib,
            )
            yield replace(layout, gpus_per_engine=per_engine, serving=serving)
