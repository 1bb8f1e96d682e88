"""`previous_response_id`, and the store behind it."""

import tracemalloc

import openai
import pytest

from mlxserve.api.openai.responses.store import ResponseStore
from mlxserve.core.limits import MAX_PICTURE_BYTES
from mlxserve.core.pictures import Picture
from mlxserve.core.request import Message
from mlxserve.errors import RequestError
from support.apis import Responses, assert_exact_hit
from support.harness import ANSWER, QUESTION, WEATHER

TOOLS = [{"type": "function", **WEATHER}]


@pytest.fixture
def create(shared, small_toy):
    def create(script="thinker", stream=False, **fields):
        responses = Responses(shared(small_toy("plain", script), thinking_budget=3)).client.responses
        reply = responses.create(model="default", temperature=0, stream=stream, **fields)
        return list(reply)[-1].response if stream else reply

    return create


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_tool_loop_by_id_is_an_exact_hit_each_turn(create, stream, caplog):
    caplog.set_level("INFO", "mlxserve")
    fields = {"script": "caller", "stream": stream, "tools": TOOLS, "instructions": f"Stream: {stream}"}
    reply = create(input="Is it warm?", **fields)
    for _ in range(2):
        result = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "sunny"}
        earlier, reply = reply, create(input=[result], previous_response_id=reply.id, **fields)
        assert (reply.previous_response_id, reply.store) == (earlier.id, True)
        assert_exact_hit(caplog)


def test_messages_are_inherited_but_not_instructions_or_tools(create):
    opening = [{"role": "developer", "content": "Be brief."}, *QUESTION]
    first = create(input=opening, instructions="Be kind.", tools=TOOLS)
    spelled_out = create(input=[*opening, *first.output, *QUESTION])
    for _ in range(2):  # a response can be continued more than once
        by_id = create(input=QUESTION, previous_response_id=first.id)
        assert by_id.usage.input_tokens == spelled_out.usage.input_tokens
        assert by_id.usage.input_tokens_details.cached_tokens == by_id.usage.input_tokens - 1


def test_a_reply_that_was_cut_goes_on_as_one_turn(create):
    cut = create(input="Well?", max_output_tokens=2, reasoning={"effort": "none"})
    rest = create(previous_response_id=cut.id, reasoning={"effort": "none"})
    assert cut.output_text + rest.output_text == ANSWER
    whole = create(input="Well?", reasoning={"effort": "none"})
    lengths = {create(input="Why?", previous_response_id=one.id).usage.input_tokens for one in (rest, whole)}
    assert len(lengths) == 1


def test_an_unknown_or_unstored_id_gets_openais_error(create):
    unstored = create(input="Hi", store=False, previous_response_id=create(input="Hi").id)
    assert unstored.store is False
    for response_id in (unstored.id, "resp_1"):
        with pytest.raises(openai.BadRequestError) as raised:
            create(input="Hi", previous_response_id=response_id, stream=True)
        error = raised.value.body
        assert error.pop("message").startswith(f"Previous response with id '{response_id}' not found.")
        assert error == {
            "type": "invalid_request_error",
            "param": "previous_response_id",
            "code": "previous_response_not_found",
        }


def said(*texts):
    return [Message("user", text * 10_000) for text in texts]


def test_a_history_is_held_once_even_if_it_is_sent_again():
    store = ResponseStore(capacity=100_000)
    for number in range(20):
        assert store.add(str(number), [*said(*"abcde"), Message("assistant", str(number))])
    assert store.conversation("0")[0] is store.conversation("19")[0]


def test_the_least_recently_used_goes_but_not_what_another_needs():
    store = ResponseStore(capacity=45_000)
    for name in ("a", "x", "ab", "ac", "abd"):
        assert store.add(name, said(*name))
    assert not store.add("too large", said(*"vwxyz"))
    assert [store.conversation(name) for name in ("a", "ac", "abd")] == [said("a"), said(*"ac"), said(*"abd")]
    for name in ("x", "too large"):
        with pytest.raises(RequestError, match="not found"):
            store.conversation(name)


@pytest.mark.parametrize(
    "text", ["", "a" * 2000, "é" * 2000, "🤔" * 2000], ids=["empty", "ascii", "latin", "wide"]
)
def test_it_takes_no_more_memory_than_its_capacity(text):
    store = ResponseStore(capacity=500_000)
    tracemalloc.start()
    try:
        for number in range(1500):
            store.add(f"resp_{number:024}", [Message("user", f"{number}{text}"), Message("assistant", "Yes")])
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    ours = [tracemalloc.Filter(True, name) for name in (__file__, "*/store.py", "<string>")]
    assert 50_000 < sum(trace.size for trace in snapshot.filter_traces(ours).traces) <= 500_000


@pytest.mark.parametrize(("megabytes", "fewest_kept"), [(5, 50), (16, 16)])
def test_a_chain_of_screenshots_never_ends(megabytes, fewest_kept):
    store, earlier, data = ResponseStore(), [], "A" * megabytes * 2**20
    for number in range(110):
        picture = Picture(data, "input", "input[0]", is_asked_about=True)
        shown = Message("user", f"{number}{picture.mark}", pictures=(picture,))
        assert store.add(str(number), [*earlier, shown, Message("assistant", "Next")])
        earlier = store.conversation(str(number))
        assert all(message.pictures for message in earlier[::2][-fewest_kept:])
        assert store.picture_bytes <= MAX_PICTURE_BYTES
    assert len(earlier) == 220 and earlier[0].content.startswith("0\n[image omitted: only the latest")
