"""Write a toy's weights, config and tokenizer."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np

from support import toys
from support.drafter_toys.wiring import MASK, Weights


def _stored(weight: np.ndarray) -> mx.array:
    return mx.array(np.ascontiguousarray(weight, np.int64 if weight.dtype.kind == "i" else np.float32))


def save(file: Path, weights: Weights, framework: str, bits: int | None = None) -> None:
    arrays = {name: _stored(weight) for name, weight in weights.items()}
    for name in [name for name, array in arrays.items() if bits and array.ndim > 1]:
        parts = mx.quantize(arrays[name], group_size=64, bits=bits)
        names = [name.removesuffix("weight") + part for part in ("weight", "scales", "biases")]
        arrays.update(zip(names, parts, strict=True))
    file.parent.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(file), arrays, {"format": framework})


def save_shards(folder: Path, shards: list[Weights], framework: str) -> None:
    files = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save(folder / file, shard, framework)
        files |= dict.fromkeys(shard, file)
    save_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def save_json(file: Path, value: object) -> None:
    file.write_text(json.dumps(value, indent=1))


def save_text_files(folder: Path, template: str) -> None:
    """For this model type transformers rebuilds the tokenizer from its merges, so it is given some."""
    toys.build(folder, template=template)
    (folder / "model.safetensors").unlink()
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added, vocab = tokenizer["added_tokens"], tokenizer["model"]["vocab"]
    added.append(
        {**added[-1], "id": vocab.pop(toys._printable(toys.HEADER)), "content": toys.HEADER.decode()}
    )
    added.append({**added[0], "id": len(vocab) + len(added), "content": "<|endoftext|>"})
    added.sort(key=lambda token: token["id"])
    vocab |= {token["content"]: token["id"] for token in added}
    merges = {}
    words = [
        piece for piece in [*toys.REASONING, *toys._WORDS, *toys.ANSWER, b".\n", b"\n\n"] if len(piece) > 1
    ]
    for word in map(toys._printable, words):
        for end in range(2, len(word) + 1):
            merges[word[: end - 1], word[end - 1]] = vocab.setdefault(word[:end], len(vocab))
    assert len(vocab) < MASK
    tokenizer["model"]["merges"] = list(merges)
    save_json(folder / "tokenizer.json", tokenizer)
