"""One loaded model's requests. A row waits to start, prefills alone, then steps with the others."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mlxserve.engine.batch import Batch
from mlxserve.engine.commands import ModelSpec
from mlxserve.engine.prefill import Prefiller
from mlxserve.engine.sequence import LONGEST_RIDE, Sequence
from mlxserve.engine.speculation import LookupDrafter, ModelDrafter, Speculator
from mlxserve.errors import first_line
from mlxserve.runner import memory
from mlxserve.runner.model import Model

log = logging.getLogger(__name__)

_PREWARM_CHUNK = 64
_CHUNK_BESIDE_STREAMS = 256
_REPLY_ESTIMATE = 1024


class Scheduler:
    def __init__(self, model: ModelSpec, before_long_work: Callable[[], None]) -> None:
        self.model = model
        self.network = Model(model.checkpoint, model.settings)
        self.prefiller = Prefiller(self.network, model)
        self._settings = settings = model.settings
        self._drafter = None
        if model.draft:
            small = Model(model.draft, settings.model_copy(update={"stream_experts": False}))
            self._drafter = ModelDrafter(
                small,
                len(model.vocabulary),
                min(settings.prefill_size, 512),
                lambda tokens: any(row.tokens is tokens for row in self.rows),
            )
        self.weight_bytes = sum(network.weight_bytes for network in self._networks)
        self._before_long_work = before_long_work
        self._starting: list[Sequence] = []
        self._filling: list[Sequence] = []
        self._batches: list[Batch] = []

    @property
    def rows(self) -> list[Sequence]:
        return [*self._starting, *self._filling, *(row for batch in self._batches for row in batch.rows)]

    def load(self) -> None:
        for network in self._networks:
            network.load(self._before_long_work)

    def has_place(self) -> bool:
        self._retire()
        return len(self.rows) < self._settings.max_concurrency

    def bytes_needed(self, *newcomers: Sequence) -> int:
        """An estimate for the running rows and these. A batch pads each row to its longest."""
        rows = [*self.rows, *newcomers]
        lengths = [len(row.tokens) + min(row.tokens_left, _REPLY_ESTIMATE) for row in rows]
        if not rows:
            return 0
        # Regrouping copies a batch, and for a moment both copies exist.
        padded = [max(lengths)] * 2 * len(rows) if self.network.can_batch and len(rows) > 1 else lengths
        drafting = self._drafter.network.footprint.of(max(lengths)) if self._drafter else 0
        chunk = min(self._settings.prefill_size, max(row.pending for row in rows))
        return (
            sum(map(self.network.footprint.of, padded))
            + drafting
            + chunk * self.network.working_bytes_per_token
        )

    def admit(self, row: Sequence) -> None:
        if self.network.experts:
            row.meters.append(self.network.experts.meter())
        if (mode := self._settings.speculation) != "off":
            drafter = self._drafter if self._drafter and mode != "lookup" else LookupDrafter()
            row.speculator = Speculator(drafter, row.tokens, measures=mode == "auto")
            row.meters.append(row.speculator.timings)
        self._starting.append(row)

    def tick(self) -> None:
        """At most one chunk of prefill, then one step of everything that is decoding."""
        if self._starting or self._filling:
            was_decoding = bool(self._batches)
            self._start()
            if self._prefill() and not was_decoding:
                return  # requests come in bursts, and those that came meanwhile can share the first step
        if self._filling or len(self._batches) != 1 or self._batches[0].must_regroup:
            self._retire()
            self._regroup()
        for batch in list(self._batches):
            with self._failing(batch.rows, batch):
                batch.step()

    @property
    def _networks(self) -> list[Model]:
        return [self.network, *([self._drafter.network] if self._drafter else [])]

    def _start(self) -> None:
        for row in list(self._starting):
            with self._failing([row]):
                if not row.done:
                    if self._waits_for_a_leader(row):
                        continue
                    self.prefiller.resume(row)
                    self._filling.append(row)
            self._starting.remove(row)

    def _waits_for_a_leader(self, row: Sequence) -> bool:
        """A prefix that another row is computing is taken from the cache, once that row has put it there."""
        others = [other for other in self.rows if other not in self._starting and not other.done]
        if not (leader := self.prefiller.leader_for(row, others)):
            return False
        if not self.prefiller.has_reached(leader, row):
            return True
        self._dissolve([batch for batch in self._batches if leader in batch.rows])
        if leader in self._filling:
            self.prefiller.share(leader)
        return False

    def _prefill(self) -> bool:
        """The shortest first, so that an agent does not hold up a chat. True if it finished them all."""
        rows = [row for row in self._filling if not row.done and not row.is_prefilled]
        rows.sort(key=lambda row: row.pending)
        quota = self._settings.prefill_size
        if self._batches:
            quota = min(quota, _CHUNK_BESIDE_STREAMS)
        short = self.prefiller.short_prompts([row for row in rows if self._may_share(row)], quota)
        if len(short) > 1:
            self._before_long_work()
            with self._failing(short):
                quota -= self.prefiller.advance_together(short)
            rows = [row for row in rows if row in self._filling]
        for row in rows:
            quota = min(quota, _PREWARM_CHUNK) if row.job.is_prewarm else quota
            while quota > 0 and not row.done and not row.is_prefilled:
                self._before_long_work()
                with self._failing([row]):
                    quota -= self.prefiller.advance(row, quota)
        return bool(rows) and all(row.is_prefilled for row in rows)

    def _retire(self) -> None:
        self._dissolve([batch for batch in self._batches if batch.must_regroup])
        for row in list(self._filling):
            with self._failing([row]):
                if row.is_prefilled:
                    row.begin_reply()
                if row.done:
                    self._filling.remove(row)
                    if not row.failed:
                        self._before_long_work()
                        self.prefiller.keep(row)

    def _regroup(self) -> None:
        """Rows step as one batch where their caches allow. Otherwise each is a batch, and they take turns."""
        sharing = [batch for batch in self._batches if self._may_share(batch.rows[0])]
        if len(sharing) > 1 or any(row.is_prefilled and self._may_share(row) for row in self._filling):
            self._dissolve(sharing)
            self._retire()
        ready = [row for row in self._filling if row.is_prefilled and not row.done]
        together = [row for row in ready if self._may_share(row)]
        for row in together:
            if len(together) > 1 and row.pending > LONGEST_RIDE:  # a long forced tail, in a pass of its own
                with self._failing([row]):
                    self.prefiller.advance(row, row.pending)
        self._form_batch([row for row in together if not row.done])
        for row in ready:
            if row not in together:
                self._form_batch([row])

    def _form_batch(self, rows: list[Sequence]) -> None:
        if rows:
            self._filling = [row for row in self._filling if row not in rows]
            with self._failing(rows):
                self._batches.append(Batch(self.network, rows))

    def _may_share(self, row: Sequence) -> bool:
        return self.network.can_batch and row.num_computed > 0 and not row.runs_alone

    def _dissolve(self, batches: list[Batch]) -> None:
        for batch in batches:
            with self._failing(batch.rows, batch):
                self._filling += batch.dissolve()
                self._batches.remove(batch)

    @contextmanager
    def _failing(self, rows: list[Sequence], batch: Batch | None = None) -> Iterator[None]:
        """A batch cannot tell whose fault it was, so each of its rows starts again alone from its tokens."""
        try:
            yield
        except Exception as error:
            self._batches = [other for other in self._batches if other is not batch]
            if len(rows) == 1:
                rows[0].fail(error)
            else:
                log.warning("A batch failed, and its requests go on one by one: %s", first_line(error))
                for row in rows:
                    row.runs_alone = True
                self._filling = [row for row in self._filling if row not in rows]
                self._starting += rows
            if "alloc" in str(error) or "memory" in str(error).lower():
                self.prefiller.cache.shrink(self.prefiller.cache.size // 2)
            memory.probe()
