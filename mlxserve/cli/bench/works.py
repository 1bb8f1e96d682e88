"""Each work is one number, measured on any OpenAI-compatible server."""

import secrets
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError

Stream = Callable[[Json], Iterable[Json]]
"""From a chat request to its chunks."""

PARALLEL = 4
STORY = "Write a very long story about a beekeeper."
PASSAGE = (
    "The hives stood in a row behind the mill. Each May the beekeeper lifted their lids, counted the "
    "frames of brood and marked the young queens with a dot of paint. Clover gave pale honey in June, and "
    "chestnut gave a dark and bitter one in August. What the market did not take she traded for flour. "
)
COPY = f"Repeat the following text word for word:\n\n{PASSAGE}"


@dataclass(frozen=True)
class Timed:
    first: float
    last: float
    tokens: int
    prompt_tokens: int
    turn: Json

    @property
    def rate(self) -> float:
        if self.tokens < 2 or self.last <= self.first:
            raise MlxserveError("A reply was too short to time.")
        return (self.tokens - 1) / (self.last - self.first)


def fresh(text: str) -> list[Json]:
    """No cache has seen it."""
    return [{"role": "user", "content": f"{secrets.token_hex(3)} {text}"}]


def timed(stream: Stream, messages: list[Json], limit: int, **fields: object) -> Timed:
    began, arrivals = time.perf_counter(), []
    usage: Json = {}
    turn = {"role": "assistant", "content": "", "reasoning_content": ""}
    for chunk in stream({"messages": messages, "max_tokens": limit, "temperature": 0, **fields}):
        usage = chunk.get("usage") or usage
        delta = chunk["choices"][0].get("delta", {}) if chunk.get("choices") else {}
        content = delta.get("content") or ""
        thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
        if content or thought:
            arrivals.append(time.perf_counter() - began)
            turn["content"] += content
            turn["reasoning_content"] += thought
    arrivals = arrivals or [time.perf_counter() - began]
    return Timed(
        arrivals[0],
        arrivals[-1],
        usage.get("completion_tokens", len(arrivals)),
        usage.get("prompt_tokens", 0),
        turn,
    )


def _decode(stream: Stream, tokens: int) -> float:
    return timed(stream, fresh(STORY), tokens).rate


def _copy(stream: Stream, tokens: int) -> float:
    return timed(stream, fresh(COPY), tokens, chat_template_kwargs={"enable_thinking": False}).rate


def _parallel(stream: Stream, tokens: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(PARALLEL) as pool:
        total = sum(pool.map(lambda _: timed(stream, fresh(STORY), tokens).tokens, range(PARALLEL)))
    return total / (time.perf_counter() - began)


def _prefill(stream: Stream, _tokens: int) -> float:
    reply = timed(stream, fresh(PASSAGE * 8), 4)
    if not reply.prompt_tokens:
        raise MlxserveError("A server did not report its usage.")
    return reply.prompt_tokens / reply.first


def _next_turn(stream: Stream, tokens: int) -> float:
    opening = fresh(PASSAGE * 8 + "Sum this up.")
    turn = timed(stream, opening, tokens, reasoning={"max_tokens": tokens // 2}).turn
    time.sleep(1)  # the user reads
    return 1000 * timed(stream, [*opening, turn, {"role": "user", "content": "Why?"}], 4).first


def _budget_cost(stream: Stream, tokens: int) -> float:
    """Above 1, the budget is free."""
    capped = timed(stream, fresh(STORY), tokens, reasoning={"max_tokens": tokens}).rate
    return capped / _decode(stream, tokens)


@dataclass(frozen=True)
class Work:
    measure: Callable[[Stream, int], float]
    unit: str = "tok/s"
    has_bare_loop: bool = False
    has_peers: bool = True
    gains_by_drafts: bool = False


WORKS = {
    "decode": Work(_decode, has_bare_loop=True, gains_by_drafts=True),
    "copy": Work(_copy, has_bare_loop=True, gains_by_drafts=True),
    "prefill": Work(_prefill, has_bare_loop=True),
    "parallel": Work(_parallel, gains_by_drafts=True),
    "next-turn": Work(_next_turn, "ms"),
    "budget": Work(_budget_cost, "x none", has_peers=False),
}
