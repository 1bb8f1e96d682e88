"""Record what transformers makes of the Gemma 4 toys, for tests that run without PyTorch.

In an environment with torch, Pillow and the project's version of transformers:

    cd tests && python -m support.vision_toys.record_gemma
"""

import json
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import (
    AutoTokenizer,
    Gemma4AudioFeatureExtractor,
    Gemma4ForConditionalGeneration,
    Gemma4ImageProcessorPil,
    Gemma4Processor,
)

from support.vision_toys import gemma


class Processor(Gemma4Processor):
    def check_argument_for_proper_class(self, *_):
        """Do without a video processor, which needs torchvision."""


def load(folder):
    model, report = Gemma4ForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    tokenizer = AutoTokenizer.from_pretrained(folder)
    images = Gemma4ImageProcessorPil.from_pretrained(folder)
    return model, Processor(Gemma4AudioFeatureExtractor(), images, tokenizer, None, tokenizer.chat_template)


@torch.no_grad()
def answer(model, processor, messages):
    """Each token comes from one pass over all before it, so that no cache has a part in the reference."""
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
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
    for variant in gemma.VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            loaded = load(gemma.build(Path(folder), variant))
            record[variant] = {name: answer(*loaded, asked) for name, asked in gemma.CONVERSATIONS.items()}
    text = json.dumps(record, indent=1)
    gemma.RECORD.write_text(re.sub(r"\[[^]]*]", lambda row: json.dumps(json.loads(row[0])), text) + "\n")


if __name__ == "__main__":
    main()
