"""Which files are text."""

import pytest

from mlxserve.api.schemas.content import Part, flatten
from mlxserve.api.schemas.files import UnreadableFile, file_contents
from support.apis import data_url

TEXT = "  Café\r\n"


def file_text(data):
    [text] = file_contents(data, "content", "content[0]", True)
    return text


def test_the_bytes_decide_and_every_character_is_kept():
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        url = data_url(TEXT.encode(encoding), "application/pdf")
        assert file_text(url) == file_text(url.partition(",")[2] + "\n") == TEXT
    assert file_text("data:text/plain,%20%20Caf%C3%A9%0D%0A") == TEXT
    assert file_text("data:text/plain;BASE64,aGk") == "hi"


def test_only_a_file_part_needs_a_file():
    assert flatten([Part(text="x", file="a.py"), Part(type="file", file="id")], "content").text.startswith(
        "x\n[file"
    )


def test_a_picture_is_known_by_its_bytes_and_text_that_begins_like_one_is_text():
    url = data_url(b"\0\0\0\x18ftypheic", "application/pdf")
    assert flatten([Part(type="file", file_data=url)], "content").pictures[0].data == url
    for text in ("GIF89a is old", "It begins with %PDF-1.4"):
        assert file_text(data_url(text.encode())) == text


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, "only named"),
        ("data:text/plain", "no data"),
        pytest.param("data:," + "%41" * 100_000, "not in base64", id="long"),
        ("Not base64, é!", "not valid base64"),
        (data_url(b"\0\1\2\3\x10 0@"), "not text"),
        (data_url(b"PK\x03\x04\0\0"), "not text"),
        (data_url(TEXT.encode("latin-1")), "not text"),
    ],
)
def test_what_is_not_text_is_refused_with_its_reason(data, reason):
    with pytest.raises(UnreadableFile, match=reason):
        file_text(data)
