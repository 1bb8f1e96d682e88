"""`mlxserve bench`."""

import json
import logging
import platform
import re
import statistics
from functools import partial
from importlib.metadata import version

import click

from mlxserve.cli.bench.sweep import QUESTIONS, sweep
from mlxserve.cli.bench.works import WORKS, Stream
from mlxserve.cli.client import Client
from mlxserve.cli.options import current_settings, with_settings
from mlxserve.cli.temporary_server import temporary_server
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models import catalog
from mlxserve.system import host

_US = "mlxserve"
_UNDISTURBED: Json = {"disk_cache_size": 0, "idle_unload": 0}


@with_settings()
@click.command()
@click.option(
    "--work", "works", multiple=True, type=click.Choice(list(WORKS)), help="Repeatable. By default, all."
)
@click.option("--url", "urls", multiple=True, help="Another server to time, as URL or URL#MODEL. Repeatable.")
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="After one to warm up.")
@click.option(
    "--tokens",
    default=128,
    type=click.IntRange(16),
    show_default=True,
    help="In each reply, or each answer of a sweep.",
)
@click.option(
    "--sweep", "budgets", metavar="BUDGETS", help="Instead, score a dozen sums at budgets such as 0,64,256."
)
def bench(
    works: tuple[str, ...],
    urls: tuple[str, ...],
    rounds: int,
    tokens: int,
    budgets: str | None,
    **_flags: object,
) -> None:
    """Time this machine and model: a table on standard error, and JSON on standard output."""
    host.load_fast_blas()
    from mlxserve.cli.bench.bare import bare_loop
    from mlxserve.system import macos

    settings = current_settings()
    found = catalog.fetch(settings.model, settings)
    logging.getLogger("mlxserve").setLevel(logging.WARNING)
    if budgets is not None:
        _sweep(found.name, budgets, tokens, settings.key)
        return
    peers = {url: _peer(url, found.name) for url in urls}
    bare = bare_loop(found, settings.for_model(found.name))
    if not bare:
        click.echo("The bare loop is left out: a second copy of the model would not fit.", err=True)
    results = []
    # No reserve, so that no thought is cut short and every contender makes as many tokens.
    with temporary_server(settings.key, reply_reserve=0, fit_thinking_budget=True, **_UNDISTURBED) as client:
        for name in works or WORKS:
            contenders = {_US: client.stream} | (peers if WORKS[name].has_peers else {})
            contenders |= {"bare loop": bare} if bare and WORKS[name].has_bare_loop else {}
            try:
                results += _race(name, contenders, rounds, tokens)
            except MlxserveError as error:
                click.echo(f"{name:<10} failed: {error}", err=True)
                results.append({"work": name, "error": str(error)})
    about = {
        "model": found.name,
        "chip": macos.device_name(),
        "system": platform.platform(),
        "rounds": rounds,
    }
    versions = {name: version(name) for name in ("mlxserve", "mlx", "mlx-lm")}
    click.echo(json.dumps(about | versions | {"results": results}, indent=1))


def _sweep(model: str, budgets: str, answer_tokens: int, key: str | None) -> None:
    if not re.fullmatch(r"\d{1,6}(,\d{1,6})*", budgets):
        raise MlxserveError("--sweep takes budgets with commas between them, as in 0,64,256.")
    results = []
    with temporary_server(
        key, fit_thinking_budget=False, max_concurrency=len(QUESTIONS), prewarm=False, **_UNDISTURBED
    ) as client:
        chat = partial(client.call, "/v1/chat/completions")
        for row in sweep(chat, list(map(int, budgets.split(","))), answer_tokens):
            results.append(row)
            trial = f"budget {row['budget']:<6} {'with a message' if row['message'] else 'no message':<15}"
            score = f"{row['right']} of {row['questions']} right, {row['unfinished']} unfinished"
            click.echo(f"{trial} {score}, {row['mean_tokens']} tokens each", err=True)
    click.echo(json.dumps({"model": model, "answer_tokens": answer_tokens, "results": results}, indent=1))


def _peer(address: str, model: str) -> Stream:
    url, _, named = address.partition("#")
    client = Client(url)
    client.call("/v1/models")
    return lambda body: client.stream(body | {"model": named or model})


def _race(name: str, contenders: dict[str, Stream], rounds: int, tokens: int) -> list[Json]:
    """They take turns, so that a busy moment hurts all alike."""
    work = WORKS[name]
    turns = [
        {who: work.measure(stream, tokens) for who, stream in contenders.items()} for _ in range(rounds + 1)
    ][1:]
    rows = []
    for who in contenders:
        values = [turn[who] for turn in turns]
        speedup = statistics.median(
            (turn[_US] / turn[who]) ** (-1 if work.unit == "ms" else 1) for turn in turns
        )
        median, low, high = (
            round(value, 2) for value in (statistics.median(values), min(values), max(values))
        )
        row = {"work": name, "contender": who, "unit": work.unit, "median": median, "min": low, "max": high}
        rows.append(row | {"mlxserve_times_faster": round(speedup, 2)})
        comparison = "" if who == _US else f"mlxserve is {speedup:.2f} times as fast"
        click.echo(
            f"{name:<10} {who:<24} {median:>9} {work.unit:<7} {f'({low} to {high})':<22} {comparison}",
            err=True,
        )
    return rows
