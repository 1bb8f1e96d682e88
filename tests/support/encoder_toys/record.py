"""Record what sentence-transformers and transformers make of the toys, for tests that run without PyTorch.

In an environment with torch, sentence-transformers and the project's version of transformers:

    cd tests && python -m support.encoder_toys.record
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from support.encoder_toys import EMBEDDERS, LONG_QUERY, QUERY, RECORD, RERANKERS, TEXTS, build
from support.encoder_toys.networks import nomic_v5_keys

EXACT = {"dtype": torch.float32, "attn_implementation": "eager"}

# The prompt that Qwen3-Reranker was trained with.
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def load(auto, folder):
    model, report = auto.from_pretrained(folder, output_loading_info=True, trust_remote_code=False, **EXACT)
    assert not any(report.values()), report
    return model


def rounded(values):
    return [round(value, 6) for value in values.tolist()]


def scores(logits):
    values = logits.sigmoid()
    assert values.min() > 0.02 and values.max() < 0.98, f"{values} would hide an error in the logits"
    assert values.sort().values.diff().min() > 2e-4, f"rounding could change the order of {values}"
    return rounded(values)


def embed(folder):
    config, batch_size = json.loads((folder / "config.json").read_text()), len(TEXTS)
    if factor := config.get("rotary_scaling_factor"):
        # transformers reads only the newer keys, and scales a whole batch by its longest text.
        config, batch_size = config | nomic_v5_keys(rope_type="dynamic", factor=float(factor)), 1
        (folder / "config.json").write_text(json.dumps(config))
    # sentence-transformers only warns of tensors that do not fit.
    load(AutoModel, folder)
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs=dict(EXACT))
    vectors = model.encode(TEXTS, batch_size=batch_size, normalize_embeddings=True)
    return {
        "tokens": model.preprocess(TEXTS)["attention_mask"].sum(1).tolist(),
        "vectors": list(map(rounded, vectors)),
    }


def classify(folder):
    model = load(AutoModelForSequenceClassification, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    short, long = (
        tokenizer([query] * len(TEXTS), TEXTS, truncation="longest_first", padding=True, return_tensors="pt")
        for query in (QUERY, LONG_QUERY)
    )
    return {
        "tokens": short["attention_mask"].sum(1).tolist(),
        "scores": scores(model(**short).logits[:, 0]),
        "long_query_scores": scores(model(**long).logits[:, 0]),
    }


def judge(folder):
    model = load(AutoModelForCausalLM, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    counts, margins = [], []
    for text in TEXTS:
        parts = PREFIX, f"<Instruct>: {INSTRUCTION}\n<Query>: {QUERY}\n<Document>: {text}", SUFFIX
        ids = [token for part in parts for token in tokenizer.encode(part, add_special_tokens=False)]
        assert len(ids) < model.config.max_position_embeddings
        logits = model(torch.tensor([ids])).logits[0, -1]
        counts.append(len(ids))
        margins.append(logits[yes] - logits[no])
    return {"tokens": counts, "scores": scores(torch.stack(margins))}


@torch.no_grad()
def main():
    libraries = ("torch", "transformers", "sentence-transformers", "tokenizers")
    record = {"versions": {name: version(name) for name in libraries}}
    for kind in (*EMBEDDERS, *RERANKERS):
        run = embed if kind in EMBEDDERS else judge if kind == "qwen3_reranker" else classify
        with tempfile.TemporaryDirectory() as folder:
            record[kind] = run(build(Path(folder), kind))
    lines = (f'"{name}":{json.dumps(entry, separators=(",", ":"))}' for name, entry in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
