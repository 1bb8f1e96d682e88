"""Texts of mixed length through HTTP, against mlx-vlm's own loop over batches in their given order."""

import itertools
import random
import time
from collections.abc import Callable

import mlx.core as mx
from transformers import AutoTokenizer

from mlxserve.cli.bench.race import US, compare
from mlxserve.cli.bench.works import PASSAGE
from mlxserve.cli.client import Client
from mlxserve.core.request import Json
from mlxserve.engine.encode import EncoderModel
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models.spec import ModelSpec
from mlxserve.runner.encoders.runner import MlxEncoder

NUM_TEXTS = 1000
_BATCH_SIZE = 32
_FEWEST_WORDS, _MOST_WORDS = 4, 180

_Embed = Callable[[list[str]], object]


def race_embedding(client: Client, spec: ModelSpec, rounds: int) -> list[Json]:
    """The two take turns, so that a busy moment hurts both alike."""
    contenders: dict[str, _Embed] = {
        US: lambda texts: client.call("/api/embed", {"model": spec.name, "input": texts}),
        "library loop": _library_loop(spec),
    }
    texts = _mixed_texts()
    for embed in contenders.values():  # to load and warm up
        embed(texts[:_BATCH_SIZE])
    rates: dict[str, list[float]] = {who: [] for who in contenders}
    for _, (who, embed) in itertools.product(range(rounds), contenders.items()):
        began = time.perf_counter()
        embed(texts)
        rates[who].append(len(texts) / (time.perf_counter() - began))
    return [row | {"model": spec.name} for row in compare("embed", "texts/s", rates, {})]


def _mixed_texts() -> list[str]:
    """From headings to long paragraphs, with each length as likely as any other."""
    chance, words = random.Random(0), PASSAGE.split()
    lengths = [chance.randint(_FEWEST_WORDS, _MOST_WORDS) for _ in range(NUM_TEXTS)]
    return [" ".join(chance.choices(words, k=length)) for length in lengths]


def _library_loop(spec: ModelSpec) -> _Embed:
    """In the same precision as the server's, and with the same cut."""
    from mlx_vlm.embedding_loader import load_embedding_model

    assert spec.encoder
    folder = spec.checkpoint.folder
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    try:
        model = load_embedding_model(folder)
    except Exception as error:
        raise MlxserveError(
            f"mlx-vlm cannot load {spec.name} to compare with: {first_line(error)}"
        ) from error
    model.set_dtype(MlxEncoder(EncoderModel(spec, spec.checkpoint.files, spec.encoder)).dtype)

    def embed(texts: list[str]) -> None:
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = tokenizer(
                texts[start : start + _BATCH_SIZE],
                padding=True,
                truncation=True,
                max_length=spec.context_length,
            )
            model(mx.array(batch["input_ids"]), mx.array(batch["attention_mask"])).text_embeds.tolist()

    return embed
