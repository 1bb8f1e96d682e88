"""A chat that outgrows the context loses its oldest turns, if it asks to."""

import pytest

from mlxserve.chat.truncation import truncated
from mlxserve.core.request import Message, ToolCall
from support.harness import ANSWER, filler, user

SYSTEM = Message("system", "Be brief.")
CONTEXT = 1000


def kept_of(messages, max_tokens=0):
    def count(some):
        return sum(len(each.content) for each in some)

    return truncated(tuple(messages), count, CONTEXT, max_tokens)


def round_of_calls(number):
    calls = tuple(ToolCall(f"{number}{side}", "look", "") for side in "ab")
    return [
        Message("assistant", tool_calls=calls),
        *(Message("tool", "r" * 30, tool_call_id=call.id) for call in calls),
    ]


@pytest.mark.parametrize(("system_length", "turns_that_fit"), [(0, 20), (500, 10), (730, 6)])
def test_most_requests_of_a_growing_chat_begin_like_the_one_before(system_length, turns_that_fit):
    messages, starts = [system := Message("system", "s" * system_length)], []
    for number in range(200):
        messages.append(Message("user", f"{number:20}"))
        kept = kept_of(messages)
        assert kept[0] is system and kept[1].role == "user" and list(kept[1:]) == messages[1 - len(kept) :]
        assert len(kept) / 2 >= min(number + 1, turns_that_fit / 3)
        starts.append(int(kept[1].content))
        messages.append(Message("assistant", "a" * 30))
    assert starts == sorted(starts) and len(set(starts)) <= 200 * 3 / turns_that_fit


def test_a_long_system_message_leaves_room_for_both_history_and_a_reply():
    turns = [Message(("user", "assistant")[number % 2], "t" * 20) for number in range(21)]
    short, long = ([Message("system", "s" * 760), *turns[:length]] for length in (5, 21))
    assert kept_of(short, CONTEXT) == tuple(short)
    assert 4 <= len(kept_of(long, CONTEXT)) <= 10


def test_a_long_run_of_calls_keeps_its_question_and_each_call_its_results():
    question = Message("user", "Fix it.")
    kept = kept_of(
        [SYSTEM, question, *(message for number in range(50) for message in round_of_calls(number))]
    )
    assert kept[:2] == (SYSTEM, question) and 16 < len(kept) < 52
    calls = [call.id for message in kept for call in message.tool_calls]
    assert (
        calls == [message.tool_call_id for message in kept if message.role == "tool"] and calls[-1] == "49b"
    )


def test_a_message_between_a_call_and_its_result_is_no_place_to_cut():
    call, *results = round_of_calls(0)
    messages = [
        Message("user", "u" * 2000),
        call,
        Message("user", "Hurry."),
        *results,
        Message("user", "So?"),
    ]
    assert kept_of(messages) == (messages[-1],)


@pytest.mark.parametrize(
    ("route", "field", "asks", "forbids"),
    [
        ("/v1/responses", "input", {"truncation": "auto"}, {"truncation": "disabled"}),
        ("/api/chat", "messages", {"truncate": True}, {"truncate": False}),
    ],
)
def test_a_request_or_a_setting_asks_for_it(shared, small_toy, route, field, asks, forbids):
    """The history is far past the length at which a request is refused unread."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": filler(100, str(n))} for n in range(201)]
    body = {field: turns, "stream": False, "thinking_budget": 0, "temperature": 0}
    strict, lenient = (shared(small_toy(), context_size=600, truncate_history=each) for each in (False, True))
    for server, fields, status in (
        (strict, {}, 400),
        (strict, asks, 200),
        (lenient, {}, 200),
        (lenient, forbids, 400),
    ):
        response = server.http.post(route, json=body | fields)
        assert response.status_code == status and (ANSWER if status == 200 else "too long") in response.text


def test_a_question_that_is_too_long_by_itself_is_still_refused(shared, small_toy):
    server = shared(small_toy(), context_size=600, truncate_history=True)
    assert "too long" in server.post([user(filler(700))]).text
