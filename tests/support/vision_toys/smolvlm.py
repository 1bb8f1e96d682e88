"""A toy SmolVLM with random weights, and what mlx-vlm computes with it."""

import copy
import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_vlm import prepare_inputs
from mlx_vlm.models import idefics3
from mlx_vlm.utils import load_model, load_processor

from support import toys

_CONTROLS = ["<image>", "<fake_token_around_image>", "<global-img>"]
_CONTROLS += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
# Like the first published one, it reads nothing but parts, and puts no space before a leading picture.
_TEMPLATE = """
{%- for message in messages %}{{ message.role }}:{{ '' if message.content[0].type == 'image' else ' ' }}
  {%- for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor -%}
  {{ '<|im_end|>' }}
{%- endfor %}{{ 'assistant:' if add_generation_prompt }}"""
_PREPROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "processor_class": "Idefics3Processor",
    "size": {"longest_edge": 256},
    "max_image_size": {"longest_edge": 64},
}
_LAYERS = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def build(folder, is_converted):
    """A tile is 16 tokens, and a picture up to 4 by 4 of them."""
    mx.random.seed(0)
    tokenizer, ids = toys._tokenizer({}, _CONTROLS)
    text = {"vocab_size": 448, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    config = {
        "model_type": "idefics3",
        "image_token_id": ids[b"<image>"],
        "scale_factor": 2,
        "text_config": {"model_type": "llama", **_LAYERS, **text},
        "vision_config": {"model_type": "idefics3", **_LAYERS, "patch_size": 8, "image_size": 64},
    }
    parts = copy.deepcopy(config)
    parts["text_config"] = idefics3.TextConfig.from_dict(parts["text_config"])
    parts["vision_config"] = idefics3.VisionConfig.from_dict(parts["vision_config"])
    weights = dict(tree_flatten(idefics3.Model(idefics3.ModelConfig(**parts)).parameters()))
    weights["language_model.lm_head.weight"] *= 4
    weights = weights if is_converted else dict(map(_as_published, weights.items()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config": config,
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": toys.EOS},
        "chat_template": {"chat_template": _TEMPLATE},
        "preprocessor_config": _PREPROCESSOR,
        "processor_config": {"image_seq_len": 16},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _as_published(named):
    name, weight = named
    name = "model." + name.replace("language_model.", "text_model.")
    is_convolution = name.endswith("patch_embedding.weight")
    return name.removeprefix("model.text_model.") if "lm_head" in name else name, (
        weight.transpose(0, 3, 1, 2) if is_convolution else weight
    )


def oracle(folder, prompt, images):
    """The prompt's length, and the five best log-probabilities of the token after it."""
    model, processor = (
        load_model(folder),
        load_processor(folder, add_detokenizer=False, trust_remote_code=False),
    )
    inputs = prepare_inputs(processor, images=images, prompts=prompt)
    logits = model(inputs["input_ids"], inputs["pixel_values"]).logits[0, -1]
    return inputs["input_ids"].size, (-mx.sort(mx.logsumexp(logits) - logits))[:5].tolist()
