"""Seeded picture files, odd or damaged, and every place of every API where one can be sent."""

import base64
from urllib.parse import quote_from_bytes

from PIL import Image

from support.generated import mutated
from support.harness import QUESTION, user
from support.vision_toys import drawing, saved

_MODES = {
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"],
    "JPEG": ["L", "RGB", "CMYK"],
    "WEBP": ["RGB", "RGBA"],
    "GIF": ["1", "L", "P"],
    "BMP": ["RGB"],
    "TIFF": ["F"],
}
_SIDES = [1, 1, 2, 3, 4, 31, 33, 64, 199, 201, 700]
_FRAGMENTS = [b"", b"\0", b"\xff", b"\xff\xd9", b"\0\0\0\0", b"\x7f\xff\xff\xff", b"IEND"]
_BRIEFLY = {"max_tokens": 3, "enable_thinking": False}


def odd_picture(chance):
    """A sound file, of any shape, depth and format."""
    [file_format] = chance.choices(list(_MODES), weights=[8, 4, 3, 3, 1, 1])
    size, mode = chance.choices(_SIDES, k=2), chance.choice(_MODES[file_format])
    image, options = drawing(chance.random(), size), {}
    image = image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)
    if file_format in ("PNG", "JPEG", "WEBP") and chance.random() < 0.3:
        (exif := Image.Exif())[0x0112] = chance.randrange(10)
        options["exif"] = chance.choice([exif.tobytes(), mutated(exif.tobytes(), chance, _FRAGMENTS)])
    if file_format in ("PNG", "GIF") and mode in ("1", "L", "P", "I;16") and chance.random() < 0.4:
        options["transparency"] = 0
    if file_format in ("PNG", "GIF", "WEBP") and mode != "I;16" and chance.random() < 0.2:
        options |= {"save_all": True, "append_images": [drawing(1, size).convert(mode)]}
    return saved(image, file_format, progressive=chance.random() < 0.5, **options)


def damaged_picture(chance):
    data = odd_picture(chance)
    cut = chance.randrange(len(data))
    in_the_header = mutated(data[:40], chance, _FRAGMENTS) + data[40:]
    return chance.choice([data[:cut], data[cut:], data * 2, in_the_header, mutated(data, chance, _FRAGMENTS)])


def spelled(data, chance):
    """As some client might write the file in a request."""
    plain = base64.b64encode(data).decode()
    usual = [plain, f"data:image/png;base64,{plain}"]
    unusual = [
        base64.urlsafe_b64encode(data).decode().rstrip("="),
        base64.encodebytes(data).decode(),
        f"data:image/gif,{quote_from_bytes(data)}",
        f"data:image/png,{plain}",
        f"data:;BASE64,{plain}",
        f"data:image/png;base64{plain}",
        mutated(plain, chance, ["", "=", "é", "\ud800", "\ufdd1", ",", "."]),
    ]
    return chance.choice(usual * 5 + unusual)


def picture_routes(data):
    """`data` is base64 or a data URL."""
    text = {"type": "text", "text": "Hi"}
    chat = {"type": "image_url", "image_url": {"url": data, "detail": "low"}}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    item = {"type": "input_image", "image_url": data}
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    called = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    used = [*QUESTION, {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look"}]}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text, block]}
    document = {"type": "document", "source": {"type": "content", "content": [block]}}
    output = [
        {"type": "function_call", "call_id": "c", "name": "look"},
        {"type": "function_call_output", "call_id": "c", "output": [item]},
    ]
    bodies = [
        ("/v1/chat/completions", {"messages": [user([chat, text, chat])], "stream": True}),
        ("/v1/chat/completions", {"messages": [*called, {"role": "tool", "content": [chat]}]}),
        ("/v1/chat/completions", {"messages": [*QUESTION, {"role": "assistant", "content": [text, chat]}]}),
        ("/v1/chat/completions", {"messages": [{"role": "system", "content": [chat]}, *QUESTION]}),
        ("/v1/messages", {"messages": [user([block, document])]}),
        ("/v1/messages", {"messages": [*used, user([result])], "stream": True}),
        ("/v1/messages/count_tokens", {"messages": [*used, user([result, block])]}),
        ("/v1/responses", {"input": [user([text, item])]}),
        ("/v1/responses", {"input": [*QUESTION, *output], "stream": True}),
    ]
    for_ollama = [
        ("/api/chat", {"messages": [user("Hi") | {"images": [data]}]}),
        ("/api/chat", {"messages": [*called, {"role": "tool", "content": "", "images": [data]}]}),
        ("/api/generate", {"prompt": "Hi", "images": [data], "raw": False}),
    ]
    return [
        *((path, body | _BRIEFLY | {"max_output_tokens": 3}) for path, body in bodies),
        *((path, body | {"think": False, "options": {"num_predict": 3}}) for path, body in for_ollama),
    ]
