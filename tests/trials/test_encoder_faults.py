"""Embedding and reranking under generated bad input, damaged model files and errors from MLX."""

import math
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.damage import damage
from support.embedding import RECORDED, SHORT, edit_json, recorded_vectors, rerank, scores, vectors
from support.encoder_toys import EMBEDDERS, QUERY, RERANKERS
from support.generated import NASTY, SEED, assert_survives_mutations, encoder_routes
from support.harness import ANSWER, filler, trial_size, user
from support.injected import assert_survives_mlx_errors, numbers_in, scored_chat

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
    monkeypatch.setattr("mlxserve.server.encoder_frontend.MAX_TOKENS_TO_ENCODE", 30_000)  # to save time
    routes, nasty = encoder_routes(f"toy/{embedder}", f"toy/{reranker}"), NASTY + 3 * ODD_TEXTS + OTHER_MODELS
    assert_survives_mutations(server, routes, trial_size(40, 200), nasty)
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
    assert_survives_mlx_errors(server, reference, requests_for, trial_size(2, 20))


@pytest.fixture
def beside_damaged(serve, small_toy, encoders, tmp_path):
    """A server that also finds the models in `tmp_path`."""
    server = serve(small_toy(), models_dir=[encoders, tmp_path])
    server.http.headers["Connection"] = "close"  # the server drops it after an error that nothing caught
    return server


def problems_with(server, name, kind):
    """A damaged encoder must give finite numbers or an error that names it, and harm no other request."""
    path = "/api/embed" if kind in EMBEDDERS else "/v1/rerank"
    body = {"input": SHORT, "query": QUERY, "documents": SHORT}
    response = server.http.post(path, json=body | {"model": name})
    is_sound = np.isfinite(numbers_in(response)).all() if response.is_success else name in response.text
    others = [server.http.get(each) for each in ("/v1/models?task=all", "/api/tags?task=all", "/api/ps")]
    others.append(server.http.post(path, json=body))  # the search for a default reads every encoder
    failed = [*([] if is_sound else [response]), *(other for other in others if other.is_server_error)]
    return [f"{each.url.path}: {each.text[:200]}" for each in failed]


def test_a_damaged_encoder_is_named_and_harms_no_other_model(beside_damaged, encoders, tmp_path):
    chance, problems = random.Random(SEED), []
    for number in range(trial_size(4, 150)):
        kind, name = chance.choice([*EMBEDDERS, *RERANKERS]), f"damaged/{number}"
        folder = shutil.copytree(encoders / "toy" / kind, tmp_path / name)
        files = [*sorted(folder.rglob("*.*")), *[folder / "config.json"] * 3]
        change = damage(chance.choice(files), chance)
        problems += [f"{kind}, {change}: {each}" for each in problems_with(beside_damaged, name, kind)]
        shutil.rmtree(folder)
    assert not problems, "\n".join(problems)
    assert_answers_correctly(beside_damaged)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", {"max_position_embeddings": math.nan}),
        ("config.json", {"auto_map": 3}),
        ("config.json", {"num_attention_heads": -1}),
        ("tokenizer_config.json", {"model_max_length": math.nan}),
        ("2_Dense/model.safetensors", {"linear.weight": np.array(1, np.float32)}),
    ],
    ids=["positions", "auto_map", "heads", "length", "dense"],
)
def test_rare_damage_to_an_encoder_is_named_too(beside_damaged, encoders, tmp_path, file, change):
    folder = shutil.copytree(encoders / "toy" / "bert_dense", tmp_path / "damaged" / "one")
    (folder / "sentence_bert_config.json").unlink()  # its length would come before the tokenizer's
    if file.endswith(".json"):
        edit_json(folder / file, **change)
    else:
        save_file(change, folder / file)
    assert not problems_with(beside_damaged, "damaged/one", "bert_dense")
