"""Ollama's two embedding routes."""

import time
from functools import partial

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.api.encoder_response import EncodedResponse
from mlxserve.api.ollama.keep_alive import KeepAlive
from mlxserve.api.schemas.body import read_body
from mlxserve.api.schemas.texts import Texts
from mlxserve.config.values import Integer
from mlxserve.core.encoders import Encoded, EncodeRequest, shortened
from mlxserve.core.request import Json


class _Embed(KeepAlive):
    model: str | None = None
    input: Texts = Field(default_factory=list)
    truncate: bool = True
    dimensions: Integer | None = Field(None, ge=0)

    def response(self) -> Response:
        request = EncodeRequest(
            "embedding",
            self.model,
            tuple(self.input),
            may_cut=self.truncate,
            keep_alive=self.keep_alive,
        )
        return EncodedResponse(request, partial(self._reply, time.perf_counter_ns()))

    def _reply(self, began: int, encoded: Encoded) -> Json:
        return {
            "model": encoded.model,
            "embeddings": (vector.tolist() for vector in shortened(encoded.values, self.dimensions)),
            "total_duration": time.perf_counter_ns() - began,
            "load_duration": int(encoded.waiting_seconds * 1e9),
            "prompt_eval_count": encoded.num_tokens,
        }


class _OlderEmbeddings(KeepAlive):
    model: str | None = None
    prompt: str = ""

    def response(self) -> Response:
        texts = (self.prompt,) if self.prompt else ()
        request = EncodeRequest(
            "embedding", self.model, texts, may_cut=False, param="prompt", keep_alive=self.keep_alive
        )
        return EncodedResponse(
            request, lambda encoded: {"model": encoded.model, "embedding": encoded.values.ravel().tolist()}
        )


async def embed(http: Request) -> Response:
    return await read_body(http, _Embed, _Embed.response)


async def older_embeddings(http: Request) -> Response:
    return await read_body(http, _OlderEmbeddings, _OlderEmbeddings.response)
