"""OpenAI's Codex CLI, a static binary that speaks the Responses API."""

import tomli_w

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program

_OPTIONS = "exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox --ephemeral -"
_FEATURES_OFF = ("plugins", "apps", "multi_agent", "goals", "shell_snapshot")


def _invocation(launch: LaunchContext) -> Invocation:
    provider = {
        "name": "gateway",
        "base_url": f"{launch.url}/v1",
        "env_key": "APPLIANCE_KEY",
        "wire_api": "responses",
        "request_max_retries": 0,
        "stream_max_retries": 0,
        "stream_idle_timeout_ms": launch.timeout_ms,
    }
    config = {
        "model": MODEL,
        "model_provider": "gateway",
        "model_context_window": launch.context,
        "check_for_update_on_startup": False,
        "web_search": "disabled",
        # A login shell would replace the task's PATH with that of /etc/profile.
        "allow_login_shell": False,
        "analytics": {"enabled": False},
        "feedback": {"enabled": False},
        "features": dict.fromkeys(_FEATURES_OFF, False),
        "model_providers": {"gateway": provider},
    }
    binary = launch.package("@openai/codex/vendor/x86_64-unknown-linux-musl/bin/codex")
    return Invocation(
        argv=[binary, *_OPTIONS.split()],
        variables={"APPLIANCE_KEY": launch.key},
        files={".codex/config.toml": tomli_w.dumps(config)},
    )


PROGRAM = Program(_invocation)
