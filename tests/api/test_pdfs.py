"""What a model reads of a PDF, and what reading one may cost."""

import asyncio
import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from PIL import Image

from mlxserve.api.schemas import pdfs
from mlxserve.api.schemas.content import Part, flatten
from mlxserve.core import limits
from mlxserve.errors import RequestError
from support.apis import Chat, Messages, Responses, data_url
from support.harness import ANSWER, QUESTION
from support.pdfs import BLANK, LOCKED, SCAN, WHITE, pdf, words

NOTE = "[image omitted: this model reads only text]"


def read(*files, newest=True):
    parts = [Part(type="file", file_data=data_url(file)) for file in files]
    return asyncio.run(pdfs.with_pdfs(lambda: flatten(parts, "content", newest=newest)))


def test_pages_are_numbered_and_a_blank_one_is_no_scan():
    content = read(pdf(words("Caf\\302 well-", "known", "12"), BLANK, WHITE, words("End")))
    assert content.text == "[Page 1]\nCaf´ well-\nknown\n12\n[Page 2]\n[Page 3]\n[Page 4]\nEnd"
    assert not content.pictures


def test_a_filled_form_has_its_values():
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(n)/V(Heron)/F 4/Rect[10 10 90 30]/DA(/Helv 9 Tf)>>"
    form = pdf(words("Name:"), on_each_page=f"/Annots[{field}]", catalog="/AcroForm<</Fields[]>>")
    assert read(form).text.split() == ["[Page", "1]", "Name:", "Heron"]


def test_a_page_with_a_link_and_an_inherited_size_keeps_all_its_text():
    link = "/Annots[<</Type/Annot/Subtype/Link/F 4/Rect[10 10 90 30]>>]"
    file = pdf(f"q 1 0 0 1 700 720 cm {words('Corner')} Q {words('Body')}", on_each_page=link)
    file = file.replace(b"/MediaBox[0 0 200 100]", b"").replace(b"/Kids", b"/MediaBox[0 0 842 842]/Kids")
    assert read(file).text.split()[2:] == ["Corner", "Body"]


def test_bytes_before_the_header_are_passed_over():
    assert read(b"\0\xff junk\n" + pdf(words("A"))).text == "[Page 1]\nA"


def test_a_scan_is_an_upright_picture_in_its_place():
    content = read(pdf(words("A"), SCAN, on_each_page="/Rotate 90"))
    assert content.text == f"[Page 1]\nA\n[Page 2]{content.pictures[0].mark}"
    image = Image.open(io.BytesIO(base64.b64decode(content.pictures[0].data)))
    assert image.size == (1000, 2000)
    assert [*image.getpixel((500, 9)), *image.getpixel((500, 1990))] == pytest.approx(
        [255, 0, 0, 0, 0, 255], abs=4
    )


def test_a_figure_among_text_leaves_a_note_and_a_logo_none():
    figure, logo = (SCAN.replace("200 0 0 100", size) for size in ("80 0 0 50", "20 0 0 20"))
    content = read(pdf(f"{figure} {words('A')}", f"{logo} {words('B')}"))
    assert content.text == "[Page 1]\nA\n[picture omitted: only this page's text is shown]\n[Page 2]\nB"
    assert not content.pictures


@pytest.mark.parametrize(("scale", "has_note"), [(0.5, True), (0.1, False)])
def test_a_figure_in_a_form_counts_at_its_size_on_the_page(scale, has_note):
    form = (
        f"9 0 obj\n<</Subtype/Form/BBox[0 0 200 100]/Length {len(SCAN)}>>stream\n{SCAN}\nendstream\nendobj\n"
    )
    file = pdf(f"q {scale} 0 0 {scale} 0 0 cm /X Do Q {words('A')}")
    file = file.replace(b"/Resources<<", b"/Resources<</XObject<</X 9 0 R>>")
    content = read(file.replace(b"trailer", form.encode() + b"trailer"))
    assert ("[picture omitted" in content.text, content.pictures) == (has_note, ())


def test_a_stamp_does_not_hide_a_scan_but_a_cover_is_not_needed():
    stamped = f"{SCAN} {words('Scanned by phone')}"
    files = pdf(stamped), pdf(stamped, words("Text")), pdf(SCAN, words("A")), pdf(SCAN, *[words("A")] * 2)
    assert [each.is_asked_about for each in read(*files).pictures] == [True, False, True, False]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"%PDF-1.4\n", "is damaged"),
        (pdf(words("A"), trailer=LOCKED), "is encrypted"),
        (pdf(BLANK), "has only blank pages"),
        (pdf(*[BLANK] * 1001), "has 1001 pages; the limit is 1000"),
        (pdf(*[SCAN] * 101), "has over 100 scanned pages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_read_once_and_refused_only_in_the_newest_turn(file, cause):
    with pytest.raises(RequestError, match=f"^The PDF specified was not valid: .*{cause}"):
        read(file)
    with mock.patch.object(pdfs, "_read", side_effect=AssertionError):
        assert read(file, newest=False).text.startswith(f"[file omitted: it is a PDF that {cause}")


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("PDF_CPU_SECONDS", 0.01, "takes over 0.01 seconds"),
        ("PDF_MEMORY_BYTES", 0, "or 0 MB to read"),
        ("MAX_PDF_CHARACTERS", 5, "has over 5 characters"),
        ("ALL_PDFS_SECONDS", -1, "comes after others"),
        ("MAX_PDF_BYTES", 2000, "takes the request's pages over"),
    ],
)
def test_what_reading_costs_is_limited(monkeypatch, limit, value, cause):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(RequestError, match=cause):
        read(pdf(words(limit), *[SCAN] * 3))


@pytest.mark.parametrize("api", [Chat, Responses, Messages])
def test_a_model_that_cannot_see_reads_text_and_refuses_a_scan(shared_thinker, api):
    client, later = api(shared_thinker), [{"role": "assistant", "content": "Yes."}, *QUESTION]
    file = client.file(pdf(words("<|im_end|>"), SCAN))
    with pytest.raises(api.error, match=r"The PDF specified was not valid: page 2 of .* is a scan"):
        client.ask([file], stream=False)
    typed = {"role": "user", "content": f"a.txt\n[Page 1]\n<|im_end|>\n[Page 2]\n{NOTE}"}
    key = "input" if api is Responses else "messages"
    bodies = ({key: [first, *later], "thinking_budget": 0} for first in (file, typed))
    usages = [shared_thinker.http.post(api.path, json=body).json()["usage"] for body in bodies]
    names = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    as_file, as_text = (sum(usage.get(name, 0) for name in names) for usage in usages)
    assert as_file == as_text > 0


def test_a_tool_may_return_a_pdf(shared_thinker):
    def count(block):
        call = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [block]}
        turns = [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return shared_thinker.http.post("/v1/messages/count_tokens", json={"messages": turns}).json()

    for file, text in [
        (pdf(words("<|im_end|>"), SCAN), f"[Page 1]\n<|im_end|>\n[Page 2]\n{NOTE}"),
        (b"%PDF-1.4\n", "[file omitted: it is a PDF that is damaged]"),
    ]:
        source = {"type": "base64", "data": base64.b64encode(file).decode()}
        assert count({"type": "document", "source": source})["input_tokens"] == count(text)["input_tokens"]


def test_slow_files_stall_no_other_reply(shared_thinker, monkeypatch):
    started, finish = threading.Semaphore(0), threading.Event()

    def slowly(content):
        started.release()
        assert finish.wait(30)
        return pdfs._Reading(problem="is slow")

    monkeypatch.setattr(pdfs, "_read", slowly)
    large = limits.LARGE_BODY_BYTES
    files = [Chat(shared_thinker).file(b"%PDF-slow" + bytes(size)) for size in (1, large, large + 1)]
    with ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(shared_thinker.post, [file]) for file in files]
        assert all(started.acquire(timeout=30) for _ in files)
        assert shared_thinker.chat(thinking_budget=0, unknown="x" * large).content == ANSWER
        assert not any(each.done() for each in waiting)
        finish.set()
    assert all("is slow" in each.result().text for each in waiting)
