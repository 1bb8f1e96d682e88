"""SmolVLM's tiles, against mlx-vlm."""

import pytest

from support.vision_toys import drawing, picture, smolvlm, user

SIZES = [(192, 128), (40, 300), (64, 64)]


def first_token(server, messages):
    letter = str(*server.spec.vocabulary.encode("a"))  # the raw values are reported, whatever the bias
    return server.chat(messages, max_tokens=1, top_logprobs=5, logit_bias={letter: 100})


@pytest.mark.parametrize(("is_converted", "prefill_size"), [(False, 2048), (True, 23)])
def test_tiles_give_the_reference_probabilities(serve, tmp_path, is_converted, prefill_size):
    (folder := tmp_path / "toy").mkdir()
    server = serve(smolvlm.build(folder, is_converted), prefill_size=prefill_size)
    first, second, third = (picture(1, size) for size in SIZES)
    earlier = [user(first, "One?"), {"role": "assistant", "content": "Yes."}]
    reply = first_token(server, [*earlier, user("Or", second, third)])
    prompt = "user:<image>One?<|im_end|>assistant: Yes.<|im_end|>user: Or<image><image><|im_end|>assistant:"
    length, expected = smolvlm.oracle(folder, prompt, [drawing(1, size) for size in SIZES])
    assert (reply.prompt_tokens, reply.top_logprobs) == (length, pytest.approx(expected, abs=1e-3))


def test_the_setting_limits_the_number_of_tiles(serve, tmp_path):
    (folder := tmp_path / "toy").mkdir()
    server = serve(smolvlm.build(folder, is_converted=True), image_tokens=80)
    tiles = []
    for size in [(300, 300), (300, 60)]:
        first_token(server, [user(picture(1, size))])
        *_, features = server.runner._vision._tower._recent.values()
        tiles.append(len(features) // 16)
    assert tiles == [2 * 2 + 1, 4 + 1]
