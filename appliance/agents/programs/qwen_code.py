"""Qwen Code, which speaks Chat Completions."""

import json

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program

_SETTINGS = {
    "general": {"enableAutoUpdate": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    # Blanking old tool results rewrites the history, which would start a new segment.
    "context": {"clearContextOnIdle": {"toolResultsThresholdMinutes": -1, "toolResultsTotalCharsThreshold": -1}},
    "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False, "enableAutoSkill": False},
}


def _invocation(launch: LaunchContext) -> Invocation:
    generation = {
        "contextWindowSize": launch.context,
        "maxRetries": 0,
        "timeout": launch.timeout_ms,
        "samplingParams": {"max_tokens": launch.turn_tokens},
    }
    model = {"skipNextSpeakerCheck": True, "skipLoopDetection": True, "generationConfig": generation}
    variables = {"OPENAI_BASE_URL": f"{launch.url}/v1", "OPENAI_API_KEY": launch.key, "OPENAI_MODEL": MODEL}
    return Invocation(
        argv=[launch.node, launch.package("@qwen-code/qwen-code/cli.js"), "--auth-type", "openai", "--yolo"],
        variables=variables | {"QWEN_CODE_NO_RELAUNCH": "true"},
        files={".qwen/settings.json": json.dumps(_SETTINGS | {"model": model})},
    )


PROGRAM = Program(_invocation)
