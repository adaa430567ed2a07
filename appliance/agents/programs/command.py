"""The user's own program."""

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program


def _invocation(scene: LaunchContext) -> Invocation:
    variables = {
        "OPENAI_BASE_URL": f"{scene.url}/v1",
        "OPENAI_API_KEY": scene.key,
        "ANTHROPIC_BASE_URL": scene.url,
        "ANTHROPIC_API_KEY": scene.key,
        "APPLIANCE_PROBLEM_FILE": scene.problem_file,
        "APPLIANCE_MODEL": MODEL,
        "APPLIANCE_CONTEXT": str(scene.context),
        "APPLIANCE_AGENT_FOLDER": scene.folder,
    }
    return Invocation([".", f"{scene.home}/command.sh"], variables, {"command.sh": scene.settings.command + "\n"})


PROGRAM = Program(_invocation, pinned=False)
