"""How a budget and a wrap-up message change the answers to a dozen sums."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError

WRAP_UP = "I must give the final answer now."
QUESTIONS = {
    "17 * 23": 17 * 23,
    "48 * 37": 48 * 37,
    "86 * 79": 86 * 79,
    "123 * 45": 123 * 45,
    "317 * 68": 317 * 68,
    "4096 - 1789": 4096 - 1789,
    "738 + 659 + 284": 738 + 659 + 284,
    "1344 / 56": 1344 // 56,
    "15% of 860": 860 * 15 // 100,
    "(27 + 58) * 14": (27 + 58) * 14,
    "29 * 31 - 450": 29 * 31 - 450,
    "13 * 14 * 15": 13 * 14 * 15,
}

Chat = Callable[[Json], Json]


def sweep(chat: Chat, budgets: Sequence[int], answer_tokens: int) -> Iterator[Json]:
    for budget in budgets:
        for message in ("", WRAP_UP):
            yield _trial(
                chat, {"thinking_budget": budget, "reasoning_budget_message": message}, answer_tokens
            )


def _trial(chat: Chat, fields: Json, answer_tokens: int) -> Json:
    def ask(question: str, limit: int) -> Json:
        messages = [{"role": "user", "content": f"What is {question}? Reply with only the number."}]
        return chat(
            {"messages": messages, "temperature": 0, "max_tokens": limit, "enable_thinking": True, **fields}
        )

    least = 1
    try:
        ask("1 + 1", least)
    except MlxserveError as error:  # which says what the budget and the tail take, so all get the same room
        if not (needed := re.search(r"max_tokens >= (\d+)", str(error))):
            raise
        least = int(needed[1])
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        replies = list(pool.map(lambda question: ask(question, least + answer_tokens), QUESTIONS))
    choices = [reply["choices"][0] for reply in replies]
    finished = [
        choice["message"]["content"] if choice["finish_reason"] == "stop" else None for choice in choices
    ]
    return {
        "budget": fields["thinking_budget"],
        "message": fields["reasoning_budget_message"],
        "questions": len(QUESTIONS),
        "right": sum(
            _last_number(text) == right for text, right in zip(finished, QUESTIONS.values(), strict=True)
        ),
        "unfinished": finished.count(None),
        "mean_tokens": round(sum(reply["usage"]["completion_tokens"] for reply in replies) / len(replies), 1),
    }


def _last_number(text: str | None) -> float | None:
    numbers = re.findall(r"\d+(?:\.\d+)?", (text or "").replace(",", ""))
    return float(numbers[-1]) if numbers else None
