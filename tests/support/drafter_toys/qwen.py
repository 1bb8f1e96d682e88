"""Qwen targets, and the MTP head of the hybrid one."""

import importlib
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from support import toys
from support.drafter_toys.files import save, save_json, save_shards, save_text_files
from support.drafter_toys.wiring import (
    BAR,
    CODE,
    CODES,
    CUED,
    FLAGS,
    LAYERS,
    NEXT,
    OFF,
    ONE,
    RAW,
    SELF,
    STAMPS,
    TEXT,
    VOCAB,
    WIDTH,
    Plot,
    Script,
    Weights,
    cue_finder,
    embeddings,
    lookup,
    moved,
    norm_gains,
    routed,
    under,
)

LAYOUTS = {
    "hub": "as Qwen publishes it: mtp.* in the shards, every norm stored less one",
    "inline": "converted, with language_model.mtp.* kept in the shards",
    "sidecar": "converted, with mtp.* in mtp.safetensors",
    "raw_sidecar": "the same, but the head's norms alone are still stored less one",
    "raw_outside": "a sidecar in which only the norms inside the head's layer were converted",
    "raw_inside": "a sidecar in which only the other norms were",
    "stripped": "converted by mlx-lm: the config declares a head, and there is none",
}

_EXPERTS = 4
_HYBRID = {
    **{key: value for key, value in TEXT.items() if key != "rope_theta"},
    **{key: value for key, value in toys._RECURRENT.items() if key.startswith("linear_")},
    "model_type": "qwen3_5_text",
    "linear_num_value_heads": 2,
    "attn_output_gate": True,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"] * (LAYERS // 2),
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
_SPARSE = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": _EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": VOCAB,
    "shared_expert_intermediate_size": 64,
}
_VISION = {
    "deepstack_visual_indexes": [],
    "depth": 0,
    "hidden_size": 16,
    "in_channels": 3,
    "intermediate_size": 16,
    "num_heads": 2,
    "num_position_embeddings": 4,
    "out_hidden_size": WIDTH,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_VISION_SHAPES = {
    "patch_embed.proj.weight": (16, 3, 2, 16, 16),
    "patch_embed.proj.bias": (16,),
    "pos_embed.weight": (4, 16),
    "merger.norm.weight": (16,),
    "merger.norm.bias": (16,),
    "merger.linear_fc1.weight": (64, 64),
    "merger.linear_fc1.bias": (64,),
    "merger.linear_fc2.weight": (WIDTH, 64),
    "merger.linear_fc2.bias": (WIDTH,),
}


def _trunk(config: dict, plot: Plot) -> Weights:
    """The target's weights, named as mlx-lm names them."""
    mx.random.seed(0)
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    weights = {name: np.array(weight) for name, weight in tree_flatten(model.parameters())}

    for name, weight in weights.items():
        if name.endswith("embed_tokens.weight"):
            weight[:] = 2.5 * embeddings(plot)
        elif name.endswith("lm_head.weight"):
            weight[:] = 0
            weight[:, NEXT] = 60 / CODE * CODES
        elif name.endswith("model.norm.weight"):
            weight[RAW] = OFF
        elif name.endswith("A_log"):  # forget slowly, so that a stale state shows
            weight[:] = -5
        elif name.endswith("shared_expert_gate.weight"):
            weight[:] = 0
        elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight[..., FLAGS, :] = 0
    for name in weights:
        if name.endswith((".mlp.down_proj.weight", "shared_expert.down_proj.weight")):
            for reader, gain in (("gate_proj", 4), ("up_proj", 1)):
                neuron = weights[name.replace("down_proj", reader)][0]
                neuron[:] = 0
                neuron[ONE] = gain / 8
            stamp = STAMPS[int(name.split("layers.")[1].split(".")[0])]
            weights[name][:, 0] = 0
            weights[name][stamp, 0] = 1.1 if "shared_expert" in name else 0.55
    return weights


def _head(plot: Plot, *, sparse: bool, cue: bool) -> Weights:
    """An MTP head without a prefix. Its norms have about the means of real ones, which loaders go by."""
    found = STAMPS[0]
    fc = routed(
        WIDTH,
        2 * WIDTH,
        *[(to, source, 4) for to, source in ((NEXT, SELF), (ONE, ONE), (BAR, ONE), (BAR, RAW))],
        *[
            (to, moved(source, WIDTH), 2)
            for to, source in ((SELF, NEXT), (CUED, CUED), (BAR, ONE), (BAR, RAW))
        ],
    )
    # It fires if the hidden state foretold this very token, and writes what the target's next state would be.
    state = np.zeros((VOCAB, WIDTH))
    state[:, NEXT], state[:, SELF] = CODES[plot.guess(1)], CODES
    state[:, ONE] = state[:, RAW] = 1
    mlp = lookup([NEXT, SELF], 1.65, found if cue else ONE, state)
    if sparse:  # every routed expert holds the table, and the shared one nothing
        rng = np.random.default_rng(2)
        mlp = {
            **{f"switch_mlp.{name}": np.stack([weight] * _EXPERTS) for name, weight in mlp.items()},
            "gate.weight": rng.normal(size=(_EXPERTS, WIDTH)) / 16,
            "shared_expert.gate_proj.weight": np.zeros((64, WIDTH)),
            "shared_expert.up_proj.weight": np.zeros((64, WIDTH)),
            "shared_expert.down_proj.weight": np.zeros((WIDTH, 64)),
            "shared_expert_gate.weight": np.zeros((1, WIDTH)),
        }
    return {
        "fc.weight": fc,
        "pre_fc_norm_embedding.weight": norm_gains(0.25, RAW),
        "pre_fc_norm_hidden.weight": norm_gains(0.5, ONE),
        "layers.0.input_layernorm.weight": norm_gains(1.0625),
        **under("layers.0.self_attn.", cue_finder(64, 4 * 64, ONE, found, 2)),
        "layers.0.post_attention_layernorm.weight": norm_gains(1.25),
        **under("layers.0.mlp.", mlp),
        "norm.weight": norm_gains(2.25, RAW),
    }


def _less_one(weights: Weights) -> Weights:
    def is_centred(name: str) -> bool:
        return "norm" in name and "linear_attn.norm" not in name

    return {name: weight - 1 if is_centred(name) else weight for name, weight in weights.items()}


def as_published(weights: Weights, *, fused: bool) -> Weights:
    """Undo mlx-lm's conversion."""
    published = {}
    for converted, weight in _less_one(weights).items():
        name = converted.replace("language_model.model.", "model.language_model.").removeprefix(
            "language_model."
        )
        mlp, is_routed, projection = name.partition("switch_mlp.")
        if not is_routed:
            published[name] = weight.transpose(0, 2, 1) if "conv1d" in name else weight
        elif not fused:
            published |= {f"{mlp}experts.{n}.{projection}": expert for n, expert in enumerate(weight)}
        elif projection == "down_proj.weight":
            published[f"{mlp}experts.down_proj"] = weight
        elif projection == "gate_proj.weight":
            up = weights[converted.replace("gate_proj", "up_proj")]
            published[f"{mlp}experts.gate_up_proj"] = np.concatenate([weight, up], axis=1)
    return published


def _text_config(plot: Plot, *, sparse: bool) -> dict:
    return {**_HYBRID, **(_SPARSE if sparse else {}), "eos_token_id": plot.ids[toys.EOS.encode()]}


def build_qwen3_5(
    folder: Path,
    layout: str = "hub",
    script: Script = "thinker",
    template: str = "keeps",
    *,
    sparse: bool = False,
    fused: bool = False,
    cue: bool = False,
) -> Path:
    """Write a hybrid target and its MTP head, laid out in one of LAYOUTS.

    `sparse` makes it a mixture of experts. In the hub layout the head's experts are then one tensor each,
    as in Qwen3.5, or `fused` like the trunk's, as in Qwen3.6.
    """
    assert layout in LAYOUTS
    plot = Plot(script)
    text = _text_config(plot, sparse=sparse)
    kind = text["model_type"].removesuffix("_text")
    config = {
        "architectures": [f"Qwen3_5{'Moe' if sparse else ''}ForConditionalGeneration"],
        "model_type": kind,
        "text_config": text,
        "vision_config": {**_VISION, "model_type": kind},
        "eos_token_id": text["eos_token_id"],
        "tie_word_embeddings": False,
    }
    save_text_files(folder, template)
    save_json(folder / "config.json", config)

    trunk = _trunk(json.loads(json.dumps(config)), plot)  # a copy, as mlx-lm rewrites the rope keys
    head = under("mtp.", _head(plot, sparse=sparse, cue=cue))
    vision = {name: np.zeros(shape) for name, shape in _VISION_SHAPES.items()}
    if layout == "hub":
        rest = under("model.visual.", vision) | as_published(head, fused=fused)
        save_shards(folder, [as_published(trunk, fused=True), rest], "pt")
        return folder
    vision["patch_embed.proj.weight"] = np.moveaxis(vision["patch_embed.proj.weight"], 1, -1)
    rest = under("vision_tower.", vision) | (under("language_model.", head) if layout == "inline" else {})
    save_shards(folder, [trunk, rest], "mlx")
    inside = {name for name in head if ".layers." in name}
    raw = {"sidecar": (), "raw_sidecar": head, "raw_inside": inside, "raw_outside": head.keys() - inside}
    if layout in raw:
        save(folder / "mtp.safetensors", head | _less_one({name: head[name] for name in raw[layout]}), "mlx")
    return folder


def build_mtp(
    folder: Path, script: Script = "thinker", *, sparse: bool = False, cue: bool = False, bits: int | None = 4
) -> Path:
    """Write the head alone, as mlx-community's "-MTP-4bit" repositories hold it, for a stripped target."""
    plot = Plot(script)
    config = {
        "model_type": "qwen3_5_mtp",
        "block_size": 3,
        "text_config": _text_config(plot, sparse=sparse),
        "tie_word_embeddings": False,
    }
    if bits:
        config["quantization"] = config["quantization_config"] = {
            "group_size": 64,
            "bits": bits,
            "mode": "affine",
        }
    save(folder / "model.safetensors", _head(plot, sparse=sparse, cue=cue), "mlx", bits)
    save_json(folder / "config.json", config)
    return folder


def build_qwen3(folder: Path, script: Script = "thinker", template: str = "keeps") -> Path:
    """Write a target with attention alone, which the same DFlash drafter fits."""
    plot = Plot(script)
    config = {**TEXT, "model_type": "qwen3", "eos_token_id": plot.ids[toys.EOS.encode()]}
    save_text_files(folder, template)
    save_json(folder / "config.json", config)
    save(folder / "model.safetensors", _trunk(config, plot), "mlx")
    return folder
