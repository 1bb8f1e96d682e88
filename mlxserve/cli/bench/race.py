"""Timing one work on several contenders. Each row is printed as soon as it is known."""

import statistics
from collections.abc import Iterator

import click

from mlxserve.cli.bench.works import WORKS, Stream
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError

US = "mlxserve"
NO_DRAFTER = "no drafter"


class CountedStream:
    """Our server's stream, which keeps each reply's `timings`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.timings: list[Json] = []

    def __call__(self, body: Json) -> Iterator[Json]:
        timings = None
        for chunk in self._stream(body):
            timings = chunk.get("timings", timings)
            yield chunk
        if timings:
            self.timings.append(timings)

    def counts(self) -> Json:
        names = ("predicted_n", "forward_passes", "draft_n", "draft_n_accepted")
        sums: Json = {name: sum(reply.get(name, 0) for reply in self.timings) for name in names}
        return sums | {"tokens_per_pass": round(sums["predicted_n"] / max(1, sums["forward_passes"]), 2)}


def race(name: str, ours: Stream, rivals: dict[str, Stream], rounds: int, tokens: int) -> list[Json]:
    try:
        values, counts = _measure(name, ours, rivals, rounds, tokens)
    except MlxserveError as error:
        return [failure(name, error)]
    return compare(name, WORKS[name].unit, values, counts)


def compare(name: str, unit: str, values: dict[str, list[float]], counts: Json) -> list[Json]:
    """`values` has each contender's figure for each round."""
    rows = []
    for who, theirs in values.items():
        speedup = statistics.median(
            (our / their) ** (-1 if unit == "ms" else 1)
            for our, their in zip(values[US], theirs, strict=True)
        )
        rows.append(_report(name, unit, who, theirs, speedup, counts if who == US else {}))
    return rows


def rerun_without_drafter(drafted: Json, plain: Stream, rounds: int, tokens: int) -> Json:
    """The two servers cannot take turns, so their medians are compared."""
    name = drafted["work"]
    try:
        values, counts = _measure(name, plain, {}, rounds, tokens)
    except MlxserveError as error:
        return failure(name, error, NO_DRAFTER)
    speedup = drafted["median"] / statistics.median(values[US])
    return _report(name, drafted["unit"], NO_DRAFTER, values[US], speedup, counts)


def failure(name: str, error: MlxserveError, who: str | None = None) -> Json:
    click.echo(f"{name:<10} failed{f' with {who}' if who else ''}: {error}", err=True)
    return {"work": name, "error": str(error)} | ({"contender": who} if who else {})


def _measure(
    name: str, ours: Stream, rivals: dict[str, Stream], rounds: int, tokens: int
) -> tuple[dict[str, list[float]], Json]:
    """They take turns, so that a busy moment hurts all alike."""
    work, counted = WORKS[name], CountedStream(ours)
    contenders: dict[str, Stream] = {US: counted, **rivals}

    def turn() -> dict[str, float]:
        return {who: work.measure(stream, tokens) for who, stream in contenders.items()}

    turn()  # to warm up
    counted.timings.clear()
    turns = [turn() for _ in range(rounds)]
    values = {who: [measured[who] for measured in turns] for who in contenders}
    return values, counted.counts() if work.gains_by_drafts else {}


def _report(name: str, unit: str, who: str, values: list[float], speedup: float, counts: Json) -> Json:
    median, low, high = (round(value, 2) for value in (statistics.median(values), min(values), max(values)))
    remark = "" if who == US else f"mlxserve is {speedup:.2f} times as fast"
    if who == US and counts:
        accepted = f"{counts['draft_n_accepted']} of {counts['draft_n']} drafted tokens accepted"
        remark = f"{counts['tokens_per_pass']:.2f} tokens a pass, {accepted}"
    click.echo(f"{name:<10} {who:<24} {median:>9} {unit:<7} {f'({low} to {high})':<22} {remark}", err=True)
    row = {"work": name, "contender": who, "unit": unit, "median": median, "min": low, "max": high}
    return row | {"mlxserve_times_faster": round(speedup, 2)} | counts
