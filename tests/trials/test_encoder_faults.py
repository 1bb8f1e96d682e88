"""Embedding and reranking under generated bad input, damaged model files and errors from MLX."""

import random
import shutil

import numpy as np
import pytest

from damage import damage
from encoder_toys import EMBEDDERS, QUERY, RERANKERS
from encoding import RECORDED, SHORT, recorded_vectors, rerank, scores, vectors
from generated import NASTY, SEED, assert_survives_mutations, encoder_routes
from harness import ANSWER, filler, trial_size, user
from injected import assert_survives_mlx_errors, numbers_in, scored_chat

PAIRS = [
    ("bert_dense", "qwen3_reranker"),
    ("qwen3", "bert_reranker"),
    ("xlm_roberta", "xlm_roberta_reranker"),
    ("gemma", "modernbert_reranker"),
]
ODD_TEXTS = ["[SEP]", "</s>", "\u200b", "\u0301" * 99, "İ" * 99, "\n" * 999, "a " * 999, "{}", "{0}", "0s"]
OTHER_MODELS = ["default", "toy/qwen3", "toy/bert_reranker", "toy/", "bert:latest"]
# Qwen's reranker looks like a chat model until the settings name it.
DEFAULTS = {"embedding_model": "bert", "rerank_model": "qwen3_reranker"}


@pytest.fixture
def server(shared, small_toy, encoders):
    return shared(small_toy(), models_dir=[encoders], **DEFAULTS)


def assert_answers_correctly(server):
    assert vectors(server, "toy/bert", SHORT) == pytest.approx(recorded_vectors("bert", 3), abs=2e-5)
    expected = RECORDED["bert_reranker"]["scores"]
    assert scores(rerank(server, "toy/bert_reranker")) == pytest.approx(expected, abs=1e-4)
    assert server.chat(thinking_budget=0).content == ANSWER


@pytest.mark.parametrize(("embedder", "reranker"), trial_size(PAIRS[:1], PAIRS))
def test_no_request_to_an_encoder_gets_a_5xx(server, monkeypatch, embedder, reranker):
    monkeypatch.setattr("mlxserve.server.encoders.frontend.MAX_TOKENS_TO_ENCODE", 30_000)  # to save time
    routes, nasty = encoder_routes(f"toy/{embedder}", f"toy/{reranker}"), NASTY + 3 * ODD_TEXTS + OTHER_MODELS
    assert_survives_mutations(server, routes, trial_size(40, 300), nasty)
    assert_answers_correctly(server)


def test_an_error_from_mlx_among_encoders_fails_one_request_at_most(server, serve, small_toy, encoders):
    def requests_for(number):
        return [
            ("/api/embed", {"model": "toy/bert", "input": SHORT}),
            ("/api/embed", {"model": "toy/bert", "input": SHORT[::-1], "keep_alive": 0}),
            ("/v1/rerank", {"model": "toy/bert_reranker", "query": QUERY, "documents": SHORT}),
            scored_chat([user(filler(30, str(number)))], max_tokens=2),
        ]

    reference = serve(small_toy(), models_dir=[encoders], cache_size=0, speculate="off")
    assert_survives_mlx_errors(server, reference, requests_for, trial_size(2, 25))


def test_a_damaged_encoder_is_named_and_harms_no_other_model(serve, small_toy, encoders, tmp_path):
    server = serve(small_toy(), models_dir=[encoders, tmp_path / "models"])
    chance, problems = random.Random(SEED), []
    for number in range(trial_size(6, 200)):
        kind, name = chance.choice([*EMBEDDERS, *RERANKERS]), f"damaged/{number}"
        folder = shutil.copytree(encoders / "toy" / kind, tmp_path / "models" / name)
        files = [*sorted(folder.rglob("*.*")), *[folder / "config.json"] * 3]
        change = f"{kind}, {damage(chance.choice(files), chance)}"
        body = {"model": name, "input": SHORT, "query": QUERY, "documents": SHORT}
        response = server.http.post("/api/embed" if kind in EMBEDDERS else "/v1/rerank", json=body)
        if response.status_code == 200:
            assert np.isfinite(numbers_in(response)).all(), change
        elif name not in response.text:
            problems.append(f"{change}: {response.text}")
        for path in ("/v1/models?task=all", "/api/tags?task=all", "/api/ps"):
            if (listing := server.http.get(path)).status_code != 200:
                problems.append(f"{change}, {path}: {listing.text}")
        shutil.rmtree(folder)
    assert not problems, "\n".join(problems)
    assert_answers_correctly(server)
