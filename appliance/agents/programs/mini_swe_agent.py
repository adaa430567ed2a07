"""mini-swe-agent, which speaks Chat Completions and has one tool."""

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program

# It takes the problem only as an argument, and the kernel limits the length of real ones.
_START = "import sys; sys.argv += ['--task=' + sys.stdin.read()]; from minisweagent.run.mini import app; app()"
_VARIABLES = {
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


def _invocation(launch: LaunchContext) -> Invocation:
    options = ["--model", f"openai/{MODEL}", "--yolo", "--exit-immediately", "--cost-limit", "0"]
    for setting in (
        "mini.yaml",
        "model.model_kwargs.max_retries=0",
        f"model.model_kwargs.timeout={launch.timeout_ms / 1000}",
    ):
        options += ["--config", setting]
    options += ["--output", f"{launch.home}/trajectory.json"]
    return Invocation(
        argv=[f"{launch.folder}/start/python", "-I", "-B", "-X", "utf8", f"{launch.home}/start.py", *options],
        variables=_VARIABLES | {"OPENAI_API_BASE": f"{launch.url}/v1", "OPENAI_API_KEY": launch.key},
        files={"start.py": _START},
    )


PROGRAM = Program(_invocation)
