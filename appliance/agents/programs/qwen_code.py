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


def _invocation(scene: LaunchContext) -> Invocation:
    generation = {
        "contextWindowSize": scene.context,
        "maxRetries": 0,
        "timeout": scene.timeout_ms,
        "samplingParams": {"max_tokens": scene.turn_tokens},
    }
    model = {"skipNextSpeakerCheck": True, "skipLoopDetection": True, "generationConfig": generation}
    variables = {"OPENAI_BASE_URL": f"{scene.url}/v1", "OPENAI_API_KEY": scene.key, "OPENAI_MODEL": MODEL}
    return Invocation(
        [scene.node, scene.package("@qwen-code/qwen-code/cli.js"), "--auth-type", "openai", "--yolo"],
        variables | {"QWEN_CODE_NO_RELAUNCH": "true"},
        {".qwen/settings.json": json.dumps(_SETTINGS | {"model": model})},
    )


PROGRAM = Program(_invocation)
