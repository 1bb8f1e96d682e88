"""How good the answers are at each budget, with each way of ending a thought."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from mlxserve.cli.bench.quiz import Question
from mlxserve.core.request import Json
from mlxserve.errors import BudgetTooLarge
from mlxserve.thinking.pacing import UNPACED

BATCH_SIZE = 64
PROMPT_ANSWER_TOKENS = 16
"""An answer of up to this many is finished promptly. The questions ask for a number or a word."""
_ROOM_FOR_PACING = 160  # it leaves out a wording that would take over half of the answer's room
_PLAIN = {
    "enable_thinking": True,
    "pace_thinking": False,
    "thinking_cut": "exact",
    "thinking_opening_message": "",
    "reasoning_budget_message": "",
}

Chat = Callable[[Json], Json]


@dataclass(frozen=True)
class Run:
    """One way of asking all the questions."""

    mode: str
    budget: int | None
    fields: Json
    wrap_up: str = ""


def plain_run(budget: int) -> Run:
    return Run("plain cut", budget, _PLAIN | {"thinking_budget": budget})


def pacing_runs(budgets: Sequence[int], own_wrap_up: str = "") -> list[Run]:
    """Pacing takes the server's own wordings and cut, if it has any, so that they can be tried."""
    runs = [Run("no thinking", None, {"enable_thinking": False})]
    wrap_up = own_wrap_up or UNPACED.built_in_wrap_up
    for budget in budgets:
        paced = {"enable_thinking": True, "thinking_budget": budget, "pace_thinking": True}
        runs += [plain_run(budget), Run("paced", budget, paced, wrap_up if budget else own_wrap_up)]
    return runs


def compare_when_sure(chat: Chat, budget: int, questions: Sequence[Question], room: int) -> Iterator[Json]:
    """Thoughts of up to `budget`, those that stop when sure, and a plain cut that costs as much as they."""
    plain = plain_run(budget)
    when_sure = Run("when sure", budget, plain.fields | {"stop_thinking_when_sure": True})
    whole, sure = sweep(chat, [plain, when_sure], questions, room)
    yield from (whole, sure)
    lengths = [reply["thinking_tokens"] for reply in whole["replies"]]
    equal = bisect.bisect_left(
        range(budget), sure["thinking_tokens"], key=lambda cut: sum(min(cut, length) for length in lengths)
    )
    if equal < budget:
        yield from sweep(chat, [plain_run(equal)], questions, room)


def sweep(chat: Chat, runs: Sequence[Run], questions: Sequence[Question], room: int) -> Iterator[Json]:
    """Each answer has `room` tokens to ramble in. All runs share one batch, which so stays full."""
    limits = [_least_limit(chat, run) + room + _ROOM_FOR_PACING * (run.mode == "paced") for run in runs]
    pool = ThreadPoolExecutor(BATCH_SIZE)
    try:
        asked = [
            [pool.submit(chat, _body(question.question, run, limit)) for question in questions]
            for run, limit in zip(runs, limits, strict=True)
        ]
        for run, replies in zip(runs, asked, strict=True):
            pairs = zip(questions, replies, strict=True)
            yield _summary(run, [_mark(question, reply.result(), room) for question, reply in pairs])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _body(question: str, run: Run, limit: int) -> Json:
    """The log-probabilities are only counted: there is one for each token of the answer."""
    messages = [{"role": "user", "content": question}]
    usual = {"temperature": 0, "max_tokens": limit, "logprobs": True, "stop_thinking_when_sure": False}
    return {"messages": messages, **usual, **run.fields}


def _least_limit(chat: Chat, run: Run) -> int:
    """What the budget and the forced tokens take. The server's refusal says that, and costs no pass."""
    if run.budget is None:
        return 1
    try:
        chat(_body("Hi", run, 1))
    except BudgetTooLarge as error:
        return error.least_max_tokens
    return 1


def _mark(question: Question, reply: Json, room: int) -> Json:
    [choice] = reply["choices"]
    text, length = choice["message"]["content"] or "", len(choice["logprobs"]["content"])
    is_finished = choice["finish_reason"] == "stop" and length <= room
    return {
        "question": question.question,
        "thought": choice["message"].get("reasoning_content"),
        "ended_by": reply["thinking"]["ended_by"],
        "thinking_tokens": reply["thinking"]["tokens"] + reply["timings"].get("trial_tokens", 0),
        "answer": text,
        "is_finished": is_finished,
        "is_prompt": is_finished and length <= PROMPT_ANSWER_TOKENS,
        "is_right": is_finished and question.is_answered_by(text),
        "tokens": reply["usage"]["completion_tokens"] - max(0, length - room),  # a short thought leaves more
    }


def _summary(run: Run, replies: list[Json]) -> Json:
    tokens = sum(reply["tokens"] for reply in replies)
    return {
        "mode": run.mode,
        "budget": run.budget,
        "message": run.wrap_up,
        "questions": len(replies),
        "right_promptly": sum(reply["is_right"] and reply["is_prompt"] for reply in replies),
        "finished_promptly": sum(reply["is_prompt"] for reply in replies),
        "right": sum(reply["is_right"] for reply in replies),
        "unfinished": sum(not reply["is_finished"] for reply in replies),
        "thinking_tokens": sum(reply["thinking_tokens"] for reply in replies),
        "tokens": tokens,
        "mean_tokens": round(tokens / len(replies), 1),
        "replies": replies,
    }
