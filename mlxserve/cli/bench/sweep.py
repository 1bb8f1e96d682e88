"""How good the answers are with no thinking, and at each budget with the plain cut and with pacing."""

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

Chat = Callable[[Json], Json]


@dataclass(frozen=True)
class Trial:
    mode: str
    budget: int | None
    fields: Json
    wrap_up: str = ""


def trials_for(budgets: Sequence[int], own_wrap_up: str = "") -> list[Trial]:
    """Pacing takes the server's own wordings and cut, if it has any, so that they can be tried."""
    plain = {"thinking_cut": "exact", "thinking_opening_message": "", "reasoning_budget_message": ""}
    trials = [Trial("no thinking", None, {"enable_thinking": False})]
    wrap_up = own_wrap_up or UNPACED.built_in_wrap_up
    for budget in budgets:
        thinking = {"enable_thinking": True, "thinking_budget": budget}
        trials.append(Trial("plain cut", budget, thinking | plain | {"pace_thinking": False}))
        trials.append(
            Trial("paced", budget, thinking | {"pace_thinking": True}, wrap_up if budget else own_wrap_up)
        )
    return trials


def sweep(chat: Chat, trials: Sequence[Trial], questions: Sequence[Question], room: int) -> Iterator[Json]:
    """Each answer has `room` tokens to ramble in. All trials share one batch, which so stays full."""
    limits = [
        _least_limit(chat, trial) + room + _ROOM_FOR_PACING * (trial.mode == "paced") for trial in trials
    ]
    pool = ThreadPoolExecutor(BATCH_SIZE)
    try:
        asked = [
            [pool.submit(chat, _body(question.question, trial, limit)) for question in questions]
            for trial, limit in zip(trials, limits, strict=True)
        ]
        for trial, replies in zip(trials, asked, strict=True):
            pairs = zip(questions, replies, strict=True)
            yield _summary(trial, [_mark(question, reply.result(), room) for question, reply in pairs])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _body(question: str, trial: Trial, limit: int) -> Json:
    """The log-probabilities are only counted: there is one for each token of the answer."""
    messages = [{"role": "user", "content": question}]
    return {"messages": messages, "temperature": 0, "max_tokens": limit, "logprobs": True, **trial.fields}


def _least_limit(chat: Chat, trial: Trial) -> int:
    """What the budget and the forced tokens take. The server's refusal says that, and costs no pass."""
    if trial.budget is None:
        return 1
    try:
        chat(_body("Hi", trial, 1))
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
        "answer": text,
        "is_finished": is_finished,
        "is_prompt": is_finished and length <= PROMPT_ANSWER_TOKENS,
        "is_right": is_finished and question.is_answered_by(text),
        "tokens": reply["usage"]["completion_tokens"] - max(0, length - room),  # a short thought leaves more
    }


def _summary(trial: Trial, replies: list[Json]) -> Json:
    tokens = sum(reply["tokens"] for reply in replies)
    return {
        "mode": trial.mode,
        "budget": trial.budget,
        "message": trial.wrap_up,
        "questions": len(replies),
        "right_promptly": sum(reply["is_right"] and reply["is_prompt"] for reply in replies),
        "finished_promptly": sum(reply["is_prompt"] for reply in replies),
        "right": sum(reply["is_right"] for reply in replies),
        "unfinished": sum(not reply["is_finished"] for reply in replies),
        "tokens": tokens,
        "mean_tokens": round(tokens / len(replies), 1),
        "replies": replies,
    }
