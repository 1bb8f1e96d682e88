"""Each family gives what sentence-transformers and transformers give, as encoder_toys/record.py recorded."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from support import encoder_toys
from support.embedding import RECORDED, edit_json, embed, loaded, recorded_vectors, rerank, scores, vectors
from support.encoder_toys import EMBEDDERS, LONG_QUERY, RERANKERS, TEXTS
from support.harness import until


@pytest.fixture
def server(shared, small_toy, encoders):
    return shared(small_toy(), models_dir=[encoders], rerank_model="qwen3_reranker")


@pytest.mark.parametrize("kind", EMBEDDERS)
def test_vectors(server, kind):
    reply = embed(server, kind)
    assert reply["prompt_eval_count"] == sum(RECORDED[kind]["tokens"])
    assert np.array(reply["embeddings"]) == pytest.approx(recorded_vectors(kind), abs=2e-5)


@pytest.mark.parametrize("kind", EMBEDDERS)
def test_even_much_padding_changes_nothing(server, kind, monkeypatch):
    monkeypatch.setattr("mlxserve.engine.encode._FREE_PADDING", 1000)
    assert vectors(server, kind) == pytest.approx(recorded_vectors(kind), abs=2e-5)


@pytest.mark.parametrize("kind", RERANKERS)
def test_scores(server, kind):
    reply, recorded = rerank(server, kind), RECORDED[kind]
    assert reply["usage"]["total_tokens"] == sum(recorded["tokens"])
    assert scores(reply) == pytest.approx(recorded["scores"], abs=2e-5)
    if kind != "qwen3_reranker":
        assert scores(rerank(server, kind, LONG_QUERY)) == pytest.approx(
            recorded["long_query_scores"], abs=2e-5
        )


def test_a_special_token_in_a_text_is_text(server):
    typed, spaced = (embed(server, "bert", [text]) for text in ("[SEP]", "[ SEP ]"))
    assert typed["embeddings"] == spaced["embeddings"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_close(serve, small_toy, encoders, dtype):
    server = serve(small_toy(), models_dir=[encoders], dtype=dtype)
    for kind in EMBEDDERS:
        assert (vectors(server, kind) * recorded_vectors(kind)).sum(axis=1).min() > 0.99, kind


def save_quantised(folder, weights):
    for name in [name for name, tensor in weights.items() if tensor.ndim == 2 and tensor.shape[1] % 32 == 0]:
        parts = (name, name.replace(".weight", ".scales"), name.replace(".weight", ".biases"))
        weights |= zip(parts, mx.quantize(weights[name], group_size=32, bits=8), strict=True)
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


def test_mpnet_and_nomic_can_be_quantised(serve, small_toy, tmp_path):
    server = serve(small_toy(), models_dir=[tmp_path])
    for kind in ("mpnet", "nomic"):
        folder = encoder_toys.build(tmp_path / kind, kind)
        save_quantised(folder, mx.load(str(folder / "model.safetensors")))
        assert (vectors(server, kind) * recorded_vectors(kind)).sum(axis=1).min() > 0.999


def test_a_quantised_conversion_has_its_dense_layers_inside(serve, small_toy, tmp_path):
    folder = encoder_toys.build(tmp_path / "converted", "gemma")
    weights = {f"model.{name}": tensor for name, tensor in mx.load(str(folder / "model.safetensors")).items()}
    for number, dense in enumerate(sorted(folder.glob("*_Dense"))):
        weights[f"dense.{number}.weight"] = mx.load(str(dense / "model.safetensors"))["linear.weight"]
    save_quantised(folder, weights)
    for part in folder.glob("[0-9]_*"):
        shutil.rmtree(part)
    found = vectors(serve(small_toy(), embedding_model=str(folder)), "default")
    assert (found * recorded_vectors("gemma")).sum(axis=1).min() > 0.999


def test_the_newer_form_of_a_pooling_file(serve, small_toy, tmp_path):
    folder = encoder_toys.build(tmp_path / "newer", "bert")
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "cls"}))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=None)
    edit_json(folder / "tokenizer_config.json", model_max_length=96)
    server = serve(small_toy(), embedding_model=str(folder))
    assert vectors(server, "default", TEXTS) == pytest.approx(recorded_vectors("bert"), abs=2e-5)


def test_a_section_says_what_a_conversions_files_do_not(serve, small_toy, tmp_path):
    shutil.rmtree(encoder_toys.build(tmp_path / "bge", "bert") / "1_Pooling")
    encoder_toys.build(tmp_path / "ranker", "qwen3_reranker")
    server = serve(
        small_toy(),
        models_dir=[tmp_path],
        per_model={"bge": {"pooling": "cls"}, "ranker": {"task": "rerank"}},
    )
    assert vectors(server, "bge") == pytest.approx(recorded_vectors("bert"), abs=2e-5)
    assert scores(rerank(server, "ranker")) == pytest.approx(RECORDED["qwen3_reranker"]["scores"], abs=2e-5)
    assert len(server.http.get("/v1/models").json()["data"]) == 1


def test_changed_files_count_from_the_next_load_and_a_default_prompt_is_written(serve, small_toy, tmp_path):
    folder = encoder_toys.build(tmp_path / "gemma", "gemma")
    server = serve(small_toy(), models_dir=[tmp_path])
    typed = vectors(server, "gemma", ["query: bees"], keep_alive=0)
    until(lambda: "gemma" not in loaded(server))
    edit_json(folder / "config_sentence_transformers.json", default_prompt_name="query")
    assert vectors(server, "gemma", ["bees"]) == pytest.approx(typed, abs=1e-6)
