"""OpenAI's embeddings route."""

import base64
from typing import Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.api.encoder_response import EncodedResponse
from mlxserve.api.schemas.body import Body, read_body
from mlxserve.api.schemas.texts import Texts
from mlxserve.config.values import Integer
from mlxserve.core.encoders import Encoded, EncodeRequest, shortened
from mlxserve.core.request import Json
from mlxserve.errors import RequestError


class _Embeddings(Body):
    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1)

    def response(self) -> Response:
        if not self.input:
            raise RequestError("input is empty. Give a text, or a list of texts.", param="input")
        if "" in self.input:
            raise RequestError(
                f"input[{self.input.index('')}] is an empty string. Leave it out.", param="input"
            )
        request = EncodeRequest(
            "embedding", self.model, tuple(self.input), may_cut=False, least_dimensions=self.dimensions or 0
        )
        return EncodedResponse(request, self._reply)

    def _reply(self, encoded: Encoded) -> Json:
        return {
            "object": "list",
            "model": encoded.model,
            "data": (
                {"object": "embedding", "index": index, "embedding": self._written(vector)}
                for index, vector in enumerate(shortened(encoded.values, self.dimensions))
            ),
            "usage": {"prompt_tokens": encoded.num_tokens, "total_tokens": encoded.num_tokens},
        }

    def _written(self, vector: np.ndarray) -> object:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


async def create(http: Request) -> Response:
    return await read_body(http, _Embeddings, _Embeddings.response)
