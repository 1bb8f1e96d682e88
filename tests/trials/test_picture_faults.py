"""Pictures under generated bad input, damaged model files and errors from MLX."""

import json
import random
import shutil

import pytest

from mlxserve.core.pictures import Picture
from support.damage import change_a_value, damage
from support.generated import NASTY, SEED, assert_served_or_refused, assert_survives_mutations
from support.generated_pictures import damaged_picture, odd_picture, picture_routes, spelled
from support.harness import ANSWER, QUESTION, TOLERANCE, filler, trial_size
from support.injected import assert_survives_mlx_errors, numbers_in, scored_chat, send_together
from support.vision_toys import data_url, gemma, picture, smolvlm, user
from support.vision_toys.qwen import PAD, assert_matches_mlx_vlm

SMALL = picture(1, (64, 64))


@pytest.fixture(params=["qwen", "gemma", "smolvlm"])
def family(request, seer, tmp_path):
    """A toy of each family that sees."""
    if request.param == "qwen":
        return seer()
    (folder := tmp_path / request.param).mkdir()
    return gemma.build(folder, "large") if request.param == "gemma" else smolvlm.build(folder, True)


def test_no_request_with_a_picture_gets_a_5xx(serve, seer):
    server, url = serve(seer(), max_tokens=8, memory_limit="60MB"), data_url(SMALL)
    mark = Picture(url, "", "").mark
    about_pictures = [
        url,
        url[:99],
        "data:",
        "data:image/png;base64,",
        "a.png",
        PAD,
        mark,
        mark[:-1],
        "image",
    ]
    about_pictures += [[url], {"url": url}, {"type": "image"}, {"type": "input_file", "file_data": url}]
    short = [value for value in NASTY if len(repr(value)) < 2000]  # this toy's context would hold the others
    assert_survives_mutations(server, picture_routes(url), trial_size(30, 500), short + 3 * about_pictures)
    assert_matches_mlx_vlm(server, seer(), [user(SMALL, "Hi")])


def test_an_odd_or_damaged_picture_is_seen_or_refused(serve, family):
    server, asked = serve(family, image_tokens=70), [scored_chat([user(SMALL, "Hi")], max_tokens=2)]
    [before] = send_together(server, asked)

    def make_request(chance):
        data = chance.choice([odd_picture, damaged_picture])(chance)
        path, body = chance.choice(picture_routes(spelled(data, chance)))
        return path, json.dumps(body).encode()

    assert_served_or_refused(server, make_request, trial_size(10, 120))
    [after] = send_together(server, asked)
    assert numbers_in(after) == pytest.approx(numbers_in(before), abs=TOLERANCE)


def test_an_error_from_mlx_among_pictures_fails_one_request_at_most(serve, seer):
    def requests_for(number):
        shared, own = (picture(2 * number + which, (96, 64)) for which in range(2))
        chats = [[user(shared, "One?")], [user("Two?", shared, own)], [user(filler(30, str(number)))]]
        return [scored_chat(messages, max_tokens=2) for messages in chats]

    server, reference = serve(seer()), serve(seer(), cache_size=0, speculate="off")
    assert_survives_mlx_errors(server, reference, requests_for, trial_size(2, 16))


def test_damaged_picture_settings_are_named_and_harm_nothing_else(serve, small_toy, family, tmp_path):
    server, chance = serve(small_toy(), models_dir=[tmp_path / "models"]), random.Random(SEED)
    server.http.headers["Connection"] = "close"  # the server drops it after an error that nothing caught
    problems = []
    for number in range(trial_size(3, 15)):
        folder = shutil.copytree(family, tmp_path / "models" / (name := f"damaged/{number}"))
        if is_in_config := number % 3 == 1:
            change = change_a_value(folder / "config.json", chance, "vision_config")
        else:
            change = damage(min(folder.glob("*processor_config.json")), chance)
        seen, read = (server.post(chat, model=name, max_tokens=1) for chat in ([user(SMALL)], QUESTION))
        if seen.status_code >= 500 and name not in seen.text:
            problems.append(f"{change}: {seen.text}")
        # transformers checks all of config.json, so a wrong value there may refuse the whole model.
        if read.status_code != 200 and not (is_in_config and name in read.text):
            problems.append(f"{change}, with no picture: {read.text}")
        server.http.post("/api/generate", json={"model": name, "keep_alive": 0})
    assert not problems, "\n".join(problems)
    assert server.chat(thinking_budget=0).content == ANSWER
