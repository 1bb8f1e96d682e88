"""Pictures to ask about, and toy checkpoints that see them."""

import base64
import io
import random

from PIL import Image


def drawing(seed, size=(192, 128)):
    """Coloured blocks, whose edges make any resizing or turning show."""
    blocks = Image.frombytes("RGB", (7, 5), random.Random(seed).randbytes(7 * 5 * 3))
    return blocks.resize(size, Image.Resampling.NEAREST)


def saved(image, file_format="PNG", **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def picture(seed, size=(192, 128), file_format="PNG"):
    return saved(drawing(seed, size), file_format)


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user(*parts):
    """A chat message. Bytes are a picture."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}
