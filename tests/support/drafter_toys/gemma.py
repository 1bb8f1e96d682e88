"""A Gemma 4 target and its assistant."""

from pathlib import Path

import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import gemma4_text

from support import toys
from support.drafter_toys.files import save, save_json, save_text_files
from support.drafter_toys.wiring import (
    BAR,
    CODE,
    CODES,
    CUED,
    FLAGS,
    LAYERS,
    NEXT,
    ONE,
    RAW,
    SELF,
    VOCAB,
    WIDTH,
    Plot,
    Script,
    Weights,
    embeddings,
    lookup,
    moved,
    norm_gains,
    routed,
    under,
)

WINDOW = 32
_HEAD = 128
# In a head of the last full layer, keys and values tell of CUE in _MARK. RoPE spares both runs.
_MARK, _BALLAST = slice(56, 64), slice(120, 128)
# As in real ones, the assistant's width is not the target's. Its extra channels name a cluster of tokens.
_OWN_WIDTH, _CLUSTERS = WIDTH + 64, 32
_CLUSTER = slice(WIDTH, WIDTH + _CLUSTERS)

_TEXT = {
    "model_type": "gemma4_text",
    "hidden_size": WIDTH,
    "intermediate_size": VOCAB,
    "vocab_size": VOCAB,
    "num_hidden_layers": LAYERS,
    "layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2),
    "sliding_window": WINDOW,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "head_dim": 64,
    "global_head_dim": _HEAD,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "tie_word_embeddings": False,
}


def _blank(text: dict) -> Weights:
    """Weights for a config, with every matrix at zero and every gain at one."""
    args = gemma4_text.ModelArgs.from_dict(text)
    layers = [gemma4_text.DecoderLayer(args, index) for index in range(args.num_hidden_layers)]
    parameters = tree_flatten({"layers": [layer.parameters() for layer in layers]})
    return {name: np.full(weight.shape, float(weight.ndim == 1)) for name, weight in parameters}


def _trunk(plot: Plot) -> Weights:
    rng = np.random.default_rng(3)
    weights = _blank(_TEXT)
    for name, weight in weights.items():
        if weight.ndim == 2:
            weight[:] = rng.normal(size=weight.shape) / (2 * weight.shape[1] ** 0.5)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):  # Gemma does not scale its scores
            weight[:] = 0.4
        elif ".post_" in name:  # these set how far a layer moves the stream, and keep it off the flags
            weight[:] = 0.25
            weight[FLAGS] = 0
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weight[_MARK] = 0
    last = f"layers.{LAYERS - 1}.self_attn."
    weights[last + "q_proj.weight"][moved(_MARK, _HEAD)] = 0  # or the target would attend to little but CUE
    weights[last + "k_proj.weight"][_MARK, CUED] = 8 * np.eye(8)
    weights[last + "v_proj.weight"][_MARK, CUED] = 16 * np.eye(8)
    weights[last + "v_proj.weight"][_BALLAST] = routed(8, WIDTH, (slice(0, 8), ONE, 1))
    weights["embed_tokens.weight"] = 2.5 * embeddings(plot) / WIDTH**0.5
    weights["norm.weight"] = norm_gains(1, RAW)
    output = np.zeros((VOCAB, WIDTH))
    output[:, NEXT] = 45 / CODE * CODES
    return under("model.", weights) | {"lm_head.weight": output}


def build_gemma4(folder: Path, script: Script = "thinker", template: str = "keeps") -> Path:
    """Write a target with sliding and full layers. Unlike real ones, it has an output matrix of its own."""
    plot = Plot(script)
    config = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": _TEXT,
        "vocab_size": VOCAB,  # mlx-lm takes it from here, whatever text_config says
        "eos_token_id": plot.ids[toys.EOS.encode()],
        "tie_word_embeddings": False,
    }
    save_text_files(folder, template)
    save_json(folder / "config.json", config)
    save(folder / "model.safetensors", under("language_model.", _trunk(plot)), "mlx")
    return folder


def _cue_reader() -> Weights:
    """Attention that takes one off BAR if the target's keys and values hold CUE.

    A norm follows it, which would blow up the noise of a quantised cache if _BALLAST did not fill RAW.
    """
    return {
        "self_attn.q_proj.weight": routed(2 * _HEAD, _OWN_WIDTH, (_MARK, ONE, 1)),
        "self_attn.o_proj.weight": routed(_OWN_WIDTH, 2 * _HEAD, (BAR, _MARK, -1), (RAW, _BALLAST, 1)),
        "post_attention_layernorm.weight": norm_gains((8 / _OWN_WIDTH) ** 0.5, size=_OWN_WIDTH),
    }


def _table(plot: Plot, clusters: np.ndarray) -> Weights:
    """An MLP that fires if the hidden state foretold this very token, and writes the guess at the next."""
    guess = plot.guess(1)
    answer = np.zeros((VOCAB, _OWN_WIDTH))
    answer[:, NEXT], answer[:, SELF], answer[:, ONE] = CODES[guess], CODES, 1
    answer[:, _CLUSTER] = np.eye(_CLUSTERS)[clusters[guess]]
    mlp = lookup([NEXT, SELF], 1.65, ONE, answer)
    for name in ("gate_proj.weight", "up_proj.weight"):
        mlp[name] = np.pad(mlp[name], [(0, 0), (0, _OWN_WIDTH - WIDTH)])
    return under("mlp.", mlp) | {"post_feedforward_layernorm.weight": norm_gains(10, size=_OWN_WIDTH)}


def build_assistant(
    folder: Path, script: Script = "thinker", *, ordered: bool = False, cue: bool = False
) -> Path:
    """Write an assistant as Google publishes them. With `ordered` it scores only the best clusters."""
    text = {
        **_TEXT,
        "hidden_size": _OWN_WIDTH,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": None,
        "tie_word_embeddings": True,
    }
    ordering = np.random.default_rng(4).permutation(VOCAB)
    clusters = np.argsort(ordering) // (VOCAB // _CLUSTERS)
    output = np.zeros((VOCAB, _OWN_WIDTH))
    output[:, NEXT] = 60 / CODE * CODES
    inner = _blank(text) | under("layers.1.", _table(Plot(script), clusters) | (_cue_reader() if cue else {}))
    inner |= {"embed_tokens.weight": output, "norm.weight": norm_gains(0.8, size=_OWN_WIDTH)}

    # No norm comes before this: the gains undo the scaled embedding's 2.5, and RAW doubles the bar.
    from_embedding = [(NEXT, SELF, 0.4), (ONE, ONE, 0.4), (BAR, ONE, 0.4 if cue else 0)]
    from_hidden = [(to, moved(source, WIDTH), 1) for to, source in ((SELF, NEXT), (BAR, ONE), (BAR, RAW))]
    weights = under("model.", inner) | {
        "pre_projection.weight": routed(_OWN_WIDTH, 2 * WIDTH, *from_embedding, *from_hidden),
        "post_projection.weight": routed(WIDTH, _OWN_WIDTH, (NEXT, NEXT, 1), (ONE, ONE, 1)),
    }
    if ordered:
        weights["masked_embedding.centroids.weight"] = np.eye(_OWN_WIDTH)[_CLUSTER]
        weights["masked_embedding.token_ordering"] = ordering
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": WIDTH,
        "use_ordered_embeddings": ordered,
        "num_centroids": _CLUSTERS,
        "centroid_intermediate_top_k": 2,
        "text_config": text,
        "tie_word_embeddings": True,
    }
    save(folder / "model.safetensors", weights, "pt")
    save_json(folder / "config.json", config)
    return folder
