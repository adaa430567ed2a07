"""OpenCode, which speaks Chat Completions."""

import json

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program

_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")


def _invocation(scene: LaunchContext) -> Invocation:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{scene.url}/v1", "apiKey": scene.key, "timeout": False},
        "models": {MODEL: {"limit": {"context": scene.context, "output": scene.turn_tokens}}},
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
        [scene.package("opencode-linux-x64-baseline/bin/opencode"), "run", "--title", "task"],
        {f"OPENCODE_DISABLE_{name}": "1" for name in _OFF},
        {".config/opencode/opencode.json": json.dumps(config)},
    )


PROGRAM = Program(_invocation)
