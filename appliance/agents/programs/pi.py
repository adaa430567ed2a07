"""pi, which speaks any of the three APIs."""

import json

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program

_CHAT = ("openai-completions", "/v1")
_APIS = {"auto": _CHAT, "chat": _CHAT, "responses": ("openai-responses", "/v1"), "messages": ("anthropic-messages", "")}
_SETTINGS = {"compaction": {"enabled": False}, "retry": {"enabled": False, "provider": {"maxRetries": 0}}}


def _invocation(launch: LaunchContext) -> Invocation:
    api, path = _APIS[launch.settings.api]
    model = {"id": MODEL, "contextWindow": launch.context, "maxTokens": launch.turn_tokens}
    provider = {"baseUrl": launch.url + path, "api": api, "apiKey": launch.key, "models": [model]}
    script = launch.package("@earendil-works/pi-coding-agent/dist/bundle/cli.js")
    return Invocation(
        argv=[launch.node, script, "--provider", "gateway", "--model", MODEL, "--no-session", "--print"],
        variables={"PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
        files={
            ".pi/agent/models.json": json.dumps({"providers": {"gateway": provider}}),
            ".pi/agent/settings.json": json.dumps(_SETTINGS),
        },
    )


PROGRAM = Program(_invocation)
