"""From a recipe and played groups to each update's gradient, against the formulas written out one token at a time."""

import random
from array import array
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from appliance.errors import InfraError
from appliance.machine.detect import this_machine
from appliance.recipe.loading import load_recipe
from appliance.records import Episode, Group, Task, Turn
from appliance.rollout.advantages import assign_advantages, build_batch
from appliance.trainers.embedded.backend import EmbeddedBackend
from appliance.trainers.embedded.worker import checkpoints, learner
from appliance.trainers.embedded.worker.learner import Learner
from appliance.trainers.protocol import NOT_FINITE, Command
from tests.support.training import PROMPT, SEGMENTS, plain_logprobs

PLAIN = (
    "train.lora_rank=0 train.lr=3e-3 train.updates_per_step=2 train.max_grad_norm=1e9 train.temperature=1 train.kl=0 "
    "train.importance_cap=2 train.clip_low=0.2 train.clip_high=0.28 train.scale_by_std=false train.advantage=grpo "
    "train.warmup_steps=0 train.lr_decay=none train.loss_mean=episode agent.max_turns=3 agent.max_turn_tokens=4"
)
REWARDS = [[1, 0, 0.5, None], [1, 1], [0, 1, 0]]


def set_up(model, folder, words):
    recipe = load_recipe("starter", [*PLAIN.split(), *words.split()])
    plan = EmbeddedBackend().plan(recipe, this_machine().model_copy(update={"gpus": []}), None)
    return recipe, plan.worker_settings(folder, model, folder)


def play_groups(model, recipe):
    """Episodes that share their first tokens and have one to three segments, sampled by somewhat other weights."""
    chance, groups = random.Random(0), []
    for number, rewards in enumerate(REWARDS):
        episodes = [Episode(10 * number + index, reward=reward) for index, reward in enumerate(rewards)]
        for index, episode in enumerate(episodes):
            for part in range(1 + index % 3):
                reply = [5] + [chance.randrange(100, 9000) for _ in range(chance.randrange(1, 4))]
                exact = plain_logprobs(model, PROMPT + reply)[-len(reply) :].tolist()
                logprobs = array("f", [each + chance.uniform(-1.2, 1) for each in exact])
                episode.turns.append(Turn(part, part, [], array("i", PROMPT), 0, array("i", reply), logprobs))
        groups.append(Group(number, Task("t", ""), 0, 0, episodes))
        assign_advantages(groups[-1], recipe.train)
    return groups


def plain_loss(model, start, group, groups, train, seen):
    """Of one of two updates. `seen` counts the bounds that took effect."""
    scored, total = [episode for each in groups for episode in each.episodes if episode.reward is not None], 0
    for episode in group.scored:
        length = sum(len(turn.completion_ids) for turn in episode.turns)
        divisor = {
            "episode": len(scored) * length,
            "token": sum(len(turn.completion_ids) for each in scored for turn in each.turns),
            "constant": len(scored) * 3 * 4,
        }[train.loss_mean]
        for turn in episode.turns if episode.advantage else []:
            tokens, count, advantage = (
                list(turn.prompt_ids + turn.completion_ids),
                len(turn.completion_ids),
                episode.advantage,
            )
            now, first = plain_logprobs(model, tokens)[-count:], plain_logprobs(start, tokens)[-count:].detach()
            sampled = torch.tensor(turn.logprobs.tolist())
            ratios = (now - (first if train.importance_cap else sampled)).exp()
            for index in range(count):
                ratio = ratios.prod() ** (1 / count) if train.ratio == "sequence" else ratios[index]
                if advantage > 0 and ratio > 1 + train.clip_high:
                    ratio, seen["clip"] = 1 + train.clip_high, 1
                elif advantage < 0 and ratio < 1 - train.clip_low:
                    ratio, seen["clip"] = 1 - train.clip_low, 1
                elif advantage < 0 and 0 < train.dual_clip < ratio:
                    ratio, seen["dual"] = train.dual_clip, 1
                weight = min((first - sampled)[index].exp(), train.importance_cap) if train.importance_cap else 1
                odds = (first - now)[index].exp()
                total = total + (train.kl * (odds - 1 - odds.log()) - weight * ratio * advantage) / (divisor / 2)
    return total


@pytest.mark.parametrize(
    "words",
    [
        "train.loss_mean=episode",
        "train.loss_mean=token train.kl=0.1",
        "train.loss_mean=constant",
        "train.ratio=sequence train.clip_low=3e-4 train.clip_high=4e-4",
        "train.dual_clip=1.5 train.importance_cap=0",
        "train.ratio=sequence train.dual_clip=1.1 train.loss_mean=token train.importance_cap=0 train.clip_high=0.5",
    ],
)
def test_an_option_has_the_loss_and_the_gradients_of_its_formula(tiny_model, tmp_path, words):
    recipe, settings = set_up(tiny_model, tmp_path, words)
    ours, updates = Learner(settings), []
    ours.scorer.chunk_nodes = 5
    start, plain = (AutoModelForCausalLM.from_pretrained(tiny_model) for _ in range(2))
    groups = play_groups(start, recipe)

    def keep(*_):
        updates.append({name: (each.detach().clone(), each.grad.clone()) for name, each in ours.trainable.items()})

    ours.optimizer.register_step_pre_hook(keep)
    metrics, losses, seen = ours.train(build_batch(1, groups, recipe)), [], Counter()
    assert metrics["computed_tokens"] < 3 * len(PROMPT) + metrics["trained_tokens"]
    for group, update in zip((groups[0], groups[2]), updates, strict=True):
        for name, each in plain.named_parameters():
            each.data, each.grad = update[name][0], None
        losses.append(plain_loss(plain, start, group, groups, recipe.train, seen))
        losses[-1].backward()
        wanted = {name: each.grad for name, each in plain.named_parameters()}
        assert max(each.abs().max() for each in wanted.values()) > 1e-3
        torch.testing.assert_close({name: update[name][1] for name in wanted}, wanted, atol=1e-5, rtol=1e-3)
    assert metrics["loss"] == pytest.approx(sum(losses).item() / 2, abs=1e-5)
    assert seen["clip"] and bool(seen["dual"]) == bool(recipe.train.dual_clip)


@pytest.mark.parametrize(
    ("decay", "shares"),
    [
        ("none", [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 2 / 8, 1 / 8]),
        ("cosine", [0.5, 1, 0.96194, 0.85355, 0.69134, 0.5, 0.14645, 0.03806]),
    ],
)
def test_ten_steps_are_five_and_a_resume_and_five(tiny_model, tmp_path, decay, shares):
    """Field case 34. Steps 3 and 8 have nothing to learn, and send no command."""
    words = f"train.steps=10 train.warmup_steps=2 train.lr_decay={decay} train.lora_rank=2 train.updates_per_step=1"
    _, settings = set_up(tiny_model, tmp_path, words)

    def rates(one, *steps):
        return [one.train(Command("train", step, tuple(SEGMENTS), 5))["lr"] for step in steps]

    unbroken, stopped, resumed = (Learner(settings) for _ in range(3))
    wanted = rates(unbroken, 1, 2, 4, 5, 6, 7, 9, 10)
    assert wanted == pytest.approx([3e-3 * share for share in shares], rel=1e-4)
    found = rates(stopped, 1, 2, 4, 5)
    checkpoints.save(stopped, settings, 5)
    checkpoints.restore(resumed, settings)
    assert found + rates(resumed, 6, 7, 9, 10) == wanted
    torch.testing.assert_close(resumed.trainable, unbroken.trainable)


def test_the_scheduled_rate_moves_and_decays_the_weights(tiny_model, tmp_path):
    _, warming = set_up(tiny_model, tmp_path, "train.warmup_steps=4 train.weight_decay=1")
    _, constant = set_up(tiny_model, tmp_path, "train.lr=7.5e-4 train.weight_decay=1")
    first, second = Learner(warming), Learner(constant)
    for each in (first, second):
        each.train(Command("train", 1, tuple(SEGMENTS), 5))
    torch.testing.assert_close(first.trainable, second.trainable)


@pytest.mark.parametrize("broken", ["gradient", "loss"])
def test_what_is_not_finite_changes_no_weight(tiny_model, tmp_path, monkeypatch, broken):
    ours = Learner(set_up(tiny_model, tmp_path, "train.weight_decay=1")[1])
    before = {name: each.detach().clone() for name, each in ours.trainable.items()}
    if broken == "gradient":
        ours.model.model.norm.weight.register_hook(lambda gradient: gradient / 0)
    else:
        usual = learner.policy_loss
        monkeypatch.setattr(learner, "policy_loss", lambda **given: (usual(**given)[0] + torch.inf, {}))
    with pytest.raises(InfraError) as refusal:
        ours.train(Command("train", 1, tuple(SEGMENTS), 5))
    assert refusal.value.cause == NOT_FINITE and not ours.optimizer.state
    torch.testing.assert_close(ours.trainable, before, atol=0, rtol=0)
