"""The prompt cache driven by hand, with no model. A token's entry is the token, so a wrong one shows."""

import math
import zlib
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

from mlxserve.cache.disk import DiskTier
from mlxserve.cache.entry import CacheEntry, Snapshot, Span
from mlxserve.cache.folder import CacheFolder
from mlxserve.cache.index import DiskIndex
from mlxserve.cache.model_cache import ModelCache
from mlxserve.cache.prompt_cache import PromptCache

TOKEN_BYTES, SNAPSHOT_BYTES = 64, 40_000
MODELS = {"plain": False, "hybrid": True}


def text(length, seed):
    return np.random.default_rng(zlib.crc32(str(seed).encode())).integers(1, 2**20, length, np.int32)


def joined(*parts):
    return np.concatenate(parts)


def entries_of(tokens):
    return mx.contiguous(mx.broadcast_to(mx.array(tokens)[:, None], (1, 1, len(tokens), TOKEN_BYTES // 4)))


def state_after(tokens):
    return mx.full((SNAPSHOT_BYTES // 4,), zlib.crc32(tokens.tobytes()), mx.uint32)


class Store:
    """What a server has of the prompt cache, for a plain model and a hybrid one."""

    def __init__(self, root, memory=10**9, disk=10**9):
        self.root, self.memory, self.disk = Path(root), memory, disk
        self.room, self.awaited = math.inf, []
        self.start()

    def start(self):
        self.cache, self.index = PromptCache(), DiskIndex(self.root, self.disk)
        for name, needs_snapshots in MODELS.items():
            folder = CacheFolder(
                self.root,
                SimpleNamespace(name=name, config={}, weight_files=[], folder=self.root, adapter=None),
            )
            disk = DiskTier(self.index, folder, "int32", needs_snapshots) if self.disk else None
            self.cache.add_model(ModelCache(name, self.memory, needs_snapshots, disk))

    def save(self, unloading=None):
        while self.cache.save_slice(unloading):
            pass

    def restart(self):
        for name in MODELS:
            self.save(name)
        self.start()

    def squeeze(self, room):
        self.cache.shrink(room)
        self._finish()
        assert self.cache.size <= room

    def cached(self, model, tokens):
        """How much of `tokens` is found. What is found must be right."""
        hits = []

        def reading():
            hits.append((yield from self.cache.models[model].read(tokens, len(tokens) + 1)))

        self.cache.enqueue(reading())
        self._finish()
        [hit] = hits
        if found := hit.length:
            assert mx.array_equal(hit.buffers["0.0"][:, :, :found], entries_of(tokens[:found]))
            assert not MODELS[model] or mx.array_equal(
                hit.snapshot.arrays["1.0"], state_after(tokens[:found])
            )
        return found

    def turn(self, model, tokens, points=(), *, is_prewarm=False):
        """A request whose prompt and reply are `tokens`. Returns how many were cached."""
        cached = self.cached(model, tokens)
        taken = [at for at in (*points, len(tokens)) if MODELS[model] and at >= cached]
        snapshots = {at: Snapshot({"1.0": state_after(tokens[:at])}) for at in taken}
        entry = CacheEntry(tokens, [Span(0, len(tokens), {"0.0": entries_of(tokens)})], snapshots)
        share = self.cache.models[model]
        self.cache.enqueue(self.cache.store(share, entry, [*points, cached], is_prewarm=is_prewarm))
        self._finish()
        assert self.cache.size <= self.memory
        return cached

    @property
    def files(self):
        return {file.name: file.stat().st_size for file in self.root.glob("*/*")}

    def _finish(self):
        while self.cache.advance(self.room, lambda: self.awaited):
            pass
