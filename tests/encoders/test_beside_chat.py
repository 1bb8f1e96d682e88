"""Encoders share the thread and the memory with chat models, and with each other's requests."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mlxserve.engine.encode import MAX_TOKENS_IN_A_PASS, EncoderQueue
from mlxserve.engine.pool import ModelPool
from mlxserve.runner.encoders.runner import MlxEncoder
from mlxserve.runner.runner import ModelRunner
from support import encoder_toys
from support.embedding import embed, loaded, recorded_vectors, refusal, vectors
from support.encoder_toys import TEXTS
from support.harness import ANSWER, filler, until, user
from support.memory_watch import as_a_cpu_frees

MANY = TEXTS * 100


@pytest.fixture
def shapes(monkeypatch):
    """The lengths of the texts in each pass."""
    passes, encode = [], MlxEncoder.encode
    monkeypatch.setattr(
        MlxEncoder,
        "encode",
        lambda runner, texts: passes.append([len(t.tokens) for t in texts]) or encode(runner, texts),
    )
    return passes


@pytest.fixture
def gate(monkeypatch):
    """No pass begins until it is set."""
    is_open, begin = threading.Event(), ModelPool.encode_slice
    monkeypatch.setattr(
        ModelPool, "encode_slice", lambda *given: begin(*given) if is_open.wait(0.01) else True
    )
    yield is_open
    is_open.set()


def jobs(server):
    return [job for each in server.daemon.core.pool.ledger.encoders for job in list(each.queue.jobs)]


def test_a_stream_goes_on_while_a_folder_is_indexed(serve, small_toy, encoders, monkeypatch, shapes):
    server = serve(small_toy("plain", "runaway"), models_dir=[encoders], max_concurrency=1)
    turns, execute, advance = [], ModelRunner.execute, EncoderQueue.advance_pass
    monkeypatch.setattr(ModelRunner, "execute", lambda *given: turns.append("chat") or execute(*given))
    monkeypatch.setattr(EncoderQueue, "advance_pass", lambda pool: turns.append("layer") or advance(pool))
    stream, _ = server.start_thinking()
    assert vectors(server, "bert", MANY) == pytest.approx(
        np.tile(recorded_vectors("bert"), (100, 1)), abs=2e-5
    )
    assert len(server.daemon.engine.replies) == 1 and len(loaded(server)) == 2
    stream.close()
    assert list(itertools.pairwise(turns)).count(("layer", "chat")) >= len(shapes) > 5
    assert max(len(lengths) * max(lengths) for lengths in shapes) <= MAX_TOKENS_IN_A_PASS
    assert sum(len(lengths) * max(lengths) for lengths in shapes) < 1.1 * sum(map(sum, shapes))


def test_a_query_does_not_wait_for_a_folder_and_small_requests_share_a_pass(
    serve, small_toy, encoders, shapes, gate
):
    server = serve(small_toy(), models_dir=[encoders])
    with ThreadPoolExecutor(4) as pool:
        folder = pool.submit(embed, server, "bert", [TEXTS[3]] * 200)
        until(lambda: jobs(server))
        queries = [pool.submit(vectors, server, "bert", [TEXTS[1]]) for _ in range(3)]
        until(lambda: len(jobs(server)) == 4)
        gate.set()
        assert len(folder.result()["embeddings"]) == 200
    for query in queries:
        assert query.result()[0] == pytest.approx(recorded_vectors("bert")[1], abs=2e-5)
    assert len(shapes[1]) == 3 and len(shapes) > 5


def test_a_client_that_leaves_stops_its_work(serve, small_toy, encoders, shapes, gate):
    server = serve(small_toy(), models_dir=[encoders], embedding_model="bert")
    with pytest.raises(httpx.TimeoutException):
        server.http.post("/api/embed", json={"input": MANY}, timeout=2)
    until(lambda: not jobs(server) and not server.daemon.engine.pending)
    gate.set()
    embed(server, "bert", "a")
    assert shapes == [[3]]


def test_jobs_count_in_the_queue_and_a_stop_lets_them_finish(serve, small_toy, encoders, gate):
    server = serve(small_toy(), models_dir=[encoders], max_queue=1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(vectors, server, "bert")
        until(lambda: jobs(server))
        assert "--max-queue" in refusal(server, "/api/embed", 429, model="bert", input="a")
        server.daemon.stop()
        until(lambda: server.daemon.engine.health == "stopping")
        gate.set()
        assert waiting.result() == pytest.approx(recorded_vectors("bert"), abs=2e-5)


def test_a_failure_in_a_shared_pass_ends_only_its_own_request(serve, small_toy, encoders, gate, monkeypatch):
    server, encode = serve(small_toy(), models_dir=[encoders]), MlxEncoder.encode

    def failing(runner, texts):
        if any(len(text.tokens) == 4 for text in texts):
            raise RuntimeError("out of luck")
        return (yield from encode(runner, texts))

    monkeypatch.setattr(MlxEncoder, "encode", failing)
    with ThreadPoolExecutor(2) as pool:
        bad = pool.submit(refusal, server, "/api/embed", 500, model="bert", input="a a")
        until(lambda: jobs(server))
        good = pool.submit(vectors, server, "bert", "a")
        until(lambda: len(jobs(server)) == 2)
        gate.set()
        assert "out of luck" in bad.result() and good.result().shape == (1, 64)


@pytest.mark.parametrize("kind", ["bert", "bert_reranker"])
def test_numbers_that_are_not_finite_are_never_sent(serve, small_toy, tmp_path, kind):
    file = encoder_toys.build(tmp_path / "broken", kind) / "model.safetensors"
    weights = load_file(file)
    weights[next(name for name in weights if "position_embeddings" in name)][50] = np.inf
    save_file(weights, file)
    server = serve(small_toy(), models_dir=[tmp_path])
    path = "/v1/rerank" if kind == "bert_reranker" else "/api/embed"
    assert "not finite" in refusal(server, path, 500, input=TEXTS, query="a", documents=TEXTS)
    assert server.http.post(path, json={"input": "a", "query": "a", "documents": ["a"]}).status_code == 200


def test_idle_unloading_frees_encoders_too(serve, small_toy, encoders):
    server = serve(small_toy(), models_dir=[encoders], idle_unload=0.2)
    embed(server, "bert")
    until(lambda: not loaded(server))
    assert vectors(server, "bert") == pytest.approx(recorded_vectors("bert"), abs=2e-5)


def test_an_indexer_at_work_keeps_no_chat_model_loaded(serve, small_toy, encoders):
    server = serve(small_toy(), models_dir=[encoders], idle_unload=2)
    embed(server, "bert", "a")
    server.chat(thinking_budget=0)
    until(lambda: embed(server, "bert", "a") and list(loaded(server)) == ["toy/bert"])


def test_an_encoder_gives_way_to_a_chat_that_needs_its_memory(serve, small_toy, encoders):
    server = serve(small_toy(), models_dir=[encoders], memory_limit="8MB", prewarm=False)
    embed(server, "modernbert")
    assert server.chat(thinking_budget=0, max_tokens=30).content == ANSWER and len(loaded(server)) == 2
    longest = next(
        n for n in range(12_000, 0, -100) if server.post([user(filler(n))], max_tokens=9).is_success
    )
    assert list(loaded(server)) == [server.spec.name]
    with ThreadPoolExecutor(1) as pool:
        indexing = pool.submit(vectors, server, "modernbert", TEXTS * 10)
        until(lambda: jobs(server))
        assert server.post([user(filler(longest, "other"))], max_tokens=9).is_success
        assert indexing.result() == pytest.approx(np.tile(recorded_vectors("modernbert"), (10, 1)), abs=2e-5)


@as_a_cpu_frees
def test_passes_shrink_to_the_memory_and_a_text_that_cannot_fit_is_refused(serve, small_toy, encoders):
    server = serve(small_toy(), models_dir=[encoders], memory_limit="8MB", rerank_model="qwen3_reranker")
    mx.reset_peak_memory()
    before = mx.get_active_memory() - sum(loaded(server).values())
    embed(server, "gemma", [TEXTS[3]] * 40)
    assert mx.get_peak_memory() - before < server.daemon.device.capacity
    assert "Send shorter texts" in refusal(server, "/v1/rerank", query="a", documents=[TEXTS[3]])
    assert server.spec.name in loaded(server)
