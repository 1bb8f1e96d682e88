"""Build toy reasoning checkpoints: real mlx-lm architectures wired to follow a script.

Each token's embedding carries the code of the token that should come next, and the output
head reads that code back, so the greedy reply is known in advance for any prompt. The layers
in between keep random weights, so log-probabilities still depend on the whole context: a wrong
cache or a wrong expert shows in `top_logprobs`. Building one takes about a second.

    python toys.py OUT_DIR [ARCH] [SCRIPT] [TEMPLATE]
"""

import importlib
import itertools
import json
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

EOS = "<|im_end|>"
SPECIAL = ["<bos>", "<|im_start|>", EOS]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HEADER = b"assistant\n"


def _each_byte(text: str) -> list[bytes]:
    return [bytes([b]) for b in text.encode()]


_WORDS = [
    f" {a}{b}{c}".encode()
    for a, b, c in itertools.product(["ba", "do", "ki", "lu", "me", "no"], "lmnrs", "aeio")
]

# Reasoning holds the places where a cut is awkward: a full stop that merges with a following
# newline, a token that ends in white space, and characters that span several tokens.
REASONING = [
    *[b"Okay", *_WORDS[:4], b"."],
    *[*_WORDS[4:8], b"!\n\n", b"Wait"],
    *[*_WORDS[8:12], *_each_byte("🤔")],
    *[*_WORDS[12:16], *_each_byte("→")],
    *_WORDS[16:108],
]
ANSWER = [b"The", b" answer", b" is", b" forty", b" two", b" exactly"]
CALL = [b'\n{"name": "get_weather", ', b'"arguments": {"city": ', b'"Paris"', b"}}\n"]

_OPEN = [HEADER, b"<think>", b"\n", *REASONING]
_CLOSE = [b"</think>", b"\n\n"]
_END = EOS.encode()
_PARAGRAPHS = [HEADER, b"<think>", b"\n", b"Okay", *_WORDS[60:105], b"!\n\n", _WORDS[60]]

# A script is a list of chains; each token in a chain is followed by the next one.
SCRIPTS: dict[str, list[list[bytes]]] = {
    "thinker": [[*_OPEN, b".\n", *_CLOSE, *ANSWER, _END]],
    "runaway": [[*_OPEN, _WORDS[16]], [*_CLOSE, *ANSWER, _END]],
    # These two think for ever, and differ in what they answer a trial.
    "sure": [_PARAGRAPHS, [*_CLOSE, *ANSWER, _END], [b"{", b"4", b"}"]],
    "rambling": [_PARAGRAPHS, [*_CLOSE, *ANSWER, _END], [b"{", b"4", b"5", b"4"]],
    "channel": [[b"<think>", b"thought", b"\n", *REASONING, b".\n", b"</think>", *ANSWER, _END]],
    "caller": [[*_OPEN, b".\n", *_CLOSE, b"<tool_call>", *CALL, b"</tool_call>", _END]],
}

_TEMPLATE = r"""
{%- set ns = namespace(last_user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last_user = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}
  {{- '<|im_start|>system\nTools:\n' }}
  {%- for tool in tools %}{{ tool | tojson ~ '\n' }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
  {%- if m.role not in ['system', 'user', 'assistant', 'tool'] %}
    {{- raise_exception('Unknown role') }}
  {%- endif %}
  {{- '<|im_start|>' ~ m.role ~ '\n' }}
  {%- if m.role == 'assistant' and m.reasoning_content is string and (KEEP or loop.index0 > ns.last_user) %}
    {{- '<think>\n' ~ m.reasoning_content | trim ~ '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content or '' }}
  {%- for call in m.tool_calls or [] %}
    {%- set tool_call = call.function %}
    {{- '<tool_call>\n{"name": "' ~ tool_call.name ~ '", "arguments": ' }}
    {{- tool_call.arguments | tojson ~ '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is defined and not enable_thinking %}{{ '<think>\n\n</think>\n\n' }}
  {%- elif PREOPEN %}{{ '<think>\n' }}{% endif %}
{%- endif %}
""".strip()

TEMPLATES = {
    # The prompt opens the block, and echoed reasoning is rendered again.
    "keeps": _TEMPLATE.replace("KEEP", "true").replace("PREOPEN", "true"),
    # The prompt opens the block, and reasoning before the last user message is dropped.
    "drops": _TEMPLATE.replace("KEEP", "false").replace("PREOPEN", "true"),
    # The model opens the block itself.
    "unopened": _TEMPLATE.replace("KEEP", "true").replace("PREOPEN", "false"),
}

_BASE = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}
# Qwen3-Next has Qwen3.5's recurrent layers, and transformers leaves its tokenizer as saved.
_RECURRENT = {
    "model_type": "qwen3_next",
    "full_attention_interval": 2,
    "partial_rotary_factor": 0.25,
    "shared_expert_intermediate_size": 64,
    "linear_conv_kernel_dim": 4,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_EXPERTS = {
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
ARCHS = {
    "plain": {"model_type": "qwen3"},
    "hybrid": {**_RECURRENT, **_EXPERTS, "num_experts": 0},
    "sliding": {
        "model_type": "olmo3",
        "sliding_window": 32,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "moe": {"model_type": "qwen3_moe", **_EXPERTS},
    "hybrid_moe": {**_RECURRENT, **_EXPERTS},
}


_PLAIN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SHIFTED = {byte: 256 + rank for rank, byte in enumerate(sorted(set(range(256)) - set(_PLAIN)))}


def _printable(piece: bytes) -> str:
    """Spell bytes in the alphabet of byte-level BPE vocabularies."""
    return "".join(chr(_SHIFTED.get(byte, byte)) for byte in piece)


def _tokenizer(spelling: dict[str, str], controls: list[str]) -> tuple[Tokenizer, dict[bytes, int]]:
    pieces = [bytes([b]) for b in range(256)]
    pieces += [HEADER, b"model\n", b"thought", b".\n", b"\n\n", *REASONING, *_WORDS, *ANSWER, *CALL]
    ids = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    vocab = {_printable(piece): i for piece, i in ids.items()}
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    words = Regex(r"(?:assistant|model)\n| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    for name in SPECIAL + MARKERS + controls:
        text = spelling.get(name, name)
        tokenizer.add_tokens([AddedToken(text, normalized=False, special=name in SPECIAL)])
        ids[name.encode()] = tokenizer.token_to_id(text)
    return tokenizer, ids


def _wire(model: nn.Module, ids: dict[bytes, int], chains: list[list[bytes]], vocab: int, width: int) -> None:
    """Make each token's embedding point at its successor; a second chain gives a second choice."""
    successors: dict[int, list[int]] = {}
    for chain in chains:
        for token, following in itertools.pairwise(chain):
            successors.setdefault(ids[token], []).append(ids[following])
    codes = mx.sign(mx.random.normal((vocab, width)))
    weights = np.zeros((vocab, vocab), np.float32)
    for token in range(vocab):
        for rank, choice in enumerate(successors.get(token, [ids[b"<think>"]])):
            weights[token, choice] += 0.65**rank
    embedding = mx.array(weights) @ codes + 0.2 * mx.random.normal((vocab, width))
    for name, module in model.named_modules():
        if name.endswith("embed_tokens"):
            module.weight = 2.5 * embedding
        elif name.endswith("lm_head"):
            module.weight = 60 / width * codes
        elif name.endswith("linear_attn"):  # forget slowly, so that a stale state shows
            module.A_log = mx.full(module.A_log.shape, -5.0)


def build(
    folder: Path,
    arch: str = "plain",
    script: str | list[list[bytes]] = "thinker",
    template: str = "keeps",
    spelling: dict[str, str] | None = None,
    controls: tuple[str, ...] = (),
    **overrides: object,
) -> Path:
    """Write a checkpoint.

    `template` is a name in TEMPLATES or Jinja text. `spelling` respells markers for another
    family, as in {"<think>": "[THINK]"}. `controls` are more added tokens. `overrides` go into config.json.
    """
    mx.random.seed(0)
    spelling = spelling or {}
    tokenizer, ids = _tokenizer(spelling, list(controls))
    vocab = -(-tokenizer.get_vocab_size() // 64) * 64
    config = {**_BASE, **ARCHS[arch], "vocab_size": vocab, "eos_token_id": ids[_END], **overrides}
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    chains = SCRIPTS[script] if isinstance(script, str) else script
    _wire(model, ids, chains, config["vocab_size"], config["hidden_size"])
    if config.get("num_experts"):
        config["quantization"] = {"group_size": 64, "bits": 4}
        nn.quantize(
            model,
            **config["quantization"],
            class_predicate=lambda path, m: "switch_mlp" in path and hasattr(m, "to_quantized"),
        )

    folder.mkdir(parents=True, exist_ok=True)
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<bos>",
        "eos_token": spelling.get(EOS, EOS),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "chat_template.jinja").write_text(TEMPLATES.get(template, template))
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


if __name__ == "__main__":
    print(build(Path(sys.argv[1]), *sys.argv[2:]))
