"""A toy Qwen3.5 that sees, and what mlx-vlm computes with it.

It follows a script as the toys in `toys.py` do, whatever the pictures show. Its log-probabilities depend on
the pixels, and on the order and positions of the pictures.
"""

import base64
import copy
import importlib
import io
import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_vlm import load, prepare_inputs
from PIL import Image
from tokenizers import AddedToken
from transformers import Qwen3_5Tokenizer

from support import toys

Json = dict[str, Any]

START, PAD, END, VIDEO = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"

_PARTS = f"""
  {{%- if m.content is string or not m.content %}}{{{{ m.content or '' }}}}
  {{%- else %}}
    {{%- for part in m.content %}}
      {{%- if 'image' in part or 'image_url' in part or part.type == 'image' %}}{{{{ '{START}{PAD}{END}' }}}}
      {{%- else %}}{{{{ part.text }}}}{{% endif %}}
    {{%- endfor %}}
  {{%- endif %}}
""".strip()
# Both open the block in the prompt, as Qwen3.5's own template does. That one works here too.
TEMPLATES = {
    name: toys.TEMPLATES[name].replace("{{- m.content or '' }}", _PARTS) for name in ("keeps", "drops")
}

_TEXT = {
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
_EXPERTS = {
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 64,
}
_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": _TEXT["hidden_size"],
    "in_channels": 3,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [],
}
# One token for each 32 by 32 pixels. Real checkpoints allow 64 to 16,384 tokens a picture; this, 4 to 256.
_PREPROCESSOR = {
    "size": {"shortest_edge": 64 * 64, "longest_edge": 512 * 512},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
_NORMS_STORED_LESS_ONE = ("layernorm.weight", "language_model.norm.weight", "q_norm.weight", "k_norm.weight")


def _tokenizer() -> tuple[Qwen3_5Tokenizer, dict[bytes, int]]:
    """transformers rebuilds this family's tokenizer from its merges, so each word needs a chain of them."""
    words = [*toys.REASONING, *toys.ANSWER, b".\n", b"\n\n"]
    prefixes = list(dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1)))
    pieces = [*(bytes([b]) for b in range(256)), *prefixes, toys.HEADER, b"thought", *toys.CALL]
    ids = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Qwen3_5Tokenizer(
        vocab={toys._printable(piece): i for piece, i in ids.items()},
        merges=[(toys._printable(prefix[:-1]), toys._printable(prefix[-1:])) for prefix in prefixes],
        eos_token=toys.EOS,
        unk_token=None,
    )
    for name in ["<|im_start|>", toys.EOS, START, END, PAD, VIDEO, *toys.MARKERS]:
        tokenizer.add_tokens([AddedToken(name, normalized=False, special=name not in toys.MARKERS)])
        ids[name.encode()] = tokenizer.convert_tokens_to_ids(name)
    return tokenizer, ids


def _as_published(name: str, weight: mx.array) -> tuple[str, mx.array]:
    name = name.replace("language_model.model.", "model.language_model.")
    name = name.replace("language_model.lm_head", "lm_head").replace("vision_tower", "model.visual")
    if name.endswith("conv1d.weight"):
        return name, weight.moveaxis(1, 2)
    if name.endswith("patch_embed.proj.weight"):
        return name, weight.moveaxis(4, 1)
    return name, weight - 1 if name.endswith(_NORMS_STORED_LESS_ONE) else weight


def build(
    folder: Path,
    script: str | list[list[bytes]] = "thinker",
    template: str = "keeps",
    layout: str = "mlx",
    experts: bool = False,
) -> Path:
    """Write a checkpoint.

    `template` is a name in TEMPLATES or Jinja text. `layout` is "mlx", as mlx-vlm converts a model, "hf", as
    Qwen publishes it, or "text", as mlx-lm converts it. `experts` makes it a qwen3_5_moe whose experts and
    tower have 4 bits.
    """
    mx.random.seed(0)
    tokenizer, ids = _tokenizer()
    vocab = -(-len(tokenizer) // 64) * 64
    family = "qwen3_5_moe" if experts else "qwen3_5"
    config: Json = {
        "architectures": [f"Qwen3_5{'Moe' if experts else ''}ForConditionalGeneration"],
        "model_type": family,
        "tie_word_embeddings": False,
        "eos_token_id": ids[toys.EOS.encode()],
        "image_token_id": ids[PAD.encode()],
        "video_token_id": ids[VIDEO.encode()],
        "vision_start_token_id": ids[START.encode()],
        "vision_end_token_id": ids[END.encode()],
        "text_config": {
            "model_type": f"{family}_text",
            "vocab_size": vocab,
            **_TEXT,
            **(_EXPERTS if experts else {"intermediate_size": 128}),
        },
        "vision_config": {"model_type": family, **_VISION},
    }
    module = importlib.import_module(f"mlx_vlm.models.{family}")
    model = module.Model(module.ModelConfig.from_dict(copy.deepcopy(config)))
    chains = toys.SCRIPTS[script] if isinstance(script, str) else script
    toys._wire(model, ids, chains, vocab, _TEXT["hidden_size"])
    for name, layer in model.language_model.named_modules():
        if name.endswith("self_attn"):  # sharp and loud, so that a wrong position shows
            layer.q_norm.weight *= 2
            layer.o_proj.weight *= 4
    if experts:
        config["quantization"] = {"group_size": 64, "bits": 4}
        nn.quantize(
            model,
            **config["quantization"],
            class_predicate=lambda path, m: (
                ("switch_mlp" in path or ".blocks." in path) and hasattr(m, "to_quantized")
            ),
        )

    folder.mkdir(parents=True, exist_ok=True)
    weights = dict(tree_flatten(model.parameters()))
    if layout == "text":
        weights = {name: weight for name, weight in weights.items() if "vision_tower" not in name}
    if layout == "hf":
        weights = dict(_as_published(*item) for item in weights.items())
    metadata = {"format": "pt" if layout == "hf" else "mlx"}
    mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATES.get(template, template))
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "model.safetensors")}
    files = {"config": config, "preprocessor_config": _PREPROCESSOR, "model.safetensors.index": index}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    return folder


def oracle(folder: Path, messages: list[Json]) -> tuple[list[int], mx.array]:
    """The prompt's tokens with thinking off, and the log-probabilities at each token of toys.ANSWER.

    Row 0 is the first answer token's. mlx-vlm computes them in one pass, with no cache.
    """
    model, processor = load(str(folder))
    text = processor.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    parts = [part for m in messages if isinstance(m.get("content"), list) for part in m["content"]]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB") for url in urls]
    inputs = prepare_inputs(processor, images=images or None, prompts=text)
    prompt = inputs["input_ids"][0].tolist()
    answer = processor.tokenizer.encode(b"".join(toys.ANSWER).decode(), add_special_tokens=False)
    tokens = mx.array([prompt + answer])
    merged = model.get_input_embeddings(
        tokens, inputs.get("pixel_values"), image_grid_thw=inputs.get("image_grid_thw")
    )
    output = model.language_model(tokens, merged.inputs_embeds, position_ids=merged.position_ids)
    logits = output.logits[0, len(prompt) - 1 : -1]
    return prompt, logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def assert_matches_mlx_vlm(server, folder, messages, like=None, tolerance=1e-3, **fields):
    """`like` are the messages to give mlx-vlm, if they differ.

    Another picture or a wrong position moves a log-probability by 0.2 to 2, and rounding by about 3e-5.
    """
    reply = server.chat(messages, enable_thinking=False, logprobs=True, top_logprobs=5, **fields)
    return assert_is_reference(reply, folder, like or messages, tolerance)


def assert_is_reference(reply, folder, messages, tolerance=1e-3):
    prompt, logprobs = oracle(folder, messages)
    expected = (-mx.sort(-logprobs, axis=-1))[:, :5].flatten().tolist()
    assert reply.prompt_tokens == len(prompt)
    assert reply.top_logprobs == pytest.approx(expected, abs=tolerance)
    return reply
