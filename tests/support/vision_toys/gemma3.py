"""Gemma 3 with random weights, in the layout that Google publishes. See gemma.py."""

from functools import partial
from pathlib import Path

from support.vision_toys import gemma

_SPECIAL = ("<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>")
_OF_A_PICTURE = {"boi": "<start_of_image>", "image": "<image_soft_token>", "eoi": "<end_of_image>"}
# As in the real vocabulary, a run of line breaks is one token. The byte-level alphabet spells one as Ċ.
_MERGES = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("ĊĊ", "ĊĊ")]
_PIECES = [*_SPECIAL, *_OF_A_PICTURE.values(), *map("".join, _MERGES), *gemma.PLAIN_PIECES][: gemma.SIZE]
_IDS = {piece: number for number, piece in enumerate(_PIECES)}
_TEMPLATE = (
    gemma.TEMPLATE.replace("<|turn>", "<start_of_turn>")
    .replace("<turn|>", "<end_of_turn>")
    .replace("<|image|>", "<start_of_image>")
)
_TEXT = {
    "model_type": "gemma3_text",
    "hidden_size": 64,  # mlx-lm rounds its root to bfloat16, which transformers does not in float32
    "intermediate_size": 64,
    "vocab_size": gemma.SIZE,
    "num_hidden_layers": 4,
    "sliding_window_pattern": 2,
    "sliding_window": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "query_pre_attn_scalar": 16,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
}
_VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 224,
    "patch_size": 14,
    "vision_use_head": False,
}
_NUM_TOKENS = 64


def _language_model():
    weights, top, width = gemma.Weights(), "language_model.model", _TEXT["hidden_size"]
    table = weights.draw(f"{top}.embed_tokens.weight", gemma.SIZE, width, spread=0.5 * width**-0.5)
    table[_IDS[gemma.SYLLABLES[0]] :] *= 4
    weights.draw(f"{top}.norm.weight", width)
    for index in range(_TEXT["num_hidden_layers"]):
        for matrix, shape in weights.layer(f"{top}.layers.{index}", width, 64, 32, 2, 1, "qkv").items():
            weights.matrix(matrix, *shape)
    for name in weights:
        if name.endswith("layernorm.weight") or name == f"{top}.norm.weight":
            weights[name] -= 1  # Gemma 3 adds 1 to each gain
    return weights


def _tower():
    weights, top = gemma.Weights(), "vision_tower.vision_model"
    width, inner, patch = (_VISION[key] for key in ("hidden_size", "intermediate_size", "patch_size"))
    weights.draw(f"{top}.embeddings.patch_embedding.weight", width, 3, patch, patch, spread=0.05)
    weights.matrix(f"{top}.embeddings.position_embedding", (_VISION["image_size"] // patch) ** 2, width)
    weights.gain(f"{top}.post_layernorm", width)
    for index in range(_VISION["num_hidden_layers"]):
        layer = f"{top}.encoder.layers.{index}"
        shapes = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
        for name, shape in (shapes | {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}).items():
            weights.matrix(f"{layer}.{name}", *shape)
        for norm in ("layer_norm1", "layer_norm2"):
            weights.gain(f"{layer}.{norm}", width)
    weights.add_biases(name for name in weights if "position_embedding" not in name)
    weights.draw("multi_modal_projector.mm_soft_emb_norm.weight", width, spread=0.2)
    weights.draw("multi_modal_projector.mm_input_projection_weight", width, _TEXT["hidden_size"], spread=0.2)
    return weights


def build(folder: Path) -> Path:
    files = {
        "config.json": {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "text_config": _TEXT,
            "vision_config": _VISION,
            "mm_tokens_per_image": _NUM_TOKENS,
            "vocab_size": gemma.SIZE,
            "eos_token_id": [_IDS["<eos>"], _IDS["<end_of_turn>"]],
            **{f"{name}_token_index": _IDS[token] for name, token in _OF_A_PICTURE.items()},
        },
        "preprocessor_config.json": {
            "image_processor_type": "Gemma3ImageProcessor",
            "do_convert_rgb": None,
            "do_pan_and_scan": None,
            "image_mean": [0.5, 0.5, 0.5],
            "image_std": [0.5, 0.5, 0.5],
            "image_seq_length": _NUM_TOKENS,
            "resample": 2,
            "size": {"height": _VISION["image_size"], "width": _VISION["image_size"]},
        },
        "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": _NUM_TOKENS},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos")},
            **{f"{name}_token": token for name, token in _OF_A_PICTURE.items()},
        },
    }
    tokenizer = gemma.tokenizer(_IDS, [*_SPECIAL, *_OF_A_PICTURE.values()], _MERGES)
    return gemma.write(folder, files, _TEMPLATE, tokenizer, _language_model() | _tower())


BUILDERS = {variant: partial(gemma.build, variant=variant) for variant in gemma.VARIANTS} | {"gemma3": build}
"""Every Gemma toy, by its name in the record."""
