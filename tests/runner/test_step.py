"""The step loop against mlx-lm's plain one, and sampling."""

import mlx.core as mx
import mlx_lm
import pytest

from support import toys
from support.harness import ANSWER, KINDS, TOLERANCE, assert_matches_mlx_lm, filler, user

LETTERS = {str(token): 100 for token in range(ord("a"), ord("z"))}


@pytest.mark.parametrize("arch", toys.ARCHS)
def test_chunked_prefill_and_steps_match_one_plain_pass(serve, toy, arch):
    assert_matches_mlx_lm(serve(toy(arch), prefill_size=48), toy(arch), [user(filler(200))])


@pytest.mark.parametrize("arch", KINDS)
@pytest.mark.parametrize("length", [1, 15, 16, 17, 90])
def test_a_stop_token_inside_the_block_leaves_no_trace_in_the_state(serve, toy, arch, length):
    script = [[b"<think>", b"\n", *toys.REASONING[:5], toys.EOS.encode()], *toys.SCRIPTS["runaway"][1:]]
    messages = [user("7" * length)]
    reply = serve(toy(arch, script)).chat(messages, logprobs=True, top_logprobs=2)
    assert (reply.content, reply.ended_by) == (ANSWER, "model")

    model, tokenizer = mlx_lm.load(str(toy(arch, script)))
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    logits = model(mx.array([tokens + tokenizer.encode(f"{reply.reasoning}\n</think>\n\n")]))[0, -1]
    expected = -mx.sort(mx.logsumexp(logits) - logits)[:2]
    assert reply.top_logprobs[:2] == pytest.approx(expected.tolist(), abs=TOLERANCE)


def babble(server, **fields):
    return server.chat(
        enable_thinking=False, logit_bias=LETTERS, max_tokens=24, **{"temperature": 9, **fields}
    )


def test_a_seed_repeats_and_filters_narrow(thinker):
    assert (
        babble(thinker, seed=1).content == babble(thinker, seed=1).content != babble(thinker, seed=2).content
    )
    greedy = babble(thinker, temperature=0).content
    for narrowest in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert babble(thinker, **narrowest).content == greedy
    assert babble(thinker, seed=1, top_k=10**9).content == babble(thinker, seed=1).content


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_penalties_bring_variety(thinker, penalty):
    plain = babble(thinker, temperature=0).content
    assert len(set(babble(thinker, temperature=0, **{penalty: 2}).content)) > len(set(plain))


def test_logprobs_are_the_models_own_and_cover_only_the_answer(thinker):
    plain = thinker.chat(thinking_budget=4, logprobs=True, top_logprobs=3)
    shaped = thinker.chat(thinking_budget=4, top_logprobs=3, temperature=0.5, top_k=1, presence_penalty=1)
    assert [token["token"] for token in plain["choices"][0]["logprobs"]["content"]] == [
        piece.decode() for piece in toys.ANSWER
    ]
    assert shaped.top_logprobs == pytest.approx(plain.top_logprobs, abs=TOLERANCE)
