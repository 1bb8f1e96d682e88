"""The web page's files, and the rendering of its answers."""

from pathlib import Path

from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from mlxserve.api.native.markdown.trees import render
from mlxserve.api.schemas.body import Body, read_body
from mlxserve.core.limits import MAX_MARKDOWN_LENGTH
from mlxserve.errors import RequestError
from mlxserve.server.threads import off_the_loop

_LONGEST_QUICK_ANSWER = 2**15
_FOLDER = Path(__file__).parents[2] / "web"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in _FOLDER.iterdir() if file.suffix in _TYPES}
_HEADERS = {
    # Requiring Trusted Types while allowing no policy makes the browser reject any attempt to turn a string
    # into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class _Answer(Body):
    text: str = Field(max_length=MAX_MARKDOWN_LENGTH)


async def index(http: Request) -> Response:
    """Ollama's clients ask here too, only to see that a server is up."""
    wants_page = "text/html" in http.headers.get("accept", "")
    return _file("index.html") if wants_page else PlainTextResponse("mlxserve is running")


async def static(http: Request) -> Response:
    return _file(http.path_params["name"])


async def markdown(http: Request) -> Response:
    text = await read_body(http, _Answer, lambda answer: answer.text)
    is_large = len(text) > _LONGEST_QUICK_ANSWER
    try:
        return await off_the_loop(lambda: JSONResponse(vars(render(text))), is_large=is_large)
    except RecursionError:
        raise RequestError("text is nested too deeply to be shown as Markdown.", param="text") from None


def _file(name: str) -> Response:
    if not (file := _FILES.get(name)):
        raise HTTPException(404)
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])
