"""`mlxserve status`."""

import json

import click

from mlxserve.cli.client import CONNECTION_FLAGS, Client
from mlxserve.cli.options import current_settings, json_option, with_settings
from mlxserve.core.request import Json
from mlxserve.server.request_log import client_label
from mlxserve.system.host import format_bytes


@with_settings(*CONNECTION_FLAGS)
@click.command()
@json_option
def status(as_json: bool, **_flags: object) -> None:
    """Say what the running server is doing."""
    client = Client.of(current_settings())
    state = client.call("/v1/status") | {"requests": client.call("/v1/requests")["data"]}
    if as_json:
        click.echo(json.dumps({"url": client.url, **state}, indent=2))
        return
    loaded = ", ".join(f"{name} ({format_bytes(size)})" for name, size in state["loaded"].items())
    used, capacity, cache = (
        format_bytes(state[f"{kind}_bytes"]) for kind in ("memory", "memory_capacity", "cache")
    )
    click.echo(f"mlxserve {state['version']} at {client.url}: {state['status']}")
    click.echo(f"Loaded    {loaded or 'nothing; the next request loads its model'}")
    click.echo(f"Thinking  {_thinking(state)}")
    click.echo(f"Requests  {state['active_requests']} running or waiting")
    for request in state["requests"]:
        click.echo(f"          {_request_line(request)}")
    click.echo(f"Memory    {used} of {capacity}, with {cache} of prompt cache")
    for rank in state.get("ranks", ()):
        used, capacity = format_bytes(rank["memory_bytes"]), format_bytes(rank["capacity_bytes"])
        click.echo(f"Rank {rank['rank']:<5}{used} of {capacity}, for {rank['share']}")
    if state["config_changed"]:
        click.echo("Config    The file has changed since the server started. Restart the server to apply it.")


def _request_line(request: Json) -> str:
    budget = f" of {request['thinking_budget']}" if request["has_budget"] else ""
    thought = f", thought {request['thinking_tokens']}{budget}" if request["thinking_tokens"] else ""
    return (
        f"{request['id']} from {client_label(request['client'])} for {request['model']}: {request['state']}, "
        f"{request['seconds']} s old, prompt {request['prompt_tokens']}{thought}"
    )


def _thinking(state: Json) -> str:
    """The limits on thinking for a request to the default model that sets none of its own."""
    ceiling, seconds = state["max_thinking_budget"], state["thinking_seconds"]
    budget = min((limit for limit in (state["thinking_budget"], ceiling) if limit is not None), default=None)
    parts = ["no budget" if budget is None else f"a budget of {budget}"]
    if ceiling is not None:
        parts.append(
            f"which a request can raise to {ceiling}" if ceiling != budget else "which no request can raise"
        )
    if seconds is not None:
        parts.append(f"at most {seconds:g} s")
    if state["pace_thinking"]:
        parts.append("paced")
    if state["stop_thinking_when_sure"]:
        parts.append("until the model is sure")
    return ", ".join(parts)
