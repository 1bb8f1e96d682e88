"""Which model a request means, where encoders are listed, and which of them are refused."""

import json
import shutil

import httpx
import pytest

from mlxserve.errors import MlxserveError
from mlxserve.system import extras
from support import encoder_toys
from support.embedding import edit_json, embed, loaded, refusal, rerank
from support.harness import ANSWER, QUESTION


@pytest.fixture
def server(shared, small_toy, encoders):
    return shared(small_toy(), models_dir=[encoders])


def test_only_a_list_that_can_show_capabilities_has_encoders(server):
    def names(path, key, field):
        return [entry[field] for entry in server.http.get(path).json()[key]]

    # Nothing in the files of Qwen's reranker tells it from a chat model.
    chat = [server.spec.name, "toy/qwen3_reranker"]
    assert names("/v1/models", "data", "id") == chat
    tags = dict(
        zip(names("/api/tags", "models", "name"), names("/api/tags", "models", "capabilities"), strict=True)
    )
    assert (tags["toy/bert"], tags["toy/bert_reranker"]) == (["embedding"], ["rerank"])
    assert sorted(set(names("/v1/models?task=all", "data", "task"))) == ["chat", "embedding", "rerank"]
    entry = server.http.get("/v1/models/bert").json()
    assert (entry["id"], entry["task"], entry["context_length"]) == ("toy/bert", "embedding", 96)


def test_a_model_on_the_wrong_route_is_told_what_it_is_for(server):
    for name in ("bert", "toy/qwen3"):
        assert "/v1/embeddings" in refusal(server, "/v1/chat/completions", model=name, messages=QUESTION)
    assert "/v1/rerank" in refusal(server, "/api/chat", model="bert_reranker", messages=QUESTION)
    assert "/v1/rerank" in refusal(server, "/v1/embeddings", model="bert_reranker", input="a")
    assert "/api/embed" in refusal(server, "/v1/rerank", model="bert", query="a", documents=["a"])
    assert "It is a chat model" in refusal(server, "/api/embed", model=server.spec.name, input="a")
    assert "--rerank-model" in refusal(
        server, "/v1/rerank", model="qwen3_reranker", query="a", documents=["a"]
    )


def test_only_a_stand_in_means_a_sole_model_and_never_one_of_several(serve, small_toy, tmp_path):
    server, hosted = serve(small_toy(), models_dir=[root := tmp_path / "models"]), "text-embedding-3-small"
    assert "mlxserve pull sentence-transformers/" in refusal(
        server, "/api/embed", 404, model=hosted, input="a"
    )
    encoder_toys.build(root / "first", "bert")
    shutil.rmtree(encoder_toys.build(root / "incomplete", "bert") / "1_Pooling")
    edit_json(
        encoder_toys.build(root / "odd", "xlm_roberta") / "config.json", pad_token_id=None, eos_token_id="2"
    )
    encoder_toys.build(root / "ranker", "bert_reranker")
    assert (embed(server, hosted, "a")["model"], rerank(server, "rerank-v3.5")["model"]) == (
        "first",
        "ranker",
    )
    assert "There is: first" in refusal(server, "/api/embed", 404, model="nomic-embed-text", input="a")
    encoder_toys.build(root / "second", "gemma")
    assert "first or second" in refusal(server, "/api/embed", model=hosted, input="a")


def test_a_short_name_that_two_share_is_refused_unless_one_is_the_default(serve, small_toy, tmp_path):
    for publisher in "ab":
        encoder_toys.build(tmp_path / publisher / "twin", "bert")
    server = serve(small_toy(), models_dir=[tmp_path], embedding_model="b/twin")
    assert embed(server, "twin", "a")["model"] == "b/twin"
    server = serve(small_toy(), models_dir=[tmp_path])
    assert "Give the whole name" in refusal(server, "/api/embed", model="twin", input="a")


def test_ollamas_name_finds_nomic_embed_text(serve, small_toy, tmp_path):
    encoder_toys.build(tmp_path / "nomic-ai/nomic-embed-text-v1.5", "nomic_v5")
    encoder_toys.build(tmp_path / "other", "bert")
    server = serve(small_toy(), models_dir=[tmp_path])
    for name in ("nomic-embed-text", "nomic-embed-text:latest", "nomic-embed-text:v1.5"):
        assert embed(server, name, "a")["model"] == "nomic-ai/nomic-embed-text-v1.5"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prenorm": True}, "prenorm is True"),
        ({"activation_function": "gelu"}, "activation_function is 'gelu'"),
        ({"rotary_emb_fraction": 0.5}, "rotary_emb_fraction is 0.5"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type is 'yarn'"),
        ({"n_head": "4"}, "n_head is '4'"),
    ],
)
def test_another_variant_of_nomic_is_refused_by_its_key(shared, small_toy, odd_models, changes, cause):
    shutil.rmtree(odd_models / "odd", ignore_errors=True)
    edit_json(encoder_toys.build(odd_models / "odd", "nomic") / "config.json", **changes)
    assert cause in refusal(
        shared(small_toy(), models_dir=[odd_models]), "/api/embed", model="odd", input="a"
    )


def test_an_alias_names_an_encoder(serve, small_toy, encoders):
    server = serve(
        small_toy(), models_dir=[encoders], per_model={"toy/gemma": {"aliases": ["nomic-embed-text"]}}
    )
    assert embed(server, "nomic-embed-text:latest", "a")["model"] == "toy/gemma"


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"model_type": "distilbert"}, "its type is distilbert"),
        ("config.json", {"model_type": "nomic_bert", "moe_every_n_layers": 2}, "nomic-embed-text-v2-moe"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "mean_tokens and max_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "ReLU"),
        ("2_Dense/config.json", {"use_residual": True}, "residual"),
        ("1_Pooling/config.json", None, "lacks 1_Pooling/config.json"),
        ("2_Dense/model.safetensors", None, "lacks 2_Dense/model.safetensors"),
    ],
)
def test_what_would_give_wrong_vectors_is_refused_by_name(
    shared, small_toy, odd_models, file, changes, cause
):
    shutil.rmtree(odd_models / "odd", ignore_errors=True)
    path = encoder_toys.build(odd_models / "odd", "bert_dense") / file
    edit_json(path, **changes) if changes else path.unlink()
    message = refusal(shared(small_toy(), models_dir=[odd_models]), "/api/embed", model="odd", input="a")
    assert message.startswith("odd ") and cause in message and "mlxserve pull" in message


def test_a_pooling_that_nothing_states_is_not_guessed(shared, small_toy, odd_models):
    shutil.rmtree(odd_models / "odd", ignore_errors=True)
    folder = encoder_toys.build(odd_models / "odd", "bert")
    shutil.rmtree(folder / "1_Pooling")
    (folder / "modules.json").unlink()
    server = shared(small_toy(), models_dir=[odd_models])
    assert 'pooling = "cls" or "mean"' in refusal(server, "/api/embed", model="odd", input="a")


@pytest.mark.parametrize("content", ["", "[7]"])
@pytest.mark.parametrize(
    "file",
    [
        "config_sentence_transformers.json",
        "modules.json",
        "sentence_bert_config.json",
        "tokenizer_config.json",
        "1_Pooling/config.json",
        "2_Dense/config.json",
    ],
)
def test_a_damaged_config_file_is_refused_by_name(shared, small_toy, odd_models, file, content):
    shutil.rmtree(odd_models / "odd", ignore_errors=True)
    path = encoder_toys.build(odd_models / "odd", "bert_dense") / file
    path.write_text(content)
    server = shared(small_toy(), models_dir=[odd_models])
    assert str(path) in refusal(server, "/api/embed", model="odd", input="a")
    assert refusal(server, "/v1/chat/completions", model="odd", messages=QUESTION)
    assert server.http.get("/v1/models?task=all").status_code == 200


@pytest.fixture(scope="module")
def odd_models(tmp_path_factory):
    return tmp_path_factory.mktemp("odd")


def test_a_wrong_default_stops_the_start(serve, small_toy, encoders):
    with pytest.raises(MlxserveError, match=r"not a chat model. It is an embedding model.*--embedding-model"):
        serve(encoders / "toy/qwen3")
    with pytest.raises(MlxserveError, match="--rerank-model: bert is an embedding model"):
        serve(small_toy(), rerank_model=str(encoders / "toy/bert"))


def test_without_the_extra_the_refusal_names_the_command(serve, small_toy, encoders, monkeypatch):
    monkeypatch.setattr(extras, "MLX_VLM_VERSION", "0.0")
    server = serve(small_toy(), models_dir=[encoders])
    assert "install mlx-vlm==" in refusal(server, "/api/embed", model="bert", input="a")
    assert server.chat(thinking_budget=0).content == ANSWER


def test_the_commands_treat_encoders_like_any_model(server, cli):
    port = ["--port", httpx.URL(server.url).port]
    assert cli("load", "bert_reranker", *port).stdout == "toy/bert_reranker is loaded.\n"
    listed = {entry["name"]: entry for entry in json.loads(cli("list", "--json", *port).stdout)}
    assert (listed["toy/bert_reranker"]["capabilities"], listed["toy/bert_reranker"]["loaded"]) == (
        ["rerank"],
        True,
    )
    assert listed["toy/gemma"]["capabilities"] == ["embedding"]
    assert "toy/bert_reranker" in [entry["name"] for entry in server.http.get("/api/ps").json()["models"]]
    assert cli("unload", "bert_reranker", *port).stdout == "toy/bert_reranker is unloaded.\n"
    assert list(loaded(server)) == [server.spec.name]


def test_inspect(cli, encoders):
    report = json.loads(cli("inspect", encoders / "toy/bert_dense", "--json").stdout)
    facts = [report[key] for key in ("task", "pooling", "dimensions", "context_length")]
    assert facts == ["embedding", "mean", 32, 96]
    assert "a reranking model, for /v1/rerank" in cli("inspect", encoders / "toy/bert_reranker").stdout


def test_the_benchmark_compares_with_the_librarys_loop(cli, small_toy, encoders, monkeypatch):
    monkeypatch.setattr("mlxserve.cli.bench.embedding.NUM_TEXTS", 40)
    models = ["--model", small_toy(), "--embedding-model", encoders / "toy/bert"]
    rows = json.loads(cli("bench", "--work", "embed", "--rounds", 1, *models).stdout)["results"]
    assert [(row["contender"], row["median"] > 0) for row in rows] == [
        ("mlxserve", True),
        ("library loop", True),
    ]
