"""The values that we read from each kind of drafter's config."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator


class _Widths(BaseModel):
    model_config = ConfigDict(strict=True)

    hidden_size: PositiveInt
    vocab_size: PositiveInt


class _Layers(_Widths):
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class _Blocks(BaseModel):
    """Older DFlash configs have these at the top level."""

    model_config = ConfigDict(strict=True)

    block_size: PositiveInt = 16
    num_target_layers: PositiveInt | None = None


class _DFlashOptions(_Blocks):
    target_layer_ids: list[NonNegativeInt] = Field(min_length=1)
    mask_token_id: NonNegativeInt


class _DFlashConfig(_Layers, _Blocks):
    dflash_config: _DFlashOptions
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    intermediate_size: PositiveInt
    sliding_window: int | None = None
    attention_bias: bool = False

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if self.dflash_config.mask_token_id >= self.vocab_size:
            raise ValueError("dflash_config.mask_token_id is not a token of the vocabulary")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have {self.num_hidden_layers} entries")
        if "sliding_attention" in (self.layer_types or ()) and (self.sliding_window or 0) < 1:
            raise ValueError("sliding_window is missing")
        return self


class _MtpConfig(BaseModel):
    text_config: _Widths


class _AssistantConfig(BaseModel):
    backbone_hidden_size: PositiveInt = Field(strict=True)
    text_config: _Layers


CONFIGS: dict[str, type[BaseModel]] = {
    "mtp": _MtpConfig,
    "dflash": _DFlashConfig,
    "assistant": _AssistantConfig,
}
