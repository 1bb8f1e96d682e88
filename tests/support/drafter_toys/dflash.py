"""DFlash drafters, versions 1 and 2."""

from pathlib import Path

import numpy as np

from support.drafter_toys.files import save, save_json
from support.drafter_toys.wiring import (
    BAR,
    CODE,
    CODES,
    CUED,
    LAYERS,
    MASK,
    NEXT,
    ONE,
    SELF,
    STAMPS,
    TEXT,
    VOCAB,
    WIDTH,
    Plot,
    Script,
    cue_finder,
    lookup,
    moved,
    norm_gains,
    routed,
    under,
)

BLOCK = 8
TAPS = [0, 2]


def build_dflash(folder: Path, script: Script = "thinker", *, version: int = 1, cue: bool = False) -> Path:
    """Write a DFlash drafter as z-lab publishes them, for any Qwen toy with the same script."""
    plot, head, theta = Plot(script), 128, 10000000
    # Within the drafter: context rows alone carry `keyed`, and `powered` needs the first tap's stamp.
    keyed, powered, found = STAMPS[:3]
    first, second = TAPS
    fc = routed(
        WIDTH,
        2 * WIDTH,
        *[(channels, channels, 1) for channels in (SELF, ONE, CUED)],
        (powered, STAMPS[first], 1),
        (keyed, moved(STAMPS[second], WIDTH), 1),
        (BAR, ONE, 1),
        (BAR, STAMPS[first + 1], 1),
        (BAR, moved(STAMPS[second + 1], WIDTH), 1),
    )

    # Layer 0 fetches the context row BLOCK places back: its query is turned back by that many steps.
    waves = slice(0, 8)
    angles = -BLOCK * theta ** (-np.arange(8) / (head // 2))
    query = np.zeros((2 * head, WIDTH))
    query[waves, ONE], query[moved(waves, head // 2), ONE] = np.diag(np.cos(angles)), np.diag(np.sin(angles))
    carried = [(slice(0, CODE), SELF), (slice(CODE, CODE + 8), BAR), (slice(CODE + 8, CODE + 16), powered)]
    fetch = {
        "q_proj.weight": query,
        "k_proj.weight": routed(head, WIDTH, (waves, keyed, 1)),
        "v_proj.weight": routed(head, WIDTH, *[(slot, channels, 1) for slot, channels in carried]),
        "o_proj.weight": routed(WIDTH, 2 * head, *[(channels, slot, 40) for slot, channels in carried]),
        "q_norm.weight": norm_gains(3, size=head),
        "k_norm.weight": norm_gains(3, size=head),
    }
    # Layer 1 looks up what stands that far after it. In version 2 the answer is passed on to the next row.
    answer = np.zeros((VOCAB, WIDTH))
    answer[:, NEXT], answer[:, ONE] = CODES[plot.guess(BLOCK + version - 1)], 1
    if version == 2:  # a decoy comes first, and the selector must overrule it
        answer[:, NEXT] = 0.7 * answer[:, NEXT] + CODES[ord("#")]
    table = lookup([SELF], 0.72, found if cue else powered, 10 * answer)
    layers = [
        (fetch, {name: 0 * weight for name, weight in table.items()}),
        (cue_finder(head, 2 * head, ONE, found, 40), table),
    ]

    weights = {"fc.weight": fc, "hidden_norm.weight": norm_gains(1), "norm.weight": norm_gains(1)}
    for index, (attention, mlp) in enumerate(layers):
        layer = {"input_layernorm.weight": norm_gains(1), "post_attention_layernorm.weight": norm_gains(1)}
        layer |= under("self_attn.", attention) | under("mlp.", mlp)
        for name in ("attention_conv", "mlp_conv") if version == 2 else ():
            base = np.zeros((2, 2, WIDTH))  # before or after the sublayer, this row or the one before it
            dynamic = np.zeros((2, 2, WIDTH // 16, WIDTH))
            base[0, 0] = 1
            if (index, name) == (0, "attention_conv"):
                dynamic[1, 0, :, ONE] = 1 / 8
            else:
                base[1, int(name == "mlp_conv")] = 1
            layer |= {
                f"{name}.base_kernel": base,
                f"{name}.kernel_projection.weight": dynamic.reshape(-1, WIDTH),
            }
        weights |= under(f"layers.{index}.", layer)

    options = {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": TAPS}
    if version == 2:
        options |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 128, "selector_top_k": 16}
        padded, projection = np.pad(CODES, [(0, 0), (0, 128 - CODE)]), np.zeros((128, WIDTH))
        projection[:, ONE] = 1 / 8
        weights |= {
            "candidate_selector.predecessor_codebook": padded[plot.guess(1)],
            "candidate_selector.successor_codebook": padded,
            "candidate_selector.hidden_projection.weight": projection,
        }
    config = {
        **{key: value for key, value in TEXT.items() if key != "rope_theta"},
        "architectures": ["DFlash2DraftModel" if version == 2 else "DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": options,
        "attention_bias": False,
        "head_dim": head,
        "hidden_act": "silu",
        "layer_types": ["sliding_attention", "full_attention"],
        "num_hidden_layers": 2,
        "num_target_layers": LAYERS,
        "rope_parameters": {"rope_theta": theta, "rope_type": "default"},
        "sliding_window": 64,
        "use_sliding_window": True,
    }
    if version == 1:  # real ones name code of their own, which nobody needs to run
        config["auto_map"] = {"AutoModel": "dflash.DFlashDraftModel"}
    save(folder / "model.safetensors", weights, "pt")
    save_json(folder / "config.json", config)
    return folder
