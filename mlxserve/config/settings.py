"""Every setting, once. The flags, the variables and the config file's keys are made from this class."""

from pathlib import Path
from typing import Literal, cast, get_origin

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
from mlxserve.core.encoding import Pooling, Task
from mlxserve.core.request import Cut, Json, Sampling
from mlxserve.system.host import is_apple_silicon, state_folder

_FOR_THE_MODELS_OWN = "In place of the model's default."


def _default_model() -> str:
    return "mlx-community/Qwen3-4B-4bit" if is_apple_silicon() else "HuggingFaceTB/SmolLM3-3B"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, allow_inf_nan=False)

    model: str = Field(
        _default_model(),
        min_length=1,
        description="A Hugging Face id, a folder, or the name of a model that is here.",
    )
    models_dir: tuple[Location, ...] = Field(
        (), description="A folder of models, each as name or publisher/name. Repeatable."
    )
    embedding_model: str | None = Field(
        None, min_length=1, description="The default for embeddings. Unset, a sole one on this disk serves."
    )
    rerank_model: str | None = Field(None, min_length=1, description="The same for reranking.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto is the checkpoint's own, or on a CPU float32 where memory allows."
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    no_vision: bool = Field(False, description="Never load a vision tower, and so refuse pictures.")
    image_tokens: Count | None = Field(
        None,
        ge=70,
        description="Scale a large picture down to about this many tokens. "
        "By default the model's own limit, up to 2048.",
    )

    thinking: bool | None = Field(None, description="Think or not by default. Unset follows the template.")
    thinking_budget: Count | None = Field(None, description="Most tokens that a reply may think for.")
    thinking_seconds: Duration | None = Field(None, description="Most seconds that a reply may think for.")
    stop_thinking_loops: bool = Field(
        False, description="End reasoning that repeats a long span word for word."
    )
    max_thinking_budget: Count | None = Field(None, description="A ceiling that no request can lift.")
    fit_thinking_budget: bool = Field(
        False, description="Lower a budget that does not fit max_tokens instead of refusing the request."
    )
    pace_thinking: bool = Field(
        False, description="Help a thought fit its budget: open it, cut it at a sentence and wrap it up."
    )
    thinking_opening_message: str = Field(
        "", description="Written as the first line of a thought. {budget} in it is the budget."
    )
    thinking_cut: Cut | None = Field(
        None, description="exact (the default), or sentence: at the end of one, shortly before the budget."
    )
    reasoning_budget_message: str = Field("", description="Written at the end of a thought that is cut.")
    reply_reserve: Count = Field(
        4096, description="Tokens kept for the answer, up to half the limit. 0 turns the rule off."
    )
    reasoning_format: Literal["separate", "inline"] = Field(
        "separate", description="inline puts reasoning in the content, between <think> tags."
    )

    context_size: PositiveCount | None = Field(
        None, ge=2, description="Tokens of prompt and reply together. By default, all that the model has."
    )
    max_tokens: PositiveCount | None = Field(None, description="The limit for requests that give none.")
    temperature: Temperature | None = Field(None, description=_FOR_THE_MODELS_OWN)
    top_p: Probability | None = Field(None, description=_FOR_THE_MODELS_OWN)
    top_k: Count | None = Field(None, description=_FOR_THE_MODELS_OWN)
    min_p: Probability | None = Field(None, description=_FOR_THE_MODELS_OWN)
    repetition_penalty: RepetitionPenalty | None = Field(None, description=_FOR_THE_MODELS_OWN)
    presence_penalty: Penalty | None = Field(None, description=_FOR_THE_MODELS_OWN)
    frequency_penalty: Penalty | None = Field(None, description=_FOR_THE_MODELS_OWN)

    chat_template: Location | None = Field(
        None, description="A Jinja file to use in place of the model's template."
    )
    chat_template_kwargs: Variables = Field(
        default_factory=dict, description="Template variables, as a JSON object."
    )
    think_start: str | None = Field(
        None, min_length=1, description="The opening delimiter of an unknown family."
    )
    think_end: str | None = Field(None, min_length=1, description="Its closing delimiter.")

    prefill_size: PositiveCount = Field(2048, description="Prompt tokens in one forward pass.")
    max_concurrency: PositiveCount = Field(4, description="Requests that one model generates for at once.")
    speculate: Literal["auto", "lookup", "model", "off"] | None = Field(
        None,
        description="auto (the default) drafts only while that pays. model always uses the model's drafter, "
        "lookup only the conversation's text, and off neither.",
    )
    draft_model: str | None = Field(
        None,
        min_length=1,
        description="An MTP head, a DFlash drafter, a Gemma 4 assistant or a small model to draft with, "
        "in place of the model's own head. A small model selects --speculate model.",
    )
    draft_tokens: PositiveCount | None = Field(
        None, le=32, description="Draft this many tokens in each pass. By default the depth is measured."
    )
    kv_bits: Bits | None = Field(None, description="Quantise the attention cache to 4 or 8 bits.")
    stream_experts: bool = Field(False, description="Read routed experts from disk as they are needed.")
    expert_cache_size: Size = Field(cast(ByteSize, "0"), description="Memory for much-used experts.")
    memory_limit: Size | None = Field(
        None,
        description="The most that models, caches and requests take together, as in 24GB. "
        "By default it follows the machine.",
    )
    wired_memory: bool = Field(
        True, description="On a Mac, keep the weights from being paged out. On by default."
    )
    idle_unload: Duration = Field(
        0, description="Free all models after this long idle, as in 15m, the service's default. 0 is never."
    )

    cache_size: Size | None = Field(
        None,
        description="Memory for the prompt cache of all models, as in 4GB. 0 is off. "
        "By default it follows the machine.",
    )
    cache_dir: Location | None = Field(None, description="Where the disk cache goes.")
    disk_cache_size: Size = Field(
        cast(ByteSize, "10GB"), description="The most that the disk cache holds. 0 is off."
    )
    prewarm: bool = Field(True, description="Prepare the next turn while the user reads. On by default.")

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: Count = Field(8080, le=65535, description="The port to listen on. 0 picks a free one.")
    allow_host: tuple[str, ...] = Field((), description="Another Host name to serve. Repeatable.")
    allow_origin: tuple[str, ...] = Field((), description="Another web Origin to serve, or null. Repeatable.")
    api_key: SecretStr | None = Field(
        None, min_length=1, description="Require this as a bearer token or x-api-key."
    )
    allow_no_api_key: bool = Field(False, description="Listen beyond loopback without an API key.")
    max_queue: PositiveCount = Field(
        128, description="Requests running or waiting, beyond which the answer is 429."
    )

    shard: Literal["auto", "pipeline", "tensor"] | None = Field(
        None,
        description="Split the model over several Macs. auto is a pipeline over TCP and tensors over JACCL, "
        "where the model allows.",
    )
    rank: Count | None = Field(
        None, description="This Mac's number, in place of MLX_RANK. Rank 0 serves HTTP."
    )
    hostfile: Location | None = Field(None, description="A JSON list of the Macs, in place of MLX_HOSTFILE.")
    cluster_key: SecretStr | None = Field(None, min_length=1, description="A secret that all the Macs share.")

    aliases: tuple[str, ...] = ()
    """Other names for one model. Only its section of the config file gives them, or the next two."""
    task: Task | None = None
    """For an encoder whose files look like a chat model's."""
    pooling: Pooling | None = None
    """For an embedder whose files do not state it."""
    per_model: dict[str, Json] = Field(default_factory=dict)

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
        """What a drafter implies is known only from its files: see `models.drafters.choice.with_mode`."""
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

    def encoder_for(self, task: Task) -> str | None:
        return self.embedding_model if task == "embedding" else self.rerank_model

    def model_with_alias(self, name: str) -> str | None:
        for model, section in self.per_model.items():
            aliases = (alias.removesuffix(":latest").casefold() for alias in section.get("aliases", ()))
            if name.casefold() in aliases:
                return model
        return None

    def for_model(self, name: str, *, is_default: bool = True) -> "Settings":
        shared = {key: value for key, value in self if is_default or key not in _DEFAULT_MODEL_ONLY}
        section = self.per_model.get(name) or (self.per_model.get(self.model) if is_default else None)
        return Settings(**shared | (section or {}))


NAMES = frozenset(name for name, field in Settings.model_fields.items() if field.description)
SERVER_WIDE = frozenset({
    "model", "models_dir", "idle_unload", "cache_dir", "disk_cache_size", "wired_memory", "memory_limit",
    "host", "port", "allow_host", "allow_origin", "api_key", "allow_no_api_key", "max_queue",
    "embedding_model", "rerank_model", "shard", "rank", "hostfile", "cluster_key",
})  # fmt: skip
SECRETS = ("api_key", "cluster_key")
SECTION_ONLY = ("aliases", "task", "pooling")
MODEL_SETTINGS = ("model", "draft_model", "embedding_model", "rerank_model")
"""Each is a folder, a Hugging Face id, or the name of a model that is here."""
# These would be wrong or unsafe for whatever other model a request names.
_DEFAULT_MODEL_ONLY = (
    "trust_remote_code",
    "chat_template",
    "think_start",
    "think_end",
    "stream_experts",
    "draft_model",
)


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def is_repeatable(setting: str) -> bool:
    return get_origin(Settings.model_fields[setting].annotation) is tuple
