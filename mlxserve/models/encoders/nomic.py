"""nomic_bert's config. Older files have GPT-2's keys, and newer ones have transformers' too, which win."""

from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.config_check import validated


def _first_of(*keys: str | AliasPath, default: object = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*keys))


class _Config(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    vocab_size: PositiveInt
    type_vocab_size: PositiveInt = 2
    hidden_size: PositiveInt = _first_of("hidden_size", "n_embd")
    intermediate_size: PositiveInt = _first_of("intermediate_size", "n_inner")
    num_attention_heads: PositiveInt = _first_of("num_attention_heads", "n_head")
    num_hidden_layers: PositiveInt = _first_of("num_hidden_layers", "n_layer")
    layer_norm_eps: PositiveFloat = _first_of("layer_norm_eps", "layer_norm_epsilon", default=1e-12)
    # Rotary positions have no table to run out of, so a text may be longer than those it was trained on.
    max_position_embeddings: PositiveInt = _first_of("n_positions", "max_position_embeddings", default=2048)
    trained_length: PositiveInt = _first_of("max_position_embeddings", "max_trained_positions", default=2048)
    rope_theta: PositiveFloat = _first_of(
        AliasPath("rope_parameters", "rope_theta"), "rotary_emb_base", default=1000.0
    )
    rope_factor: PositiveFloat | None = _first_of(
        AliasPath("rope_parameters", "factor"), "rotary_scaling_factor", default=None
    )

    # The makers' code has many variants. These are the choices of nomic-embed-text, the one that we compute.
    rope_type: Literal["default", "dynamic"] = _first_of(
        AliasPath("rope_parameters", "rope_type"), default="dynamic"
    )
    activation: Literal["silu", "swiglu"] = _first_of("hidden_act", "activation_function", default="silu")
    rotary_emb_fraction: float = Field(1, ge=1, le=1)
    rotary_emb_interleaved: Literal[False] = False
    rotary_emb_scale_base: None = None
    causal: Literal[False] = False
    prenorm: Literal[False] = False
    parallel_block: Literal[False] = False
    use_rms_norm: Literal[False] = False
    qkv_proj_bias: Literal[False] = False
    mlp_fc1_bias: Literal[False] = False
    mlp_fc2_bias: Literal[False] = False


def nomic_config(checkpoint: Checkpoint) -> Json:
    """The config under BERT's keys. Raises for a variant that we do not compute."""
    config = validated(_Config, checkpoint.config, str(checkpoint.folder / "config.json"))
    return config.model_dump() | ({"rope_factor": None} if config.rope_type == "default" else {})
