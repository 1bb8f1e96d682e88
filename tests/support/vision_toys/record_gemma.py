"""Record what transformers makes of the Gemma toys, for tests that run without PyTorch.

In an environment with torch, Pillow, pytest and the project's version of transformers:

    cd tests && python -m support.vision_toys.record_gemma
"""

import json
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import (
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma3ImageProcessorPil,
    Gemma3Processor,
    Gemma4AudioFeatureExtractor,
    Gemma4ImageProcessorPil,
    Gemma4Processor,
)
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

from support.vision_toys import gemma, gemma3

# In 5.27.1 the unified model keeps its full layers causal only with a static cache. Otherwise it opens them
# to a picture too, against its own documentation. This gives every pass the documented masks.
unified.create_masks_for_generate = unified.create_masks_for_vision_model


class Processor(Gemma4Processor):
    def check_argument_for_proper_class(self, *_):
        """Do without a video processor, which needs torchvision."""


def load(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if model.config.model_type == "gemma3":
        images = Gemma3ImageProcessorPil.from_pretrained(folder)
        return model, Gemma3Processor(
            images, tokenizer, tokenizer.chat_template, model.config.mm_tokens_per_image
        )
    images = Gemma4ImageProcessorPil.from_pretrained(folder)
    return model, Processor(Gemma4AudioFeatureExtractor(), images, tokenizer, None, tokenizer.chat_template)


def merge_patches(inputs, side=16, pool=3):
    """Join Gemma 4's patches into those of the unified model, whose own processor needs torchvision."""
    count = inputs["pixel_values"].shape[1] // pool**2
    pixels = torch.zeros(len(inputs["pixel_values"]), count, pool, side, pool, side, 3)
    positions = torch.full((len(pixels), count, 2), -1)
    for image, places in enumerate(inputs["image_position_ids"].tolist()):
        columns = max(x for x, _ in places) // pool + 1
        for (x, y), patch in zip(places, inputs["pixel_values"][image], strict=True):
            if x >= 0:
                token = y // pool * columns + x // pool
                pixels[image, token, y % pool, :, x % pool] = patch.view(side, side, 3)
                positions[image, token] = torch.tensor([x // pool, y // pool])
    inputs["pixel_values"], inputs["image_position_ids"] = pixels.flatten(2), positions


@torch.no_grad()
def answer(model, processor, messages):
    """Each token comes from one pass over all before it, so that no cache has a part in the reference."""
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    if model.config.model_type == "gemma4_unified":
        merge_patches(inputs)
    output = model.generate(
        **inputs,
        max_new_tokens=gemma.REPLY_TOKENS,
        do_sample=False,
        use_cache=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    length = inputs["input_ids"].shape[1]
    best = torch.cat(output.logits).log_softmax(-1).topk(5).values
    content = processor.decode(output.sequences[0, length:])
    assert re.fullmatch(r"([A-Z][a-z]{2})+", content), f"{content!r} is not plain text"
    assert (best[:, 0] - best[:, 1]).min() > 0.01, "rounding could change the greedy token"
    logprobs = [round(value, 5) for value in best.flatten().tolist()]
    return {"prompt_tokens": length, "content": content, "top_logprobs": logprobs}


def main():
    record = {"versions": {name: version(name) for name in ("torch", "transformers", "pillow")}}
    for variant, build in gemma3.BUILDERS.items():
        with tempfile.TemporaryDirectory() as folder:
            loaded = load(build(Path(folder)))
            record[variant] = {name: answer(*loaded, asked) for name, asked in gemma.CONVERSATIONS.items()}
    text = json.dumps(record, indent=1)
    gemma.RECORD.write_text(re.sub(r"\[[^]]*]", lambda row: json.dumps(json.loads(row[0])), text) + "\n")


if __name__ == "__main__":
    main()
