"""Pictures as people save them, on every API, and the refusal of what cannot be seen."""

import base64
import io
import json
import shutil
import socket
import struct
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from PIL import ExifTags, Image, ImageOps

from mlxserve.chat.pictures import PromptPictures
from mlxserve.core.inline_data import bytes_of
from mlxserve.core.limits import MAX_PICTURES
from mlxserve.core.pictures import MARK, Picture
from mlxserve.runner.vision.decoding import decoded
from mlxserve.system import extras
from support.harness import ANSWER, QUESTION
from support.pdfs import SCAN, pdf
from support.vision_toys import data_url, drawing, picture, saved, user
from support.vision_toys.qwen import PAD, assert_matches_mlx_vlm

DATA = base64.b64encode(picture(1)).decode()
TOKENS = 24 + 2  # with its markers
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
RESPONSES = {"type": "input_image", "image_url": data_url(picture(1))}
CHAT = user(picture(1))["content"][0]
HI = {"type": "text", "text": "Hi"}


@pytest.fixture
def server(shared, seer):
    return shared(seer())


def prompt_tokens(server, path, body):
    response = server.http.post(path, json={"stream": False, "thinking_budget": 0, "max_tokens": 9, **body})
    assert response.status_code == 200, response.text
    usage = response.json().get("usage") or response.json()
    counts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "prompt_eval_count")
    return sum(usage.get(name) or 0 for name in counts)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def tool_result(*content):
    call = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": list(content)}
    return {"messages": [*QUESTION, turn("assistant", [call]), turn("user", [result])]}


def function_output(*content):
    call = {"type": "function_call", "call_id": "t", "name": "look"}
    return {
        "input": [*QUESTION, call, {"type": "function_call_output", "call_id": "t", "output": list(content)}]
    }


def document(*content):
    return {"type": "document", "source": {"type": "content", "content": list(content)}}


@pytest.mark.parametrize(
    ("path", "body", "part"),
    [
        ("/v1/chat/completions", lambda *p: {"messages": [turn("system", [HI, *p]), *QUESTION]}, CHAT),
        (
            "/v1/chat/completions",
            lambda *p: {"messages": [*QUESTION, turn("assistant", [HI, *p]), *QUESTION]},
            CHAT,
        ),
        (
            "/v1/chat/completions",
            lambda *p: {"messages": [turn("user", [HI, *p])]},
            {"type": "file", "file": {"file_data": data_url(picture(1))}},
        ),
        ("/v1/messages", lambda *p: {"messages": [turn("user", [*p, HI])]}, ANTHROPIC),
        ("/v1/messages", lambda *p: tool_result(HI, *p), ANTHROPIC),
        ("/v1/messages", lambda *p: {"messages": [turn("user", [document(HI, *p)])]}, ANTHROPIC),
        ("/v1/messages/count_tokens", lambda *p: {"messages": [turn("user", [*p, HI])]}, ANTHROPIC),
        ("/v1/responses", lambda *p: {"input": [turn("user", [*p, HI])]}, RESPONSES),
        ("/v1/responses", lambda *p: function_output(HI, *p), RESPONSES),
        ("/api/chat", lambda *p: {"messages": [turn("user", "Hi", images=p)]}, DATA),
        ("/api/generate", lambda *p: {"prompt": "Hi", "images": p}, DATA),
    ],
)
def test_every_api_carries_a_picture_in_any_turn(server, path, body, part):
    assert prompt_tokens(server, path, body(part)) - prompt_tokens(server, path, body()) == TOKENS


def test_a_stored_response_keeps_its_picture(server):
    def ask(**body):
        return server.http.post("/v1/responses", json={"thinking_budget": 3, **body}).json()

    first = ask(input=[turn("user", [RESPONSES, HI])], temperature=0)
    second = ask(input="And?", previous_response_id=first["id"])
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1


def pixels(data):
    with decoded(Picture(base64.b64encode(data).decode(), "", "")) as image:
        return image.size, image.tobytes()


def test_pictures_are_read_as_they_look():
    plain = drawing(1)
    (exif := Image.Exif())[0x0112] = 6  # turned a quarter, as a phone saves a portrait
    grey = plain.convert("L")
    deep = grey.convert("I").point(lambda level: level * 257).convert("I;16")
    clear = Image.new("RGBA", plain.size, (0, 0, 0, 0))
    for data, looks in [
        (saved(plain.rotate(90, expand=True), exif=exif), plain),
        (saved(plain, "WEBP", lossless=True), plain),
        (saved(plain, "GIF", save_all=True, append_images=[drawing(2)]), plain),
        (saved(deep), grey),
        (saved(deep.convert("I").convert("I;16B"), "TIFF"), grey),
        (saved(plain, "TIFF", compression="tiff_lzw"), plain),
        (saved(plain, "BMP"), plain),
        (saved(clear), Image.new("RGB", plain.size, "white")),
        (saved(Image.new("P", plain.size, 0), "GIF", transparency=0), Image.new("RGB", plain.size, "white")),
        (saved(Image.new("CMYK", plain.size, (0, 0, 0, 0)), "JPEG"), Image.new("RGB", plain.size, "white")),
    ]:
        assert pixels(data) == (looks.size, looks.convert("RGB").tobytes())


@pytest.mark.parametrize("mark", [{ExifTags.Base.NewSubfileType: 1}, {ExifTags.Base.SubfileType: 2}])
def test_a_tiffs_thumbnail_is_no_page(mark):
    plain, thumbnail = drawing(1), drawing(2).reduce(2)
    for first, second in [(plain, thumbnail), (thumbnail, plain)]:
        plain.encoderinfo, thumbnail.encoderinfo = {"tiffinfo": {}}, {"tiffinfo": mark}
        data = saved(first, "TIFF", save_all=True, append_images=[second], **first.encoderinfo)
        assert pixels(data) == (plain.size, plain.tobytes())


def test_a_tiff_that_points_to_no_further_frame_is_read():
    data = bytearray(saved(plain := drawing(1), "TIFF"))
    next_frame = 10 + 12 * data[8]  # after the header, the count of tags and the tags
    data[next_frame : next_frame + 4] = len(data).to_bytes(4, "little")
    assert pixels(bytes(data + bytes(6))) == (plain.size, plain.tobytes())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(drawing(1), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert pixels(data) == (upright.size, upright.convert("RGB").tobytes())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_and_avif_are_turned_once(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    size, upright = pixels(saved(drawing(1), exif=exif))
    assert pixels(saved(drawing(1), "TIFF", exif=exif)) == (size, upright)
    lossy_size, lossy = pixels(
        saved(drawing(1), "AVIF", exif=exif, quality=100, subsampling="4:4:4", speed=10)
    )
    assert lossy_size == size and max(abs(a - b) for a, b in zip(lossy, upright, strict=True)) < 8


def test_a_heic_portrait_is_turned_once():
    """Stored on its side, with both a rotation and an EXIF orientation, as a phone does. Red is on top."""
    data = (Path(__file__).parent / "portrait.heic").read_bytes()
    image = Image.frombytes("RGB", *pixels(data))
    assert image.size == (64, 128)
    assert [*image.getpixel((32, 9)), *image.getpixel((32, 120))] == pytest.approx(
        [255, 0, 0, 0, 0, 255], abs=8
    )


def test_a_picture_in_mcps_form_is_the_same_picture(server):
    encoded = base64.b64encode(picture(1)).decode()
    shown = turn("user", [{"type": "image", "data": encoded, "mimeType": "image/jpeg"}])
    tokens = server.chat([user(picture(1))], max_tokens=1).prompt_tokens
    assert server.chat([shown], max_tokens=1).prompt_tokens == tokens
    body = {"input": [shown], "max_output_tokens": 1}
    assert server.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"] == tokens
    body = {"model": "default", "messages": [shown], "stream": False, "options": {"num_predict": 1}}
    assert server.http.post("/api/chat", json=body).json()["prompt_eval_count"] == tokens
    native = turn("user", [{"type": "image", "source": {"type": "base64", "data": encoded}}])
    counts = [server.http.post("/v1/messages/count_tokens", json={"messages": [m]}) for m in (shown, native)]
    assert counts[0].json()["input_tokens"] == counts[1].json()["input_tokens"]


def test_a_scanned_page_is_seen_and_is_a_hit_next_time(server):
    file = turn("user", [{"type": "file", "file": {"file_data": data_url(pdf(SCAN))}}])
    first, again = (server.post([file], max_tokens=1).json()["usage"] for _ in range(2))
    like = server.chat([user("[Page 1]", picture(1, (2000, 1000)))], max_tokens=1)
    assert first["prompt_tokens"] == like.prompt_tokens
    assert again["prompt_tokens_details"]["cached_tokens"] > first["prompt_tokens"] - 10


def test_odd_exif_data_does_not_spoil_sound_pixels():
    plain = drawing(1)
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert pixels(saved(plain, "JPEG", exif=mistyped))[0] == plain.size[::-1]
    assert pixels(saved(plain, exif=b"Exif\0\0nonsense")) == pixels(saved(plain))


def test_base64_may_be_url_safe_or_spaced():
    assert bytes_of(f"data:image/png;base64, {base64.urlsafe_b64encode(picture(1)).decode()} ") == picture(1)


def test_a_large_picture_is_scaled_to_the_setting(serve, server, seer):
    def cost(server):
        large, none = (server.chat([user(*p, "Hi")], max_tokens=1) for p in ([picture(1, (2000, 2000))], []))
        return large.prompt_tokens - none.prompt_tokens - 2

    assert (cost(server), cost(serve(seer(), image_tokens=100))) == (256, 100)


def test_a_typed_placeholder_is_text(server, seer):
    plain, typed = (server.chat([user(picture(1), words)], thinking_budget=0) for words in ("", PAD))
    assert typed.prompt_tokens - plain.prompt_tokens == len(server.spec.vocabulary.encode_text(PAD))
    mark = Picture(DATA, "", "").mark
    assert server.post([user(picture(1), mark * MAX_PICTURES)]).status_code == 400
    assert server.chat([user(mark)], thinking_budget=0).content == ANSWER


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(b"no picture"), "not a PNG, JPEG, WebP, GIF, HEIC, AVIF, TIFF or BMP"),
        (data_url(saved(drawing(1), "PPM")), "not a PNG"),
        (data_url(b"\0\0\0\x18ftypheic"), "damaged"),
        (data_url(saved(drawing(1), "TIFF", save_all=True, append_images=[drawing(2)])), "of several pages"),
        (data_url(picture(1)[:200]), "damaged"),
        ("data:image/png;base64,!!", "not valid base64"),
        (data_url(saved(Image.new("1", (9000, 8000)))), "over 65,000,000 pixels"),
        (data_url(saved(Image.new("1", (20_000, 10_000)))), "over 65,000,000 pixels"),
        (data_url(saved(Image.new("RGB", (3000, 2)))), "3000 by 2 pixels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_picture_is_named_in_the_newest_turn_and_a_note_before_it(server, url, cause):
    shown = turn("user", [HI, {"type": "image_url", "image_url": {"url": url}}])
    later, note = [turn("assistant", "Yes."), *QUESTION], "[image omitted: it could not be read]"
    noted, typed = (server.chat([first, *later], max_tokens=1) for first in (shown, turn("user", [HI, note])))
    assert noted.prompt_tokens == typed.prompt_tokens
    response = server.post([shown])
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and cause in message
    assert message.startswith("Could not process image in messages[0].content[1]: ")


def test_no_address_is_followed(server, seer, tmp_path):
    (file := tmp_path / "a.png").write_bytes(picture(1))
    with socket.create_server(("127.0.0.1", 0)) as witness:
        for url in (f"http://127.0.0.1:{witness.getsockname()[1]}/a.png", file.as_uri(), str(file)):
            named = turn("user", [{"type": "image_url", "image_url": url}])
            assert "fetches nothing" in server.post([named]).json()["error"]["message"]
            later = [turn("assistant", "Yes."), user(picture(1))]
            note = user("[image omitted: only pictures that are sent inline can be seen]")
            assert_matches_mlx_vlm(server, seer(), [named, *later], like=[note, *later])
        witness.setblocking(False)
        with pytest.raises(BlockingIOError):
            witness.accept()


def test_the_number_of_pictures_is_limited(server):
    response = server.post([user(*[picture(1)] * (MAX_PICTURES + 1))])
    assert f"the limit is {MAX_PICTURES}" in response.json()["error"]["message"]


def test_the_oldest_of_too_many_screenshots_become_notes_in_blocks(server):
    def num_seen(count):
        messages = tool_result(ANTHROPIC)["messages"] * count
        body = {"messages": [*messages, turn("assistant", "Done."), turn("user", "Sum it up.")]}
        with mock.patch.object(PromptPictures, "check_rendering") as check:
            assert server.http.post("/v1/messages/count_tokens", json=body).status_code == 200
        return len(MARK.findall(check.call_args.args[0]))

    assert [num_seen(count) for count in (100, 101, 102, 151)] == [100, 51, 52, 51]


def can_see(server):
    shown = server.http.post("/api/show", json={}).json()["capabilities"]
    tagged = server.http.get("/api/tags").json()["models"][0]["capabilities"]
    [answer] = {
        "vision" in shown,
        "vision" in tagged,
        server.http.get("/v1/models").json()["data"][0]["vision"],
    }
    return answer


@pytest.mark.parametrize("cause", ["--no-vision", "without its vision weights", "pip install", "qwen3_vl"])
def test_a_model_that_cannot_see_says_why_and_serves_text(serve, seer, toy, tmp_path, monkeypatch, cause):
    folder = seer(layout="text") if "weights" in cause else seer()
    if cause == "qwen3_vl":
        folder = shutil.copytree(toy(), tmp_path / "other")
        text = json.loads((folder / "config.json").read_text())
        config = {"model_type": cause, "text_config": text, "vision_config": {"depth": 1}}
        (folder / "config.json").write_text(json.dumps(config))
    if cause == "pip install":
        monkeypatch.setattr(extras, "MLX_VLM_VERSION", "99")
    server = serve(folder, no_vision=cause == "--no-vision")
    error = server.post([user(picture(1))]).json()["error"]
    assert error["code"] == "unsupported_content" and cause in error["message"] and not can_see(server)
    later = [turn("assistant", "Yes."), *QUESTION]
    noted = server.chat(
        [user("A\n[image omitted: this model reads only text]\nB"), *later], thinking_budget=0
    )
    reply = server.chat([user("A", picture(1), "B"), *later], thinking_budget=0)
    assert (reply.content, reply.prompt_tokens) == (ANSWER, noted.prompt_tokens)


def test_listings_say_that_a_model_sees(server):
    assert can_see(server)


def test_text_never_imports_the_extra(seer):
    code = f"""if True:
        import sys; from support.harness import Server
        with Server({str(seer())!r}) as server:
            server.chat(thinking_budget=0)
            assert server.http.get("/v1/models").json()["data"][0]["vision"]
        assert "mlx_vlm" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


def test_the_extra_pins_the_version_that_we_ask_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"mlx-vlm=={extras.MLX_VLM_VERSION}" in project["optional-dependencies"]["vision"]
