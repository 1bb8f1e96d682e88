"""`mlxserve bench`."""

import json
import logging
import platform
import re
from collections.abc import Iterable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import click

from mlxserve.cli.bench.quiz import SCORED, Question, read_questions
from mlxserve.cli.bench.race import NO_DRAFTER, failure, race, rerun_without_drafter
from mlxserve.cli.bench.sweep import BATCH_SIZE, compare_when_sure, pacing_runs, sweep
from mlxserve.cli.bench.works import WORKS, Stream
from mlxserve.cli.client import Client
from mlxserve.cli.help import CommandWithHeadings
from mlxserve.cli.options import current_settings, given_flags, with_settings
from mlxserve.cli.temporary_server import temporary_server
from mlxserve.config.settings import Settings
from mlxserve.core.encoders import SUGGESTED_MODELS
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.models.drafters.choice import choose_drafter
from mlxserve.models.fetch import fetch_default
from mlxserve.models.spec import ModelSpec
from mlxserve.models.table import ModelTable
from mlxserve.system import host

_UNDISTURBED: Json = {"disk_cache_size": 0, "idle_unload": 0}
# No reserve, so that no thought is cut short and every contender makes as many tokens.
_TIMED: Json = {"reply_reserve": 0, "fit_thinking_budget": True, **_UNDISTURBED}
_SCORED: Json = {
    "fit_thinking_budget": False,
    "reasoning_format": "separate",
    "max_concurrency": BATCH_SIZE,
    "max_queue": 2 * BATCH_SIZE,
    "prewarm": False,
    **_UNDISTURBED,
}
_EMBED = "embed"
_PACING_COLUMNS = {
    "Right": "right_promptly",
    "Finished promptly": "finished_promptly",
    "Right with room": "right",
    "Tokens": "tokens",
}
_SURE_COLUMNS = {"Right": "right", "Unfinished": "unfinished", "Thinking tokens": "thinking_tokens"}


@with_settings()
@click.command(cls=CommandWithHeadings, short_help="Time this machine and model.")
@click.option(
    "--work",
    "works",
    multiple=True,
    type=click.Choice([*WORKS, _EMBED]),
    help="Repeatable. By default all, and embed only with --embedding-model.",
)
@click.option("--url", "urls", multiple=True, help="Another server to time, as URL or URL#MODEL. Repeatable.")
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="After one to warm up.")
@click.option(
    "--tokens",
    default=128,
    type=click.IntRange(16),
    show_default=True,
    help="In each reply, or the most in each answer of a sweep.",
)
@click.option(
    "--sweep",
    "budgets",
    metavar="BUDGETS",
    help="Instead, score answers at budgets such as 64,256: paced, or with --stop-thinking-when-sure.",
)
@click.option(
    "--questions",
    "questions_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help='Your own for --sweep, in JSON Lines: {"question": "What is 6 * 7?", "answer": 42}',
)
def bench(
    works: tuple[str, ...],
    urls: tuple[str, ...],
    rounds: int,
    tokens: int,
    budgets: str | None,
    questions_file: Path | None,
    **_flags: object,
) -> None:
    """Time this machine and model: a table on standard error, and JSON on standard output."""
    if budgets is not None:
        _sweep(_parse_budgets(budgets), read_questions((questions_file or SCORED).expanduser()), tokens)
        return
    if questions_file:
        raise MlxserveError("--questions needs --sweep, as in --sweep 64.")
    host.load_fast_blas()
    from mlxserve.cli.bench.bare import bare_loop
    from mlxserve.system import macos

    settings = current_settings()
    found = fetch_default(ModelTable(settings)).checkpoint
    chat_works = [name for name in works or WORKS if name in WORKS]
    embedder = _embedder(settings) if _EMBED in works or (settings.embedding_model and not works) else None
    drafter = choose_drafter(found, settings.for_model(found.name), may_download=True)
    logging.getLogger("mlxserve").setLevel(logging.WARNING)
    peers = {url: _peer(url, found.name) for url in urls}
    bare = bare_loop(found, settings.for_model(found.name)) if chat_works else None
    if chat_works and not bare:
        click.echo("The bare loop is left out: a second copy of the model would not fit.", err=True)
    if drafter:
        click.echo(f"The drafter is {drafter.description}.", err=True)
    results = []
    with temporary_server(settings.key, **_TIMED) as client:
        for name in chat_works:
            rivals = peers if WORKS[name].has_peers else {}
            rivals = rivals | ({"bare loop": bare} if bare and WORKS[name].has_bare_loop else {})
            results += race(name, client.stream, rivals, rounds, tokens)
        if embedder:
            results += _embedding_rows(client, embedder, rounds)
    if drafter:
        results += _without_drafter(results, rounds, tokens, settings.key)
    about = {
        "model": found.name,
        "drafter": drafter.description if drafter else None,
        "chip": macos.device_name(),
        "system": platform.platform(),
        "rounds": rounds,
    }
    versions = {name: version(name) for name in ("mlxserve", "mlx", "mlx-lm")}
    click.echo(json.dumps(about | versions | {"results": results}, indent=1))


def _embedder(settings: Settings) -> ModelSpec:
    if not settings.embedding_model:
        raise MlxserveError(
            f"--work embed needs a model, as in --embedding-model {SUGGESTED_MODELS['embedding']}"
        )
    return fetch_default(ModelTable(settings), "embedding")


def _embedding_rows(client: Client, embedder: ModelSpec, rounds: int) -> list[Json]:
    from mlxserve.cli.bench.embedding import race_embedding

    try:
        return race_embedding(client, embedder, rounds)
    except MlxserveError as error:
        return [failure(_EMBED, error)]


def _without_drafter(results: list[Json], rounds: int, tokens: int, key: str | None) -> list[Json]:
    """A second server starts when the first has ended, so that the two never share the memory."""
    drafted = [row for row in results if "tokens_per_pass" in row]
    if not drafted:
        return []
    try:
        with temporary_server(key, speculate="off", **_TIMED) as client:
            return [rerun_without_drafter(row, client.stream, rounds, tokens) for row in drafted]
    except MlxserveError as error:
        return [failure(row["work"], error, NO_DRAFTER) for row in drafted]


def _parse_budgets(budgets: str) -> list[int]:
    if not re.fullmatch(r"\d{1,6}(, *\d{1,6})*", budgets):
        raise MlxserveError("--sweep takes budgets with commas between them, as in 64,256.")
    return list(map(int, budgets.split(",")))


def _sweep(budgets: list[int], questions: list[Question], room: int) -> None:
    settings = current_settings()
    model = fetch_default(ModelTable(settings)).name
    with temporary_server(settings.key, **_SCORED) as client:
        click.echo(f"{len(questions)} questions, and up to {room} tokens for each answer.", err=True)
        chat = partial(client.call, "/v1/chat/completions")
        if given_flags().get("stop_thinking_when_sure"):
            compared = (row for budget in budgets for row in compare_when_sure(chat, budget, questions, room))
            report: Json = {"results": _shown(compared, _SURE_COLUMNS)}
        else:
            runs = pacing_runs(budgets, settings.for_model(model).reasoning_budget_message)
            no_thinking, *results = _shown(sweep(chat, runs, questions, room), _PACING_COLUMNS)
            report = {"no_thinking": no_thinking, "results": results}
    click.echo(json.dumps({"model": model, "answer_tokens": room, **report}, indent=1))


def _shown(rows: Iterable[Json], columns: dict[str, str]) -> list[Json]:
    """The rows, each of which is printed as it comes."""
    click.echo(" " * 20 + "".join(f"  {heading:>7}" for heading in columns), err=True)
    shown = []
    for row in rows:
        shown.append(row)
        label = row["mode"] + ("" if row["budget"] is None else f" at {row['budget']}")
        cells = (f"  {row[name]:>{max(7, len(heading))}}" for heading, name in columns.items())
        click.echo(label.ljust(20) + "".join(cells), err=True)
    return shown


def _peer(address: str, model: str) -> Stream:
    url, _, named = address.partition("#")
    client = Client(url)
    client.call("/v1/models")
    return lambda body: client.stream(body | {"model": named or model})
