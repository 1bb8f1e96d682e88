"""Every setting, once. The flags, the variables and the config file's keys are made from this class.

So is docs/settings.md. After a change here, run scripts/settings_reference.py.
"""

from pathlib import Path
from typing import Annotated, Literal, cast, get_origin

from pydantic import BaseModel, ByteSize, ConfigDict, Field, SecretStr, field_validator, model_validator

from mlxserve.config.values import (
    Bits,
    Count,
    Duration,
    Location,
    Penalty,
    PositiveCount,
    Probability,
    RepetitionPenalty,
    Size,
    Temperature,
    Variables,
)
from mlxserve.core.encoders import EncoderTask, Pooling, Task
from mlxserve.core.limits import MAX_COUNT, MAX_STOP_LENGTH, MAX_STOPS
from mlxserve.core.request import Cut, Json, Sampling
from mlxserve.system.host import is_apple_silicon, state_folder

DEFAULT_MODEL_ON_APPLE_SILICON = "mlx-community/Qwen3-4B-4bit"
DEFAULT_MODEL_ELSEWHERE = "HuggingFaceTB/SmolLM3-3B"


class Preset(BaseModel):
    """Settings under a name, which clients see as a model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = ""
    system: str = ""
    stop: Annotated[
        tuple[Annotated[str, Field(max_length=MAX_STOP_LENGTH)], ...], Field(max_length=MAX_STOPS)
    ] = ()
    settings: Json = Field(default_factory=dict)
    """Values for any of PER_REQUEST."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, allow_inf_nan=False)

    model: str = Field(
        DEFAULT_MODEL_ON_APPLE_SILICON if is_apple_silicon() else DEFAULT_MODEL_ELSEWHERE,
        min_length=1,
        description="The default model: a Hugging Face id, a folder, or the name of a model on this disk.",
    )
    adapter_path: Location | None = Field(
        None, description="The folder of a LoRA adapter from mlx_lm.lora, to apply to the model."
    )
    models_dir: tuple[Location, ...] = Field(
        (), description="A folder to look for models in, laid out as name or publisher/name. Repeatable."
    )
    embedding_model: str | None = Field(
        None,
        min_length=1,
        description="The default model for embeddings. If unset, and this disk has only one, that one is "
        "used.",
    )
    rerank_model: str | None = Field(
        None,
        min_length=1,
        description="The default model for reranking. If unset, and this disk has only one, that one is "
        "used.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="The floating-point type to compute in. auto keeps the checkpoint's own, except on a "
        "CPU, where it takes the faster float32 if memory allows.",
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    no_vision: bool = Field(False, description="Refuse pictures, and never load a model's vision weights.")
    image_tokens: Count | None = Field(
        None,
        ge=70,
        description="Scale a large picture down to about this many tokens. The default is the model's own "
        "limit, up to 2048.",
    )

    thinking: bool | None = Field(
        None,
        description="Whether the model thinks when a request does not say. If unset, its chat template "
        "decides.",
    )
    thinking_budget: Count | None = Field(
        None, description="The most tokens that a reply may think for, unless its request sets a budget."
    )
    thinking_seconds: Duration | None = Field(
        None, description="The longest that a reply may think for, as in 20s, unless its request sets a time."
    )
    stop_thinking_when_sure: bool = Field(
        False, description="End a thought as soon as the model is sure of a short answer, such as a number."
    )
    stop_thinking_loops: bool = Field(
        False, description="End a thought that repeats a long passage word for word."
    )
    max_thinking_budget: Count | None = Field(
        None, description="The most tokens that any reply may think for, whatever its request asks."
    )
    fit_thinking_budget: bool = Field(
        False, description="Lower a budget that does not fit max_tokens instead of refusing the request."
    )
    pace_thinking: bool = Field(
        False,
        description="Help a thought fit its budget: tell the model how much room it has, cut at the end of "
        "a sentence, and write a closing line.",
    )
    thinking_opening_message: str = Field(
        "", description="Text to write as the first line of a thought. {budget} in it stands for the budget."
    )
    thinking_cut: Cut | None = Field(
        None,
        description="Where a thought is cut: exact is at the budget, and sentence is at the end of a "
        "sentence shortly before it. The default is exact, or sentence with --pace-thinking.",
    )
    reasoning_budget_message: str = Field(
        "", description="Text to write at the end of a thought that is cut."
    )
    reply_reserve: Count = Field(
        4096,
        description="End a thought in time to leave this many tokens for the answer, or half of the reply's "
        "limit if that is less. An explicit budget that fits is left alone. 0 turns this off.",
    )
    reasoning_format: Literal["separate", "inline"] = Field(
        "separate",
        description="separate returns the thought in a field of its own. inline puts it in the content, "
        "between <think> tags.",
    )

    context_size: PositiveCount | None = Field(
        None,
        ge=2,
        description="The most tokens of prompt and reply together. The default is the model's whole context.",
    )
    truncate_history: bool = Field(
        False, description="Drop the oldest turns of a chat that outgrows the context, and do not refuse it."
    )
    max_tokens: PositiveCount | None = Field(
        None, description="The most tokens in a reply, thinking included, unless its request sets a limit."
    )
    temperature: Temperature | None = Field(
        None,
        description="How random sampling is; 0 always takes the likeliest token. "
        "This and the next six replace the model's defaults, and a request can replace them in turn.",
    )
    top_p: Probability | None = Field(
        None, description="Sample only from the likeliest tokens whose probabilities add up to this."
    )
    top_k: Count | None = Field(
        None, description="Sample only from this many of the likeliest tokens; 0 is all of them."
    )
    min_p: Probability | None = Field(
        None, description="Leave out tokens whose probability is below this fraction of the likeliest one's."
    )
    repetition_penalty: RepetitionPenalty | None = Field(
        None, description="Above 1, make tokens that occurred recently less likely."
    )
    presence_penalty: Penalty | None = Field(
        None, description="Subtract this from the logit of each token that is in the reply already."
    )
    frequency_penalty: Penalty | None = Field(
        None, description="Subtract this from a token's logit for each time that it is in the reply."
    )

    chat_template: Location | None = Field(
        None, description="A Jinja file to use in place of the model's chat template."
    )
    chat_template_kwargs: Variables = Field(
        default_factory=dict, description="Variables for the chat template, as a JSON object."
    )
    think_start: str | None = Field(
        None,
        min_length=1,
        description="The text that opens a thought, for a model whose format is not recognised.",
    )
    think_end: str | None = Field(
        None, min_length=1, description="The text that closes a thought. Give it together with --think-start."
    )

    prefill_size: PositiveCount = Field(
        2048, description="The most prompt tokens to compute in one forward pass."
    )
    max_concurrency: PositiveCount = Field(
        4, description="The most requests that one model generates for at once."
    )
    speculate: Literal["auto", "lookup", "model", "off"] | None = Field(
        None,
        description="Where speculative decoding gets its draft tokens. model always uses the drafter, "
        "lookup uses only the conversation's own text, and auto (the default) uses either while "
        "that is faster.",
    )
    draft_model: str | None = Field(
        None,
        min_length=1,
        description="The drafter to use in place of the model's own: a multi-token prediction (MTP) head, a "
        "DFlash drafter, a Gemma 4 assistant or a small model. With a small model, --speculate "
        "defaults to model.",
    )
    draft_tokens: PositiveCount | None = Field(
        None,
        le=32,
        description="How many tokens the drafter proposes for each pass, and the most that lookup does. By "
        "default the server measures which number is fastest.",
    )
    kv_bits: Bits | None = Field(
        None, description="Quantise the attention (KV) cache to 4 or 8 bits, to save memory."
    )
    stream_experts: bool | None = Field(
        None,
        description="Read the experts of a mixture-of-experts model from disk as they are needed. By "
        "default that is done only for a model that would not fit in memory.",
    )
    expert_cache_size: Size = Field(
        cast(ByteSize, "0"),
        description="With streamed experts, the memory in which to keep the most used ones.",
    )
    memory_limit: Size | None = Field(
        None,
        description="The most memory that models, caches and requests take together, as in 24GB. The "
        "default is Metal's recommended working set, or 90% of RAM on a CPU.",
    )
    wired_memory: bool = Field(
        True, description="On a Mac, keep the weights from being paged out. On by default."
    )
    idle_unload: Duration = Field(
        0,
        description="Unload a model after this long without a request for it, as in 15m. The default is 0, "
        "which is never, or 15m for the service.",
    )

    cache_size: Size | None = Field(
        None,
        description="Memory for the prompt cache of all models, as in 4GB. 0 turns it off, and the disk "
        "cache with it. The default is a fifth of RAM, or less if the weights leave little.",
    )
    cache_dir: Location | None = Field(
        None, description="The folder of the disk cache. The default is in your user's cache folder."
    )
    disk_cache_size: Size = Field(
        cast(ByteSize, "10GB"), description="The most that the disk cache holds. 0 turns it off."
    )
    prewarm: bool = Field(
        True,
        description="After a reply, compute the start of the next turn's prompt while the user reads. On by "
        "default.",
    )

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: Count = Field(8080, le=65535, description="The port to listen on. 0 picks a free one.")
    allow_host: tuple[str, ...] = Field(
        (), description="Also accept requests with this name in their Host header. Repeatable."
    )
    allow_origin: tuple[str, ...] = Field(
        (), description="Also accept requests from web pages of this origin, which may be null. Repeatable."
    )
    api_key: SecretStr | None = Field(
        None, min_length=1, description="Require this key, as a bearer token or in the x-api-key header."
    )
    allow_no_api_key: bool = Field(
        False, description="Allow a --host that other machines can reach, even without an API key."
    )
    max_queue: PositiveCount = Field(
        128, description="The most requests that may be running or waiting. Further ones get status 429."
    )

    shard: Literal["auto", "pipeline", "tensor"] | None = Field(
        None,
        description="Split the model over several Macs. pipeline gives each Mac some of the layers, and "
        "tensor a part of every layer. auto prefers pipeline over TCP, and tensor over RDMA "
        "(JACCL).",
    )
    rank: Count | None = Field(
        None, description="This Mac's number, counted from 0, if MLX_RANK is not set. Rank 0 serves HTTP."
    )
    hostfile: Location | None = Field(
        None, description="A JSON file that lists the Macs, if MLX_HOSTFILE is not set."
    )
    cluster_key: SecretStr | None = Field(
        None, min_length=1, description="A secret that all the Macs share. --shard requires it."
    )

    # These have no flag or variable. Only a model's section of the config file sets them.
    aliases: tuple[str, ...] = Field((), description="Other names by which a request can ask for this model.")
    task: EncoderTask | None = Field(
        None, description="Marks an embedding or reranking model whose files look like a chat model's."
    )
    pooling: Pooling | None = Field(
        None,
        description="How an embedding model makes one vector of a text's tokens, in place of what its files "
        "say.",
    )

    per_model: dict[str, Json] = Field(default_factory=dict)
    """Each model's section of the config file, by the model's name."""
    presets: dict[str, Preset] = Field(default_factory=dict)
    overridden: frozenset[str] = frozenset()
    """The settings that a flag or a variable gave."""

    @model_validator(mode="after")
    def _related_settings_agree(self) -> "Settings":
        if (self.think_start is None) != (self.think_end is None):
            raise ValueError("--think-start and --think-end must be given together")
        return self

    @field_validator("api_key", "cluster_key")
    @classmethod
    def _key_is_not_blank(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not key.get_secret_value().strip():
            raise ValueError("It must not be blank")
        return key

    @property
    def cache_root(self) -> Path:
        return self.cache_dir or state_folder("cache")

    @property
    def speculation(self) -> str:
        """The mode of --speculate. Once the drafter is known, `drafters.choice.with_mode` may change it."""
        return self.speculate or "auto"

    @property
    def wants_drafter(self) -> bool:
        return self.speculation in ("auto", "model") and not self.shard

    @property
    def key(self) -> str | None:
        return self.api_key.get_secret_value().strip() if self.api_key else None

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in vars(Sampling()) if name in NAMES})

    def model_for(self, task: Task) -> str | None:
        """A task's default model, as the user wrote it."""
        return {"embedding": self.embedding_model, "rerank": self.rerank_model}.get(task, self.model)

    @property
    def aliased(self) -> dict[str, str]:
        """The model that each alias names."""
        return {alias: model for model, own in self.per_model.items() for alias in own.get("aliases", ())}

    def with_preset(self, preset: Preset) -> "Settings":
        own = Settings(**preset.settings).model_dump(include=set(preset.settings))
        if own.get("thinking_budget"):  # or a template or an API that is off by default would never use it
            own.setdefault("thinking", True)
        if self.max_thinking_budget is not None:
            own["max_thinking_budget"] = min(
                self.max_thinking_budget, own.get("max_thinking_budget", MAX_COUNT)
            )
        return self.model_copy(update=own)

    def for_model(self, name: str, *, is_default: bool = True) -> "Settings":
        """These settings with the model's section of the config file applied."""
        shared = {key: value for key, value in self if is_default or key not in DEFAULT_MODEL_ONLY}
        if self.stream_experts is False:  # unlike forcing it, forbidding it suits every model
            shared["stream_experts"] = False
        section = self.per_model.get(name) or (self.per_model.get(self.model) if is_default else None)
        # A flag beats a section, unless it is a flag that does not reach this model.
        flagged = self.overridden.intersection(shared)
        own = {key: value for key, value in (section or {}).items() if key not in flagged}
        return Settings(**shared | own)


SECTION_ONLY = ("aliases", "task", "pooling")
NAMES = frozenset(Settings.model_fields) - {*SECTION_ONLY, "per_model", "presets", "overridden"}
"""The settings that have a flag, a variable and a key at the top of the config file."""
SERVER_WIDE = frozenset({
    "model", "models_dir", "idle_unload", "cache_dir", "disk_cache_size", "wired_memory", "memory_limit",
    "host", "port", "allow_host", "allow_origin", "api_key", "allow_no_api_key", "max_queue",
    "embedding_model", "rerank_model", "shard", "rank", "hostfile", "cluster_key",
})  # fmt: skip
"""A model's section cannot set these."""
SECRETS = ("api_key", "cluster_key")
MODEL_SETTINGS = ("model", "draft_model", "embedding_model", "rerank_model")
"""Each is a folder, a Hugging Face id, or the name of a model on this disk."""
PER_REQUEST = frozenset({
    "thinking", "thinking_budget", "thinking_seconds", "stop_thinking_loops", "max_thinking_budget",
    "fit_thinking_budget", "pace_thinking", "thinking_opening_message", "thinking_cut",
    "reasoning_budget_message", "reply_reserve", "reasoning_format", "context_size", "max_tokens",
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "chat_template_kwargs", "stop_thinking_when_sure", "truncate_history",
})  # fmt: skip
"""These can differ between the requests to a loaded model, so a preset can hold them."""
DEFAULT_MODEL_ONLY = (
    "adapter_path",
    "trust_remote_code",
    "chat_template",
    "think_start",
    "think_end",
    "stream_experts",
    "draft_model",
)
"""Outside a section, these apply only to the default model. They would be wrong or unsafe for another."""


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(setting: str) -> str:
    return "MLXSERVE_" + setting.upper()


def is_repeatable(setting: str) -> bool:
    return setting in Settings.model_fields and get_origin(Settings.model_fields[setting].annotation) is tuple
