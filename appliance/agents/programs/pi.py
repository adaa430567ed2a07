"""pi, which speaks any of the three APIs."""

import json

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program

_CHAT = ("openai-completions", "/v1")
_APIS = {"auto": _CHAT, "chat": _CHAT, "responses": ("openai-responses", "/v1"), "messages": ("anthropic-messages", "")}
_SETTINGS = {"compaction": {"enabled": False}, "retry": {"enabled": False, "provider": {"maxRetries": 0}}}


def _invocation(scene: LaunchContext) -> Invocation:
    api, path = _APIS[scene.settings.api]
    model = {"id": MODEL, "contextWindow": scene.context, "maxTokens": scene.turn_tokens}
    provider = {"baseUrl": scene.url + path, "api": api, "apiKey": scene.key, "models": [model]}
    script = scene.package("@earendil-works/pi-coding-agent/dist/bundle/cli.js")
    return Invocation(
        [scene.node, script, "--provider", "gateway", "--model", MODEL, "--no-session", "--print"],
        {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
        {
            ".pi/agent/models.json": json.dumps({"providers": {"gateway": provider}}),
            ".pi/agent/settings.json": json.dumps(_SETTINGS),
        },
    )


PROGRAM = Program(_invocation)
