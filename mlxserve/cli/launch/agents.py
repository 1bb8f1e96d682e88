"""How each coding agent is told about a server, without touching its files.

A string may name a field of `Target`, as in $model. `Number` does the same for a field that JSON must not
quote. An entry is left out if the field that it names is None. A variable whose value is a dict is written
as JSON.
"""

from dataclasses import dataclass, field

from mlxserve.core.request import Json

_KEY_VARIABLE = "MLXSERVE_AGENT_KEY"


@dataclass(frozen=True)
class Number:
    field_name: str


@dataclass(frozen=True)
class Setup:
    variables: Json = field(default_factory=dict)
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Agent:
    program: str
    title: str
    npm_package: str
    key_variable: str
    """The API key goes in this variable and never in an argument, which other users could see."""
    setup: Setup
    below_context: dict[int, Setup] = field(default_factory=dict)
    """What to add for a context that is smaller than each number."""
    leading_flags: tuple[str, ...] = ()
    """The user's uses of these flags are moved to the front. After a subcommand, they would cancel ours."""


_CLAUDE = Agent(
    program="claude",
    title="Claude Code",
    npm_package="@anthropic-ai/claude-code",
    key_variable="ANTHROPIC_AUTH_TOKEN",
    setup=Setup(
        variables={
            "ANTHROPIC_BASE_URL": "$url",
            "ANTHROPIC_CUSTOM_HEADERS": "X-Thinking-Budget: $budget",
            "ANTHROPIC_MODEL": "$model",
            "ANTHROPIC_DEFAULT_OPUS_MODEL": "$model",
            "ANTHROPIC_DEFAULT_SONNET_MODEL": "$model",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "$model",
            "CLAUDE_CODE_SUBAGENT_MODEL": "$model",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "$context",
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "$max_output",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            # A provider that the user's shell or settings choose would otherwise get the conversation.
            "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
            "ANTHROPIC_API_KEY": "",
            "CLAUDE_CODE_USE_BEDROCK": "",
            "CLAUDE_CODE_USE_FOUNDRY": "",
            "CLAUDE_CODE_USE_VERTEX": "",
        },
        # In this mode it asks the user for permissions. In its usual one, it asks Anthropic's service.
        arguments=("--permission-mode=default",),
    ),
    below_context={
        65_536: Setup(arguments=("--tools=Bash,Read,Edit,Write",)),
        # It compacts its history 13,000 tokens before a reply of full length would stop fitting. In so
        # small a context, that would be after every call.
        32_768: Setup(variables={"DISABLE_AUTO_COMPACT": "1"}),
    },
)

_CODEX = Agent(
    program="codex",
    title="Codex",
    npm_package="@openai/codex",
    key_variable=_KEY_VARIABLE,
    setup=Setup(
        arguments=(
            "--model=$model",
            "--config=model_provider=mlxserve",
            "--config=model_providers.mlxserve.name=mlxserve",
            "--config=model_providers.mlxserve.base_url=$url/v1",
            "--config=model_providers.mlxserve.wire_api=responses",
            f"--config=model_providers.mlxserve.env_key={_KEY_VARIABLE}",
            '--config=model_providers.mlxserve.http_headers.X-Thinking-Budget="$budget"',
            "--config=model_context_window=$context",
            "--config=web_search=disabled",
            "--config=check_for_update_on_startup=false",
            "--config=analytics.enabled=false",
            "--config=feedback.enabled=false",
        )
    ),
    leading_flags=("-c", "--config"),
)

_OPENCODE_PROVIDER = {
    "npm": "@ai-sdk/openai-compatible",
    "env": [_KEY_VARIABLE],
    # OpenCode sends no reasoning effort. Without the header, its request would be refused whenever the
    # server's budget did not fit its output limit.
    "options": {"baseURL": "$url/v1", "headers": {"X-Thinking-Budget": "$budget_in_force"}},
    "models": {
        "local": {  # not the model's name, in which a # would mean a variant
            "id": "$model",
            "name": "$model",
            "reasoning": True,
            "tool_call": True,
            "modalities": {"input": ["text", "$image_input"], "output": ["text"]},
            "limit": {"context": Number("context"), "output": Number("max_output")},
        }
    },
}
_OPENCODE = Agent(
    program="opencode",
    title="OpenCode",
    npm_package="opencode-ai",
    key_variable=_KEY_VARIABLE,
    setup=Setup(
        variables={
            "OPENCODE_CONFIG_CONTENT": {
                "model": "mlxserve/local",
                "small_model": "mlxserve/local",
                "enabled_providers": ["mlxserve"],
                "provider": {"mlxserve": _OPENCODE_PROVIDER},
                "share": "disabled",
            },
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
            "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        }
    ),
)

AGENTS = {agent.program: agent for agent in (_CLAUDE, _CODEX, _OPENCODE)}
