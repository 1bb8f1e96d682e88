"""Build tiny targets and drafters with random weights, in the published formats.

The wired toys draft the same whatever the masks and the window's edge. These depend on everything, and
`recorded_drafts.json` holds what other implementations draft with them. For each case it has a `text`, and
`drafts` by depth and then by length n: the greedy draft that follows `text[: n + 1]` when the target has
computed `text[:n]`. Any change to a config, a weight's name or a scale here voids the records.

They were made on a CPU with mlx 0.32.5, each from empty caches, with mlx-lm 0.32.2 running the target:

- DFlash: z-lab's dflash 0.1.0, with a block of depth + 1. Only its PyTorch model has biases and unrounded
  YaRN, so that drafted for gpt-oss.
- MTP: mlx-vlm 0.8.6, its cache filled for the whole text from the hidden states after the final norm.
- Assistants: mlx-vlm 0.8.6, with every step at position n, as in transformers. The sliding layers saw the
  last WINDOW - 1 cached keys.

A length is left out where rounding could change the draft: where the best two scores were within 0.01, or
a choice of experts, clusters or candidates hung on less than 0.001.
"""

import copy
import importlib
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models import gemma4_text, qwen3, qwen3_5

from support.drafter_toys.files import save, save_json
from support.drafter_toys.qwen import as_published
from support.drafter_toys.wiring import Weights, under

VOCAB, WIDTH, WINDOW = 128, 64, 8
Shapes = dict[str, tuple[int, ...]]
_SLIDING, _FULL = "sliding_attention", "full_attention"

_BASE = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_QWEN3 = {**_BASE, "model_type": "qwen3", "rope_theta": 10000.0}
_HYBRID = {
    **_BASE,
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", _FULL] * 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_SPARSE = {
    **_HYBRID,
    "model_type": "qwen3_5_moe_text",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_GEMMA = {
    **_BASE,
    "model_type": "gemma4_text",
    "layer_types": [_SLIDING, _FULL] * 2,
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        _FULL: {"rope_type": "proportional", "rope_theta": 2000.0, "partial_rotary_factor": 0.25},
        _SLIDING: {"rope_type": "default", "rope_theta": 500.0},
    },
    "tie_word_embeddings": True,
}
# Like E2B and E4B: the last layers have no keys of their own, and every layer has an input of its own.
_GEMMA_SHARING = {
    **_GEMMA,
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _FULL] * 3,
    "num_kv_shared_layers": 2,
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB,
}

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 4.0,
    "beta_slow": 1.0,
    "truncate": False,
}
_GPT_OSS = {
    **_BASE,
    "model_type": "gpt_oss",
    "layer_types": [_SLIDING, _FULL] * 2,
    "sliding_window": WINDOW,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
    "rope_theta": 150000,
    "rope_scaling": _YARN,
}

# Mean gains, by the end of a name. The first two make attention sharp; Gemma does not scale its scores.
_GAINS = {"q_norm.weight": 1.6, "k_norm.weight": 1.6, "o_proj.weight": 2.0}
_GEMMA_GAINS = {"q_norm.weight": 0.6, "k_norm.weight": 0.6, "layer_scalar": 0.8}
# About those of real heads, as loaders tell from them whether the norms are stored less one.
_HEAD_GAINS = {**_GAINS, "norm_embedding.weight": 0.27, "norm_hidden.weight": 0.5, "mtp.norm.weight": 2.25}


def _generator(seed: str) -> np.random.RandomState:
    """Unlike `default_rng`, this is promised to give the same numbers in every version of numpy."""
    return np.random.RandomState(zlib.crc32(seed.encode()))


def _draw(seed: str, shapes: Shapes, gains: dict[str, float]) -> Weights:
    """Each weight is seeded by its name, so the order in which mlx-lm lists them does not matter."""
    weights = {}
    for name, shape in shapes.items():
        noise = _generator(f"{seed} {name}").standard_normal(shape)
        gain = next((gain for end, gain in gains.items() if name.endswith(end)), 1.0)
        if name.endswith("A_log"):  # forget slowly, so that far context counts
            weights[name] = noise / 4 - 3
        elif name.endswith("_proj.bias"):
            weights[name] = noise / 4
        elif len(shape) == 1:
            weights[name] = gain * (1 + noise / 5)
        elif name.endswith(("conv1d.weight", "base_kernel", "codebook")):
            weights[name] = gain * noise / 2
        else:
            weights[name] = gain * noise / shape[-1] ** 0.5
    return weights


def _shapes(module: nn.Module, prefix: str = "") -> Shapes:
    return {prefix + name: weight.shape for name, weight in tree_flatten(module.parameters())}


def _write(folder: Path, config: dict, weights: Weights, framework: str) -> Path:
    save(folder / "model.safetensors", weights, framework)
    save_json(folder / "config.json", config)
    return folder


def _target(text: dict) -> tuple[dict, Weights]:
    """A target's config, and its weights as mlx-lm names them."""
    kind = text["model_type"].removesuffix("_text")
    config = (
        text if kind == text["model_type"] else {"model_type": kind, "text_config": text, "vocab_size": VOCAB}
    )
    module = importlib.import_module(f"mlx_lm.models.{kind}")
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))  # it rewrites the rope keys
    gains = _GEMMA_GAINS if kind == "gemma4" else {**_GAINS, "embed_tokens.weight": WIDTH**0.5}
    return config, _draw(kind, _shapes(model), gains)


def _mtp(folder: Path, text: dict, *, hub: bool) -> tuple[Path, None]:
    config, trunk = _target(text)
    layer = qwen3_5.DecoderLayer(qwen3_5.TextModelArgs.from_dict(copy.deepcopy(text)), 1)
    shapes = {"fc.weight": (WIDTH, 2 * WIDTH), **_shapes(layer, "layers.0.")}
    shapes |= {f"{name}.weight": (WIDTH,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    head = _draw("mtp", under("mtp.", shapes), _HEAD_GAINS)
    if hub:
        weights = as_published(trunk, fused=True) | as_published(head, fused=False)
    else:
        weights = trunk | under("language_model.", head)
    return _write(folder / "target", config, weights, "pt" if hub else "mlx"), None


def _dflash(folder: Path, text: dict, keys: dict, options: dict) -> tuple[Path, Path]:
    """`keys` go at the top of the drafter's config, and `options` into its dflash_config."""
    is_second = "selector_rank" in options
    config = {
        **_BASE,
        "architectures": ["DFlash2DraftModel" if is_second else "DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 3,
        "num_target_layers": text["num_hidden_layers"],
        "dflash_config": {"mask_token_id": VOCAB - 1, "target_layer_ids": [0, 1, 3], **options},
        **keys,
    }
    layer = _shapes(qwen3.TransformerBlock(qwen3.ModelArgs.from_dict(_QWEN3)))
    if config.get("attention_bias"):
        layer |= {f"self_attn.{x}_proj.bias": layer[f"self_attn.{x}_proj.weight"][:1] for x in "qkvo"}
    shapes = {"fc.weight": (WIDTH, 3 * WIDTH), "hidden_norm.weight": (WIDTH,), "norm.weight": (WIDTH,)}
    if is_second:
        taps, rank = options["conv_kernel_size"], options["selector_rank"]
        groups = WIDTH // options["conv_group_size"]
        conv = {"base_kernel": (2, taps, WIDTH), "kernel_projection.weight": (2 * taps * groups, WIDTH)}
        layer |= under("attention_conv.", conv) | under("mlp_conv.", conv)
        selector = {f"{end}_codebook": (VOCAB, rank) for end in ("predecessor", "successor")}
        shapes |= under("candidate_selector.", {**selector, "hidden_projection.weight": (rank, WIDTH)})
    for index in range(config["num_hidden_layers"]):
        shapes |= under(f"layers.{index}.", layer)
    weights = _draw("dflash", shapes, {**_GAINS, "kernel_projection.weight": 0.4})
    return _write(folder / "target", *_target(text), "mlx"), _write(folder / "drafter", config, weights, "pt")


def _assistant(folder: Path, text: dict, *, ordered: bool) -> tuple[Path, Path]:
    width, clusters = 48, 16
    own = {
        **text,
        "hidden_size": width,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": [_SLIDING, _SLIDING, _FULL],
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
    }
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": WIDTH,
        "use_ordered_embeddings": ordered,
        "num_centroids": clusters,
        "centroid_intermediate_top_k": 3,
        "text_config": own,
        "tie_word_embeddings": True,
    }
    shapes = {
        "pre_projection.weight": (width, 2 * WIDTH),
        "post_projection.weight": (WIDTH, width),
        "model.embed_tokens.weight": (VOCAB, width),
        "model.norm.weight": (width,),
    }
    args = gemma4_text.ModelArgs.from_dict(own)
    for index in range(args.num_hidden_layers):
        shapes |= _shapes(gemma4_text.DecoderLayer(args, index), f"model.layers.{index}.")
    weights = _draw("assistant", shapes, _GEMMA_GAINS)
    if ordered:
        weights |= _draw("assistant", {"masked_embedding.centroids.weight": (clusters, width)}, {})
        weights["masked_embedding.token_ordering"] = _generator("ordering").permutation(VOCAB)
    return _write(folder / "target", *_target(text), "mlx"), _write(folder / "drafter", config, weights, "pt")


_OLD_KEYS = {"block_size": 6, "rope_theta": 500.0, "rope_scaling": None}
_BIASED = {"block_size": 8, "attention_bias": True, "rope_theta": 150000, "rope_scaling": _YARN}
_MIXED = {
    "layer_types": [_SLIDING, _FULL, _SLIDING],
    "sliding_window": WINDOW,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
_FIRST = {"block_size": 6}
_SECOND = {
    "block_size": 8,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 16,
    "selector_top_k": 8,
}
_BUILDERS: dict[str, Callable[[Path], tuple[Path, Path | None]]] = {
    "mtp_dense": partial(_mtp, text=_HYBRID, hub=False),
    "mtp_moe": partial(_mtp, text=_SPARSE, hub=True),
    "dflash_old_keys": partial(_dflash, text=_QWEN3, keys=_OLD_KEYS, options={}),
    "dflash_sliding": partial(_dflash, text=_HYBRID, keys=_MIXED, options=_FIRST),
    "dflash_causal": partial(_dflash, text=_QWEN3, keys={**_MIXED, "is_causal": True}, options=_FIRST),
    "dflash_not_causal": partial(_dflash, text=_QWEN3, keys={**_MIXED, "is_causal": False}, options=_FIRST),
    "dflash2": partial(
        _dflash, text=_HYBRID, keys={**_MIXED, "layer_types": [_SLIDING] * 3}, options=_SECOND
    ),
    "dflash_gemma": partial(_dflash, text=_GEMMA, keys=_MIXED, options=_FIRST),
    "dflash_gpt_oss": partial(_dflash, text=_GPT_OSS, keys=_BIASED, options={}),
    "assistant": partial(_assistant, text=_GEMMA, ordered=False),
    "assistant_ordered": partial(_assistant, text=_GEMMA_SHARING, ordered=True),
}
CASES = list(_BUILDERS)


def build(name: str, folder: Path) -> tuple[Path, Path | None]:
    """Write one of CASES. Return the target's folder and the drafter's, which an MTP head does not have."""
    return _BUILDERS[name](folder)
