"""LoRA adapters, as mlx_lm.lora saves them."""

import shutil

import mlx_lm
import pytest

from mlxserve.errors import MlxserveError
from support.adapters import train
from support.harness import ANSWER, QUESTION, TOLERANCE, filler, plain_logprobs, user


def expected(base, adapter=None):
    model, tokenizer = mlx_lm.load(str(base), adapter_path=adapter and str(adapter))
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, enable_thinking=False)
    return pytest.approx(plain_logprobs(model, tokenizer, prompt, ANSWER), abs=TOLERANCE)


def scores(server, **fields):
    return server.chat(enable_thinking=False, top_logprobs=5, **fields).top_logprobs


@pytest.mark.parametrize("is_quantised", [False, True])
def test_an_adapter_gives_what_it_gives_in_mlx_lm(serve, small_toy, tmp_path, is_quantised):
    base = small_toy()
    if is_quantised:
        mlx_lm.convert(str(base), str(base := tmp_path / "base"), quantize=True, q_bits=8, q_group_size=32)
    adapter = train(base, tmp_path / "adapter")
    assert expected(base) != scores(serve(base, adapter_path=adapter)) == expected(base, adapter)


def test_its_folder_is_a_model_that_shares_no_cache_with_its_base(serve, small_toy, tmp_path):
    adapter, long = train(small_toy(), tmp_path / "models" / "mine"), [user(filler(600))]
    with serve(small_toy(), models_dir=[adapter.parent]) as server:
        server.chat(long, thinking_budget=0)
        assert server.chat(long, model="mine", thinking_budget=0).cached == 0
        assert (scores(server), scores(server, model="mine")) == (
            expected(small_toy()),
            expected(small_toy(), adapter),
        )
    train(small_toy(), adapter, seed=1)
    server = serve(small_toy(), models_dir=[adapter.parent])
    assert [server.chat(long, model=name, thinking_budget=0).cached > 0 for name in ("default", "mine")] == [
        True,
        False,
    ]


def test_an_adapter_that_does_not_fit_is_refused(serve, small_toy, toy, tmp_path):
    adapter = train(small_toy(), tmp_path / "adapter")
    with pytest.raises(MlxserveError, match="cannot be combined with --stream-experts"):
        serve(small_toy("moe"), adapter_path=adapter, stream_experts=True)
    with pytest.raises(MlxserveError, match="adapter"):
        serve(toy(), adapter_path=adapter)  # its last layer is another


def test_a_base_model_serves_beside_a_chat_model(serve, small_toy, tmp_path):
    (shutil.copytree(small_toy(), tmp_path / "models" / "raw") / "chat_template.jinja").unlink()
    server = serve(small_toy(), models_dir=[tmp_path / "models"])
    body = {"model": "raw", "prompt": "The answer", "temperature": 0}
    reply = server.http.post("/v1/completions", json=body).json()
    assert (reply["model"], reply["choices"][0]["text"]) == ("raw", " is forty two exactly")
    assert "no chat template" in server.post(model="raw").text
