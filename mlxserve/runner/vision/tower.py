"""A vision tower in memory. It turns a picture into features in slices, and keeps those of recent ones."""

import logging
from collections import OrderedDict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxserve.cache.arrays import eval_sync
from mlxserve.core.pictures import Picture, PlacedPicture
from mlxserve.errors import MlxserveError, first_line
from mlxserve.models.vision import NoVision, VisionSpec, name_in_tower
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.runner.lazy_weights import cast_floats, fill, open_tensors, read_in_slices, weights_of
from mlxserve.runner.patches.layers import install_taps, tapping
from mlxserve.runner.vision.decoding import decoded
from mlxserve.runner.vision.families import open_family
from mlxserve.runner.vision.family import Family

log = logging.getLogger(__name__)

_PREPROCESSING = ThreadPoolExecutor(1, "pictures")
_SECONDS_IN_A_WAIT = 0.01
_SAMPLE_SIZE = (640, 480)


class Tower:
    def __init__(self, family: Family, dtype: mx.Dtype, kept_bytes: int) -> None:
        """The weights stay on disk until the first picture. `kept_bytes` limits the cache of features."""
        self._family, self._dtype, self._kept_bytes = family, dtype, kept_bytes
        self._recent: OrderedDict[str, mx.array] = OrderedDict()
        name = family.spec.checkpoint.name
        self._description = f"The vision tower of {name}"
        log.info("Loading the vision tower of %s", name)
        self._is_loaded = False
        family.spec.checkpoint.files.check()
        self._module = _open_module(family, dtype)
        self._blocks = family.blocks(self._module)
        install_taps(self._blocks)
        self._loading = read_in_slices(weights_of(self._module))

    def encode(self, placed: PlacedPicture) -> Generator[None, None, mx.array]:
        """Returns a row for each image token. It yields after each layer, so that other requests can step."""
        mark = placed.picture.mark
        if mark in self._recent:
            self._recent.move_to_end(mark)
            return self._recent[mark]
        tiles = _PREPROCESSING.submit(self._tiles, placed.picture)
        # Requests share this generator, and `yield from` would let a cancelled one close it.
        for _ in self._loading:
            yield
        if not self._is_loaded:
            self._family.spec.checkpoint.files.check()
            self._is_loaded = True
        while not wait([tiles], _SECONDS_IN_A_WAIT).done:
            yield
        parts = []
        for tile in tiles.result():
            with tapping(self._blocks) as outputs, self._family.naming_the_model():
                parts.append(self._family.features(self._module, tile, self._dtype).astype(self._dtype))
            yield from _evaluate_in_turn(outputs)
            eval_sync(parts[-1])
        eval_sync(features := mx.concatenate(parts))
        mx.clear_cache()
        if len(features) != (expected := placed.layout.tokens.count(self._family.image_token)):
            raise MlxserveError(f"{self._description} gave {len(features)} features for {expected} tokens.")
        if not mx.isfinite(features).all().item():
            raise MlxserveError(
                f"{self._description} gave numbers that are not finite. Try --dtype bfloat16."
            )
        self._keep(mark, features)
        return features

    def _tiles(self, picture: Picture) -> Sequence[Any]:
        with decoded(picture) as image, self._family.naming_the_model():
            return self._family.tiles(image)

    def _keep(self, mark: str, features: mx.array) -> None:
        self._recent[mark] = features
        while sum(each.nbytes for each in self._recent.values()) > self._kept_bytes:
            self._recent.popitem(last=False)


def checked(vision: VisionSpec | NoVision, vocabulary: Vocabulary) -> VisionSpec | NoVision:
    """Finds why the first picture would fail, as far as that shows without reading any weight."""
    if isinstance(vision, VisionSpec):
        family = open_family(vision, vocabulary)
        try:
            with family.naming_the_model():
                family.layout(*_SAMPLE_SIZE)
            _open_module(family, mx.float32)
        except MlxserveError as error:
            return NoVision(f"pictures would fail. {error}")
    return vision


def _open_module(family: Family, dtype: mx.Dtype) -> Any:
    spec, module = family.spec, nn.Module()
    try:
        for name, part in family.build_tower().items():
            setattr(module, name, part)
        stored = open_tensors(spec.files)
        tensors = {name_in_tower(name): tensor for name, tensor in stored.items() if name in spec.tensors}
        fill(module, family.fit_tensors(module, cast_floats(tensors, dtype)))
    except Exception as error:
        raise MlxserveError(
            f"Cannot load the vision tower of {spec.checkpoint.name}: {first_line(error)}"
        ) from error
    return module


def _evaluate_in_turn(outputs: list[mx.array]) -> Iterator[None]:
    while outputs:  # popping frees each output, or those of all layers would stay in memory
        eval_sync(outputs.pop(0))
        yield
