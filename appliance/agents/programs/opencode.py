"""OpenCode, which speaks Chat Completions."""

import json

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program

_FEATURES_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")


def _invocation(launch: LaunchContext) -> Invocation:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{launch.url}/v1", "apiKey": launch.key, "timeout": False},
        "models": {MODEL: {"limit": {"context": launch.context, "output": launch.turn_tokens}}},
    }
    config = {
        "model": f"gateway/{MODEL}",
        "autoupdate": False,
        "share": "disabled",
        "permission": "allow",
        "compaction": {"auto": False, "prune": False},
        "snapshot": False,
        "provider": {"gateway": provider},
    }
    return Invocation(
        # Without a title, it asks the model for one.
        argv=[launch.package("opencode-linux-x64-baseline/bin/opencode"), "run", "--title", "task"],
        variables={f"OPENCODE_DISABLE_{name}": "1" for name in _FEATURES_OFF},
        files={".config/opencode/opencode.json": json.dumps(config)},
    )


PROGRAM = Program(_invocation)
