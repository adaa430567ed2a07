"""The `command` agent: the user's own program, started by a shell command."""

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program


def _invocation(launch: LaunchContext) -> Invocation:
    variables = {
        "OPENAI_BASE_URL": f"{launch.url}/v1",
        "OPENAI_API_KEY": launch.key,
        "ANTHROPIC_BASE_URL": launch.url,
        "ANTHROPIC_API_KEY": launch.key,
        "APPLIANCE_PROBLEM_FILE": launch.problem_file,
        "APPLIANCE_MODEL": MODEL,
        "APPLIANCE_CONTEXT": str(launch.context),
        "APPLIANCE_AGENT_FOLDER": launch.folder,
    }
    return Invocation(
        argv=[".", f"{launch.home}/command.sh"],
        variables=variables,
        files={"command.sh": launch.settings.command + "\n"},
    )


PROGRAM = Program(_invocation, pinned=False)
