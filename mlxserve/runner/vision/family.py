"""What each family of vision models must supply. mlx-vlm is imported only once a picture has come."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx

from mlxserve.cache.adapters import Arrays
from mlxserve.core.pictures import Picture, PictureLayout, PlacedPicture
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models.vision import VisionSpec
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.runner.vision.decoding import decoded

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_IMAGE_TOKENS = 2048
_MOST_LAYOUTS = 512


class Row(NamedTuple):
    """One sequence's part of a forward pass."""

    pictures: tuple[PlacedPicture, ...]
    start: int
    width: int

    @property
    def picture(self) -> PlacedPicture | None:
        """The picture that this row's tokens belong to, if any. Such a row has the pass to itself."""
        return next((each for each in self.pictures if each.start <= self.start < each.end), None)


class Family(ABC):
    margin = ""

    def __init__(self, spec: VisionSpec, vocabulary: Vocabulary) -> None:
        self.spec, self.vocabulary = spec, vocabulary
        self.config: Json = spec.checkpoint.config
        self._layouts: dict[str, PictureLayout] = {}

    @property
    def image_token(self) -> int:
        return int(self.config["image_token_id"])

    @property
    @abstractmethod
    def patches_per_token(self) -> int: ...

    # The image processor. It makes no MLX array, so any thread may use it.

    @cached_property
    def fingerprint(self) -> str:
        """A tower's own file counts here, not among the weights, so stored text outlives a change to it."""
        checkpoint = self.spec.checkpoint
        stamps = [checkpoint.files.stamps[file] for file in checkpoint.tower_files]
        return json.dumps([self.spec.processor_config, self.spec.image_tokens, *stamps], sort_keys=True)

    def measure(self, picture: Picture) -> PictureLayout:
        """Agents send every screenshot again with each turn, so one is decoded only the first time."""
        if layout := self._layouts.get(picture.mark):
            return layout
        with decoded(picture) as image:
            width, height = image.size
        with self.naming_the_model():
            try:
                layout = self.layout(width, height)
            except ValueError as error:
                raise picture.error(
                    f"the model cannot take {width} by {height} pixels: {first_line(error)}."
                ) from None
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        self._layouts[picture.mark] = layout
        return layout

    @contextlib.contextmanager
    def naming_the_model(self) -> Iterator[None]:
        """Image processors and towers check none of their settings, so a wrong one fails deep inside them."""
        try:
            yield
        except MlxserveError:
            raise
        except Exception as error:
            raise MlxserveError(
                f"{self.spec.checkpoint.name} cannot process pictures with the settings in its files: "
                f"{first_line(error)}"
            ) from error

    @abstractmethod
    def layout(self, width: int, height: int) -> PictureLayout: ...

    @abstractmethod
    def tiles(self, image: "Image") -> Sequence[Any]:
        """The input of each pass of the tower, in NumPy arrays."""

    # The tower

    @abstractmethod
    def build_tower(self) -> dict[str, Any]:
        """The tower's modules, by the names that their tensors begin with."""

    @abstractmethod
    def fit_tensors(self, tower: Any, tensors: Arrays) -> Arrays:
        """Convert the tensors from a publisher's or a converter's layout to mlx-vlm's."""

    @abstractmethod
    def blocks(self, tower: Any) -> Sequence[Any]:
        """The layers after each of which other work gets a turn."""

    @abstractmethod
    def features(self, tower: Any, tile: Any, dtype: mx.Dtype) -> mx.array:
        """The lazy features of one tile, with a row for each image token."""

    # The language model

    def embed(
        self, trunk: Any, tokens: mx.array, is_image: mx.array, features: mx.array
    ) -> tuple[mx.array, mx.array]:
        """The tokens and embeddings to feed. `features` has a row for each token, whether image or not."""
        return tokens, mx.where(is_image[..., None], features, trunk.embed_tokens(tokens))

    def attending(self, trunk: Any, rows: list[Row]) -> contextlib.AbstractContextManager[None]:
        """Adjust positions or masks for a pass in which a row has a picture anywhere in its prompt."""
        return contextlib.nullcontext()
