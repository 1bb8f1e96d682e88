"""A model that is still on the hub, as a temporary folder that can be measured like any other.

Its weight files have their real headers and sizes, and holes where the numbers would be. Opening a model
reads only shapes, so the engine's own rules apply to it. It must never be loaded.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlxserve.models import hub
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.drafters import mtp
from mlxserve.models.files import CODE, NEEDED_FILES, OPTIONAL_FILES
from mlxserve.models.hub_cache import matching
from mlxserve.models.hub_errors import ask_hub
from mlxserve.models.shards import WEIGHTS

_REQUESTS_AT_ONCE = 8


@contextlib.contextmanager
def preview(listing: hub.Listing, *, with_code: bool = False) -> Iterator[Checkpoint]:
    weights = matching(listing.files, [WEIGHTS])
    wanted = matching(listing.files, [*NEEDED_FILES, *OPTIONAL_FILES, *([CODE] if with_code else [])])
    with tempfile.TemporaryDirectory(prefix="mlxserve-preview-") as scratch:
        folder = Path(scratch)

        def fetch(name: str) -> None:
            write = _download if name in wanted and name not in weights else _write_hollow_weights
            ask_hub(listing.model, lambda: write(listing, folder, name))

        with disable_progress_bars(), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(fetch, wanted))
            tower = listing.tower_files(Checkpoint.read(listing.model, folder))
            list(pool.map(fetch, tower))
            checkpoint = Checkpoint.read(listing.model, folder)
            for name in mtp.sidecar_names(checkpoint) if mtp.may_have_head(checkpoint) else ():
                if name in listing.files:
                    fetch(name)
        yield replace(checkpoint, size=sum((weights | tower).values()))


def _download(listing: hub.Listing, folder: Path, name: str) -> None:
    huggingface_hub.hf_hub_download(listing.model, name, revision=listing.revision, local_dir=folder)


def _write_hollow_weights(listing: hub.Listing, folder: Path, name: str) -> None:
    parsed = huggingface_hub.parse_safetensors_file_metadata(listing.model, name, revision=listing.revision)
    tensors = {
        key: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
        for key, tensor in parsed.tensors.items()
    }
    header = json.dumps({"__metadata__": parsed.metadata or {}, **tensors}).encode()
    data_size = max((tensor.data_offsets[1] for tensor in parsed.tensors.values()), default=0)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + data_size)
