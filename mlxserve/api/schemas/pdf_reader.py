"""The program that reads one PDF from standard input, and prints a line of JSON for each page.

PDFium is native code that only one thread may use, and a bad file can crash it, hang it or fill the memory.
Here that ends one small process. This file is run by its path and imports nothing of ours, to start quickly.
"""

import base64
import io
import json
import math
import os
import resource
import signal
import sys
import threading
import time

import pypdfium2 as pdfium

_PIXELS = 2_000_000  # about 145 dots an inch on A4, and as many as a model sees by default
_LONGEST_SIDE = 8000
_LONGEST_STAMP = 100  # a scan often has a little text, such as a page number or the scanning app's name
_LARGEST_LOGO = 0.05  # as a share of the page


class _Refusal(Exception):
    pass


def _read(
    content: bytes, max_pages: int, max_scans: int, max_characters: int
) -> list[tuple[str, str | None]]:
    document = pdfium.PdfDocument(content)
    document.init_forms()
    if len(document) > max_pages:
        raise _Refusal(f"has {len(document)} pages; the limit is {max_pages}")
    texts, scans, characters = [], [], 0
    for index in range(len(document)):
        page = _flattened(document, index)
        # PDFium writes \x02 for a hyphen at the end of a line.
        text = page.get_textpage().get_text_bounded().replace("\r\n", "\n").replace("\x02", "-\n").strip()
        share = _share_of_pictures(page)
        if _may_be_a_scan(page, text, share):
            scans.append(index)
        elif share > _LARGEST_LOGO:
            text += "\n[picture omitted: only this page's text is shown]"
        texts.append(text)
        page.close()
        if (characters := characters + len(text)) > max_characters:
            raise _Refusal(f"has over {max_characters:,} characters")
        if len(scans) > max_scans:
            raise _Refusal(f"has over {max_scans} scanned pages")
    pages = [
        (text, _picture(document[index]) if index in scans else None) for index, text in enumerate(texts)
    ]
    if all(page == ("", None) for page in pages):
        raise _Refusal("has only blank pages")
    return pages


def _flattened(document: pdfium.PdfDocument, index: int) -> pdfium.PdfPage:
    """What was typed into a form or onto a page is not among its text until it is flattened and reopened."""
    page = document[index]
    page.set_mediabox(*page.get_bbox())  # flattening takes an inherited size for US Letter, and clips to that
    pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
    page.close()
    return document[index]


def _may_be_a_scan(page: pdfium.PdfPage, text: str, share_of_pictures: float) -> bool:
    if not text:
        return any(True for _ in page.get_objects())
    return len(text) <= _LONGEST_STAMP and share_of_pictures > 1 / 2


def _share_of_pictures(page: pdfium.PdfPage) -> float:
    area = sum(map(_area, page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])))
    return float(area / max(1, math.prod(page.get_size())))


def _area(image: pdfium.PdfObject) -> float:
    """A picture is a unit square, scaled by its own matrix and those of the forms around it."""
    matrix = image.get_matrix()
    return float(
        abs(matrix.a * matrix.d - matrix.b * matrix.c) * (_area(image.container) if image.container else 1)
    )


def _picture(page: pdfium.PdfPage) -> str | None:
    """A JPEG in base64, or None if the page is all of one colour."""
    size = page.get_size()
    scale = min(math.sqrt(_PIXELS / math.prod(size)), _LONGEST_SIDE / max(size))
    bitmap = page.render(scale, prefer_bgrx=True)
    page.close()
    pixels = bytes(bitmap.buffer)
    if pixels[4:] == pixels[:-4]:
        return None
    try:
        bitmap.to_pil().convert("RGB").save(file := io.BytesIO(), "JPEG", quality=90)
    except ImportError:  # Pillow comes with the extra, and without that no model can see
        return ""
    return base64.b64encode(file.getvalue()).decode()


def _watch_memory(limit: int) -> None:
    """macOS does not enforce `RLIMIT_AS`. Linux starts the peak at the server's, so only growth counts."""
    unit = 1 if sys.platform == "darwin" else 1024
    start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    while (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start) * unit < limit:
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGPROF)


def _main(seconds: float, memory: int, *limits: int) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, its signal ends the process
    threading.Thread(target=_watch_memory, args=[memory], daemon=True).start()
    try:
        print(*map(json.dumps, _read(sys.stdin.buffer.read(), *limits)), sep="\n")
    except _Refusal as reason:
        print(json.dumps(str(reason)))
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        print(json.dumps("is encrypted, and needs a password" if is_locked else "is damaged"))


if __name__ == "__main__":
    # On macOS a client's socket can be inherited in the moment that it is accepted, and would stay open.
    os.closerange(3, min(os.sysconf("SC_OPEN_MAX"), 2**16))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for stop in (signal.SIGINT, signal.SIGTERM):  # the server's replies go on for a while after these
        signal.signal(stop, signal.SIG_IGN)
    _main(*map(json.loads, sys.argv[1:]))
