"""The routes, as their own clients call them, and what they refuse."""

import numpy as np
import ollama
import openai
import pytest

from mlxserve.core.limits import MAX_TEXTS
from support.embedding import RECORDED, SHORT, embed, loaded, recorded_vectors, refusal, rerank, vectors
from support.encoder_toys import QUERY, TEXTS
from support.harness import until

LONG = TEXTS[3]


@pytest.fixture
def server(shared, small_toy, encoders):
    return shared(small_toy(), models_dir=[encoders], embedding_model="bert", rerank_model="bert_reranker")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_client(server, fields):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="text-embedding-3-small", input=SHORT, **fields)
        [narrow] = client.embeddings.create(model="bert", input=SHORT[0], dimensions=8, **fields).data
    assert (reply.model, reply.usage.prompt_tokens) == ("toy/bert", sum(RECORDED["bert"]["tokens"][:3]))
    assert [entry.index for entry in reply.data] == [0, 1, 2]
    expected = recorded_vectors("bert", 3)
    assert np.array([entry.embedding for entry in reply.data]) == pytest.approx(expected, abs=2e-5)
    assert narrow.embedding == pytest.approx(expected[0, :8] / np.linalg.norm(expected[0, :8]), abs=1e-4)


def test_ollamas_client(server):
    client, expected = ollama.Client(server.url), recorded_vectors("bert")
    reply = client.embed("bert:latest", LONG)
    assert reply.model == "toy/bert" and reply.total_duration > reply.load_duration > 0
    assert reply.embeddings[0] == pytest.approx(expected[3], abs=2e-5)
    assert client.embeddings("bert", TEXTS[1]).embedding == pytest.approx(expected[1], abs=2e-5)
    assert [len(client.embed("bert", "a", dimensions=size).embeddings[0]) for size in (8, 999)] == [8, 64]
    assert client.show("bert").capabilities == ["embedding"]


def test_ollamas_empty_input_loads_and_keep_alive_unloads(server):
    assert embed(server, "gemma", [], dimensions=8)["embeddings"] == []
    assert "toy/gemma" in loaded(server)
    assert server.http.post("/api/embeddings", json={"model": "gemma"}).json()["embedding"] == []
    assert vectors(server, "gemma", keep_alive=0) == pytest.approx(recorded_vectors("gemma"), abs=2e-5)
    until(lambda: "toy/gemma" not in loaded(server))


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_the_best_documents_come_first(server, path):
    documents = [{"text": text} if index % 2 else text for index, text in enumerate(TEXTS)]
    body = {
        "model": "rerank-v3.5",
        "query": QUERY,
        "documents": documents,
        "top_n": 3,
        "return_documents": True,
    }
    reply = server.http.post(path, json=body).json()
    best = np.argsort(RECORDED["bert_reranker"]["scores"])[::-1][:3].tolist()
    assert reply["model"] == "toy/bert_reranker"
    assert [(each["index"], each["document"]) for each in reply["results"]] == [
        (index, {"text": TEXTS[index]}) for index in best
    ]


def test_documents_are_returned_only_when_asked_for(server):
    results = rerank(server, None, documents=["", "a"], top_n=9)["results"]
    assert [set(result) for result in results] == [{"index", "relevance_score"}] * 2


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {}, "input: Field required"),
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {"input": ""}, "input is empty"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input[1] is an empty string"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1]"),
        ("/v1/embeddings", {"input": [1, 2]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": ["a"] * (MAX_TEXTS + 1)}, "in several requests"),
        ("/v1/embeddings", {"input": ["a", LONG]}, "input[1] is too long: the maximum context length"),
        ("/v1/embeddings", {"input": " " * 5000 + "a"}, "input is too long"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "at most 64"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/api/embed", {"input": LONG, "truncate": False}, "input is too long"),
        ("/api/embed", {"input": [[1]]}, "Send text"),
        ("/api/embeddings", {"prompt": LONG}, "prompt is too long"),
        ("/v1/rerank", {"query": " ", "documents": ["a"]}, "query is empty"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents is empty"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "a"}]}, "documents[0]: A document is"),
        ("/v1/rerank", {"query": "a", "documents": ["a"] * (MAX_TEXTS + 1)}, "in several requests"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(server, path, body, cause):
    assert cause in refusal(server, path, **body)


def test_a_text_of_exactly_the_models_length_passes(server):
    assert embed(server, "bert", "a " * 94, truncate=False)["prompt_eval_count"] == 96
    assert "96 tokens" in refusal(server, "/api/embed", input="a " * 95, truncate=False)


def test_the_tokens_of_one_request_are_limited(server, monkeypatch):
    monkeypatch.setattr("mlxserve.server.encoder_frontend.MAX_TOKENS_TO_ENCODE", 200)
    assert "documents has over 200" in refusal(server, "/v1/rerank", query=LONG, documents=["a"] * 3)


def test_the_log_and_the_metrics_count_but_hold_no_text(server, caplog):
    caplog.set_level("INFO", "mlxserve")
    count = embed(server, "xlm_roberta", ["a secret"])["prompt_eval_count"]
    assert f"texts 1, tokens {count}" in caplog.text and "secret" not in caplog.text
    assert f'{{kind="encoded",model="toy/xlm_roberta"}} {count}' in server.http.get("/metrics").text


def test_the_log_says_how_many_texts_were_cut(server, caplog):
    embed(server, "bert", ["short", LONG, LONG])
    assert "2 of 3 texts are cut to 96 tokens" in caplog.text
    request = {"model": "bert_reranker", "query": "a", "documents": ["short", LONG]}
    server.http.post("/v1/rerank", json=request | {"max_tokens_per_doc": 9}).raise_for_status()
    assert "of 2 texts" not in caplog.text
    server.http.post("/v1/rerank", json=request).raise_for_status()
    assert "1 of 2 texts are cut to 96 tokens" in caplog.text


def test_a_document_is_read_up_to_max_tokens_per_doc_and_a_top_n_of_0_is_all(server):
    results = rerank(server, None, documents=["a a", "a a " + LONG], max_tokens_per_doc=2, top_n=0)["results"]
    first, second = (result["relevance_score"] for result in results)
    assert first == pytest.approx(second, abs=1e-6)
