"""Playing single episodes with real sandboxes and a real grader."""

from appliance.agents.in_process import InProcessAgent
from appliance.rollout.episode import EpisodeRunner
from appliance.rollout.policy import EnginePolicy
from appliance.rollout.sandbox_pool import SandboxPool


def episode_runner(recipe, agent_class, grader, engine, template, store, **options):
    """A runner for an agent class, whose sandboxes come from the grader's runtime."""
    return EpisodeRunner(
        recipe=recipe,
        agent=InProcessAgent(agent_class, recipe.agent.timeout),
        sandboxes=SandboxPool(grader.runtime, most=1),
        grader=grader,
        policy=EnginePolicy(engine, template),
        store=store,
        **options,
    )
