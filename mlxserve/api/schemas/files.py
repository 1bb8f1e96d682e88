"""A file that a request carries, as text and pictures."""

from dataclasses import replace

from mlxserve.api.schemas.pdfs import Page, pdf_pages
from mlxserve.core.inline_data import UnreadableFile, bytes_of, is_pdf
from mlxserve.core.pictures import Picture, picture_format
from mlxserve.system.host import decode_text


def file_contents(data: str | None, param: str, place: str, newest: bool) -> list[str | Picture]:
    """`data` is base64 or a data URL. The bytes decide, since clients label any file a PDF."""
    if data is None:
        raise UnreadableFile("is only named, and this server fetches nothing")
    content, as_picture = bytes_of(data), Picture(data, param, place, newest)
    if is_pdf(content):
        return _page_contents(pdf_pages(content), as_picture)
    if data.startswith("data:image/"):
        return [as_picture]
    try:
        if "\0" not in (text := decode_text(content)):
            return [text]
    except UnicodeDecodeError:
        pass
    if picture_format(content):
        return [as_picture]
    if b"%PDF-" in content[:1024]:  # readers allow other bytes before the header
        return _page_contents(pdf_pages(content), as_picture)
    raise UnreadableFile("is not text in UTF-8 or UTF-16, a PDF or a picture")


def _page_contents(pages: tuple[Page, ...], file: Picture) -> list[str | Picture]:
    num_textual = sum(bool(page.text) and page.scan is None for page in pages)
    num_scans = sum(page.scan is not None for page in pages)
    contents: list[str | Picture] = []
    for number, page in enumerate(pages, 1):
        contents += [f"[Page {number}]", page.text]
        if page.scan is not None:
            # Among pages of text, a picture is a cover, a plate or a slide: a note will do for it.
            is_needed = file.is_asked_about and num_textual <= (0 if page.text else num_scans)
            contents.append(replace(file, data=page.scan, is_asked_about=is_needed, page=number))
    return contents
