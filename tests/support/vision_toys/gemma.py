"""Gemma 4 with random weights, in the layout that Google publishes, and what to ask it.

record_gemma.py imports this where there is no MLX. Run it again after any change here.
"""

import itertools
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from support.vision_toys import picture, user

RECORD = Path(__file__).with_name("gemma_recorded.json")
REPLY_TOKENS = 4

_FIRST_TURN = [user(picture(1), "What is this?")]
CONVERSATIONS = {
    "one picture": _FIRST_TURN,
    "two pictures": [
        user(
            "Here are two pictures, with more text before each of them than fits in a sliding window. "
            "The first one is tall and narrow: ",
            picture(2, (100, 230)),
            " The second one is wide, and so large that it has to be scaled down where the first one was "
            "scaled up. Here it is:\n",
            picture(3, (900, 410)),
            "Which?",
        )
    ],
    "second turn": [
        *_FIRST_TURN,
        {"role": "assistant", "content": "Some blocks."},
        user("And this?", picture(4, (150, 150))),
    ],
}

TEMPLATE = r"""
{{- bos_token }}
{%- for m in messages %}
  {{- '<|turn>' ~ m.role | replace('assistant', 'model') ~ '\n' }}
  {%- for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content or []) %}
    {%- if part.type == 'text' %}{{ part.text | trim }}
    {%- elif part.type in ['image', 'image_url'] %}{{ '<|image|>' }}{% endif %}
  {%- endfor %}
  {{- '<turn|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn>model\n' }}{% endif %}
""".strip()

# The order gives <pad>, <eos> and <bos> their real ids. A picture's per-layer inputs are those of <pad>.
_SPECIAL = {
    "pad_token": "<pad>",
    "eos_token": "<eos>",
    "bos_token": "<bos>",
    "sot_token": "<|turn>",
    "eot_token": "<turn|>",
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
    "video_token": "<|video|>",
}
SIZE = 384
SYLLABLES = ["".join(letters) for letters in itertools.product("BDKLMN", "aeio", "lmnrs")]
PLAIN_PIECES = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *SYLLABLES]
_PIECES = [*_SPECIAL.values(), *PLAIN_PIECES][:SIZE]
_IDS = {piece: number for number, piece in enumerate(_PIECES)}

_TEXT = {
    "model_type": "gemma4_text",
    "hidden_size": 128,
    "intermediate_size": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "vocab_size": SIZE,
    "vocab_size_per_layer_input": SIZE,
    "num_hidden_layers": 4,
    # Each kind comes before the last layer too, where a picture's own tokens still reach the reply.
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 32,
    "num_attention_heads": 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "enable_moe_block": False,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "tie_word_embeddings": True,
    **{f"{name}_token_id": _IDS[f"<{name}>"] for name in ("pad", "eos", "bos")},
}
_VISION = {
    "model_type": "gemma4_vision",
    "hidden_size": 64,
    "intermediate_size": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 32,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 1024,
    "default_output_length": 280,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
_IMAGE_PROCESSOR = {
    "image_processor_type": "Gemma4ImageProcessor",
    "do_convert_rgb": True,
    "do_normalize": False,
    "do_rescale": True,
    "do_resize": True,
    "image_mean": [0.0, 0.0, 0.0],
    "image_std": [1.0, 1.0, 1.0],
    "image_seq_length": 70,
    "max_soft_tokens": 70,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "resample": 3,
    "rescale_factor": 1 / 255,
}
VARIANTS = {
    "small": (
        {
            "use_bidirectional_attention": None,
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "attention_k_eq_v": False,
            "num_key_value_heads": 1,
            "num_global_key_value_heads": None,
        },
        {"use_clipped_linears": True, "standardize": False},
    ),
    "large": (
        {
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False,
            "attention_k_eq_v": True,
            "num_key_value_heads": 2,
            "num_global_key_value_heads": 1,
        },
        {"use_clipped_linears": False, "standardize": True},
    ),
}
VARIANTS["unified"] = (VARIANTS["large"][0] | {"model_type": "gemma4_unified_text"}, {})
_NO_ENCODER = {
    "model_type": "gemma4_unified_vision",
    "mm_embed_dim": 64,
    "mm_posemb_size": 70,
    "model_patch_size": 48,
    "num_soft_tokens": 70,
    "output_proj_dims": 64,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "rms_norm_eps": 1e-6,
}


class Weights(dict):
    def draw(self, name, *shape, mean=0.0, spread=1.0):
        # NumPy promises the same numbers in every version only for RandomState.
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        self[name] = np.asarray(mean + spread * noise, np.float32)
        return self[name]

    def gain(self, name, size, mean=1.0):
        self.draw(f"{name}.weight", size, mean=mean, spread=0.2 * mean)

    def matrix(self, name, rows, columns):
        self.draw(f"{name}.weight", rows, columns, spread=columns**-0.5)

    def add_biases(self, names):
        for name in list(names):
            self.draw(name.removesuffix("weight") + "bias", len(self[name]), spread=0.1)

    def layer(self, name, width, inner, head, heads, kv_heads, sources):
        """Draw a layer's gains, and return the shapes of its matrices. `sources` is from q, k and v."""
        for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            self.gain(f"{name}.{norm}_layernorm", width)
        for source in sources[:2]:  # Gemma does not scale its scores
            self.gain(f"{name}.self_attn.{source}_norm", head, 1.4 * head**-0.25)
        shapes = {f"self_attn.{s}": ((heads if s == "q" else kv_heads) * head, width) for s in sources}
        shapes["self_attn.o"] = (width, heads * head)
        shapes |= {"mlp.gate": (inner, width), "mlp.up": (inner, width), "mlp.down": (width, inner)}
        return {f"{name}.{part}_proj": shape for part, shape in shapes.items()}


def _language_model(text):
    weights, top = Weights(), "model.language_model"
    width, layers, extra = text["hidden_size"], text["num_hidden_layers"], text["hidden_size_per_layer_input"]
    # The table is also the head. Louder syllables always win, and gains of either sign prevent an echo.
    table = weights.draw(f"{top}.embed_tokens.weight", SIZE, width, spread=0.5 * width**-0.5)
    table[_IDS[SYLLABLES[0]] :] *= 4
    weights.draw(f"{top}.norm.weight", width)
    if extra:
        weights.draw(f"{top}.embed_tokens_per_layer.weight", SIZE, layers * extra, spread=extra**-0.5)
        weights.matrix(f"{top}.per_layer_model_projection", layers * extra, width)
        weights.gain(f"{top}.per_layer_projection_norm", extra)
    for index, kind in enumerate(text["layer_types"]):
        name, is_full = f"{top}.layers.{index}", kind == "full_attention"
        is_shared = index >= layers - text["num_kv_shared_layers"]
        keys_are_values = is_full and text["attention_k_eq_v"]
        shapes = weights.layer(
            name,
            width,
            inner=text["intermediate_size"] * (2 if is_shared and text["use_double_wide_mlp"] else 1),
            head=text["global_head_dim" if is_full else "head_dim"],
            heads=text["num_attention_heads"],
            kv_heads=text["num_global_key_value_heads" if keys_are_values else "num_key_value_heads"],
            sources="q" if is_shared else "qk" if keys_are_values else "qkv",
        )
        if extra:
            shapes[f"{name}.per_layer_input_gate"] = (extra, width)
            shapes[f"{name}.per_layer_projection"] = (width, extra)
            weights.gain(f"{name}.post_per_layer_input_norm", width)
        for matrix, shape in shapes.items():
            weights.matrix(matrix, *shape)
        weights.draw(f"{name}.layer_scalar", 1, mean=0.8, spread=0.1)
    return weights


def _tower(vision, text):
    weights, top = Weights(), "model.vision_tower"
    width, heads = vision["hidden_size"], vision["num_attention_heads"]
    weights.matrix(f"{top}.patch_embedder.input_proj", width, 3 * vision["patch_size"] ** 2)
    positions = (2, vision["position_embedding_size"], width)
    weights.draw(f"{top}.patch_embedder.position_embedding_table", *positions, spread=0.3)
    for index in range(vision["num_hidden_layers"]):
        sizes = (width, vision["intermediate_size"], vision["head_dim"], heads, heads)
        for matrix, shape in weights.layer(f"{top}.encoder.layers.{index}", *sizes, "qkv").items():
            weights.matrix(f"{matrix}.linear", *shape)
            if vision["use_clipped_linears"]:  # values spread by about 1, so these bounds cut many
                for side, bound in (("input", 1.0), ("output", 0.7)):
                    weights.draw(f"{matrix}.{side}_min", mean=-bound, spread=0.1)
                    weights.draw(f"{matrix}.{side}_max", mean=bound, spread=0.1)
    if vision["standardize"]:  # by then, values have been multiplied by the root of the width
        weights.draw(f"{top}.std_bias", width, spread=0.5 * width**0.5)
        weights.draw(f"{top}.std_scale", width, mean=0.1, spread=0.03)
    weights.matrix("model.embed_vision.embedding_projection", text["hidden_size"], width)
    return weights


def _embedder(vision, text):
    weights, top = Weights(), "model.vision_embedder"
    width, pixels = vision["mm_embed_dim"], 3 * vision["model_patch_size"] ** 2
    for norm, size in (("patch_ln1", pixels), ("patch_ln2", width), ("pos_norm", width)):
        weights.gain(f"{top}.{norm}", size)
    weights.matrix(f"{top}.patch_dense", width, pixels)
    weights.add_biases(weights)
    weights.draw(f"{top}.pos_embedding", vision["mm_posemb_size"], 2, width, spread=0.5)
    weights.matrix("model.embed_vision.embedding_projection", text["hidden_size"], width)
    return weights


def tokenizer(ids, special, merges=()):
    tokenizer = Tokenizer(models.BPE(ids, list(merges), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\p{Lu}\p{Ll}*"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def build(folder: Path, variant: str) -> Path:
    text, vision = _TEXT | VARIANTS[variant][0], _VISION | VARIANTS[variant][1]
    model_type, name, tower = "gemma4", "Gemma4", _tower
    if variant == "unified":
        model_type, name, tower, vision = "gemma4_unified", "Gemma4Unified", _embedder, _NO_ENCODER
    media = ("boi", "image", "eoi", "boa", "audio", "eoa", "video")
    stops = [_IDS["<eos>"], _IDS["<turn|>"]]
    files = {
        "config.json": {
            "architectures": [f"{name}ForConditionalGeneration"],
            "model_type": model_type,
            "dtype": "float32",
            "text_config": text,
            "vision_config": vision,
            "audio_config": None,
            "vision_soft_tokens_per_image": 280,
            "tie_word_embeddings": True,
            "vocab_size": SIZE,  # real ones lack this: mlx-lm assumes their size, whatever text_config says
            "eos_token_id": stops,
            **{f"{name}_token_id": _IDS[_SPECIAL[f"{name}_token"]] for name in media},
        },
        "generation_config.json": {"bos_token_id": _IDS["<bos>"], "eos_token_id": stops},
        "processor_config.json": {
            "processor_class": "Gemma4Processor",
            "image_processor": _IMAGE_PROCESSOR,
            "image_seq_length": 70,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "processor_class": "Gemma4Processor",
            **_SPECIAL,
        },
    }
    weights = _language_model(text) | tower(vision, text)
    return write(folder, files, TEMPLATE, tokenizer(_IDS, _SPECIAL.values()), weights)


def write(folder, files, template, tokenizer, weights):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    (folder / "chat_template.jinja").write_text(template)
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
