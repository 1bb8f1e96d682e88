"""Reranking, as Cohere's and Jina's clients ask for it. Errors have OpenAI's shape."""

import secrets
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mlxserve.api.encoder_response import EncodedResponse
from mlxserve.api.schemas.body import Body, Items, read_body
from mlxserve.api.schemas.texts import within_limit
from mlxserve.config.values import Integer
from mlxserve.core.encoders import Encoded, EncodeRequest
from mlxserve.core.request import Json
from mlxserve.errors import RequestError


def _text_of(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    if "text" not in document:
        raise ValueError('A document is a string, or an object with a "text"')
    return document["text"]


_Text = Annotated[str, BeforeValidator(_text_of)]


class _Rerank(Body):
    model: str | None = None
    query: _Text
    documents: Annotated[Items[_Text], BeforeValidator(within_limit)]
    top_n: Integer = Field(0, ge=0)
    max_tokens_per_doc: Integer = Field(0, ge=0)
    return_documents: bool = False

    def response(self) -> Response:
        if not self.query.strip():
            raise RequestError("query is empty. Give the text to rank the documents by.", param="query")
        if not self.documents:
            raise RequestError("documents is empty. Give at least one.", param="documents")
        request = EncodeRequest(
            "rerank",
            self.model,
            tuple(self.documents),
            self.query,
            param="documents",
            max_tokens=self.max_tokens_per_doc or None,
        )
        return EncodedResponse(request, self._reply)

    def _reply(self, encoded: Encoded) -> Json:
        best_first = np.argsort(-encoded.values, kind="stable").tolist()[: self.top_n or None]
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "model": encoded.model,
            "results": (self._result(index, float(encoded.values[index])) for index in best_first),
            "usage": {"prompt_tokens": encoded.num_tokens, "total_tokens": encoded.num_tokens},
        }

    def _result(self, index: int, score: float) -> Json:
        document = {"document": {"text": self.documents[index]}} if self.return_documents else {}
        return {"index": index, "relevance_score": score, **document}


async def rerank(http: Request) -> Response:
    return await read_body(http, _Rerank, _Rerank.response)


ROUTES = [Route(f"/{version}/rerank", rerank, methods=["POST"]) for version in ("v1", "v2")]
