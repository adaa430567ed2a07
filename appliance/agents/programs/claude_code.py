"""Anthropic's Claude Code, which speaks the Messages API. It is proprietary, and we never ship any of it."""

from appliance.agents.programs.program import MODEL, Invocation, LaunchContext, Program

_TOOLS = "Bash,Read,Edit,Write"
# It refuses to skip its permissions as user 0, so the tools are allowed by name.
_OPTIONS = f"--print --no-session-persistence --permission-mode dontAsk --allowedTools {_TOOLS} --tools {_TOOLS}"
_SWITCHES = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY",
    "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS",
    "DISABLE_AUTOUPDATER",
    "DISABLE_COMPACT",
    "DISABLE_PROMPT_CACHING",
)


def _invocation(launch: LaunchContext) -> Invocation:
    variables = dict.fromkeys(_SWITCHES, "1") | {
        "ANTHROPIC_BASE_URL": launch.url,
        "ANTHROPIC_API_KEY": launch.key,
        "API_TIMEOUT_MS": str(launch.timeout_ms),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        # Otherwise it gives up a little before the context is full, and the gateway would not know why.
        "CLAUDE_CODE_BLOCKING_LIMIT_OVERRIDE": str(2 * launch.context + 40_000),
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(launch.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(launch.turn_tokens),
    }
    binary = launch.package("@anthropic-ai/claude-code-linux-x64/claude")
    return Invocation([binary, *_OPTIONS.split(), "--model", MODEL], variables)


PROGRAM = Program(_invocation)
