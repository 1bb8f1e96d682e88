"""The same scenarios over all four APIs, and then what is particular to each."""

import itertools
import json
import re

import anthropic
import openai
import pytest

import toys
from apis import APIS, Messages, Ollama, Responses
from harness import ANSWER, QUESTION, filler, first_thoughts, user
from mlxserve.runner.model import Model


@pytest.fixture(params=APIS, ids=lambda api: api.__name__)
def api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def question(request):
    """One that a shared server has not seen."""
    return user(f"{request.node.callspec.id}: what is six times seven?")


def last_hit(caplog):
    """The last prompt's cached tokens, and the length of the whole turn before it."""
    lines = re.findall(r"prompt (\d+) \((\d+) cached.*?reply (\d+)", caplog.text)
    return int(lines[-1][1]), int(lines[-2][0]) + int(lines[-2][2])


def test_a_capped_turn_comes_back_as_an_exact_hit(shared, small_toy, api, stream, question, caplog):
    caplog.set_level("INFO", "mlxserve")
    client = api(shared(small_toy("hybrid")))
    turn = client.ask([question], stream=stream, thinking_budget=6, reasoning_budget_message="Enough.")
    assert (turn.reasoning, turn.content) == (f"{first_thoughts(6)[0]}\nEnough.", ANSWER)
    assert turn.report == {"budget": 6, "tokens": 6, "ended_by": "budget"}
    assert (
        client.ask([question, *turn.echo, user("Why?")], stream=stream, thinking_budget=0).content == ANSWER
    )
    cached, earlier = last_hit(caplog)
    assert cached == earlier - 1


def test_a_tool_loop(shared, small_toy, api, stream, question, caplog):
    caplog.set_level("INFO", "mlxserve")
    client = api(shared(small_toy("hybrid", "caller", "drops")))
    turn = client.ask([question], stream=stream, tools=True, thinking_budget=6)
    assert (turn.calls, turn.content) == ([("get_weather", {"city": "Paris"})], "")
    client.ask([question, *turn.echo, *turn.results], stream=stream, tools=True, thinking_budget=0)
    cached, earlier = last_hit(caplog)
    assert cached == earlier - 1


def test_a_schema(shared_thinker, api, stream):
    schema = {
        "type": "object",
        "properties": {"ok": {"const": True}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    turn = api(shared_thinker).ask(QUESTION, stream=stream, schema=schema, thinking_budget=4)
    assert (turn.reasoning, turn.content) == (first_thoughts(4)[0], '{"ok": true}')


def test_refusals(shared, small_toy, api, stream):
    client = api(shared(small_toy(max_position_embeddings=400)))
    for messages, fields, words in [
        (QUESTION, {"thinking_budget": 64, "limit": 20}, "invalid_thinking_budget"),
        (QUESTION, {"thinking_budget": -1}, "invalid_thinking_budget"),
        ([user("7" * 500)], {}, "prompt is too long"),
        ([client.picture()], {}, "image"),
    ]:
        with pytest.raises(client.error) as raised:
            client.ask(messages, stream=stream, **fields)
        assert words in str(getattr(raised.value, "body", raised.value))
    earlier = [client.picture(), {"role": "assistant", "content": "A cat."}, *QUESTION]
    assert client.ask(earlier, stream=stream, thinking_budget=0).content == ANSWER


def test_inline_reasoning(shared, small_toy, api, stream):
    turn = api(shared(small_toy(), reasoning_format="inline")).ask(QUESTION, stream=stream, thinking_budget=2)
    assert (turn.reasoning, turn.content) == ("", f"<think>\nOkay bala\n</think>\n\n{ANSWER}")


def test_keep_alives_are_harmless_and_a_late_failure_is_an_error(shared_thinker, api, monkeypatch):
    monkeypatch.setattr("mlxserve.api.streaming.KEEP_ALIVE_SECONDS", 0.001)
    assert (
        api(shared_thinker).ask([user(filler(1500, api.path))], stream=True, thinking_budget=2).content
        == ANSWER
    )
    forward, count = Model.forward, itertools.count()
    monkeypatch.setattr(
        Model, "forward", lambda *arguments: forward(*arguments) if next(count) < 20 else 1 / 0
    )
    with pytest.raises(api.error, match="ZeroDivisionError"):
        api(shared_thinker).ask(QUESTION, stream=True)


def test_messages_thinking_rules(shared, small_toy):
    create = Messages(shared(small_toy("plain", "runaway"))).client.messages.create
    fields = {"model": "claude-x", "messages": QUESTION, "max_tokens": 200}
    assert [block.type for block in create(**fields, output_config={"effort": "high"}).content] == ["text"]
    reply = create(**fields, thinking={"type": "enabled", "budget_tokens": 199})
    assert (reply.usage.output_tokens_details.thinking_tokens, reply.content[1].text) == (95, ANSWER)
    with pytest.raises(anthropic.BadRequestError, match="less than max_tokens"):
        create(**fields, thinking={"type": "enabled", "budget_tokens": 200})
    stopped = create(**fields, stop_sequences=[" forty"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " forty")
    create = Messages(shared(small_toy(), thinking=True, thinking_budget=4)).client.messages.create
    assert [block.type for block in create(**fields).content] == ["thinking", "text"]


def test_messages_warm_the_cache_despite_the_billing_line(serve, small_toy):
    client = Messages(serve(small_toy("hybrid"), thinking_budget=64)).client

    def fields(nonce):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"},
            {"type": "text", "text": "Hi"},
        ]
        return {"model": "default", "system": system, "messages": QUESTION, "thinking": {"type": "adaptive"}}

    warm = client.messages.create(**fields(1), max_tokens=0)
    assert (warm.content, warm.usage.output_tokens, warm.stop_reason) == ([], 0, "max_tokens")
    assert client.messages.count_tokens(**fields(2)).input_tokens == warm.usage.input_tokens
    assert client.messages.create(**fields(3), max_tokens=99).usage.input_tokens == 1


def test_a_thought_that_is_not_shown_still_comes_back(shared_thinker):
    create = Messages(shared_thinker).client.messages.create
    fields = {"model": "default", "max_tokens": 300, "thinking": {"type": "adaptive", "display": "omitted"}}
    first = create(**fields, messages=QUESTION)
    second = create(
        **fields, messages=[*QUESTION, {"role": "assistant", "content": first.content}, *QUESTION]
    )
    assert (
        first.content[0].thinking == "" and second.usage.cache_read_input_tokens > first.usage.output_tokens
    )


def test_a_budget_that_does_not_fit_names_the_limit_as_the_api_does(shared_thinker):
    body = {"messages": QUESTION, "input": "Hi", "thinking_budget": 50, "thinking": {"type": "enabled"}}
    limits = {"max_tokens": 20, "max_output_tokens": 20, "options": {"num_predict": 20}}
    for path, name in [
        ("/v1/messages", "max_tokens"),
        ("/v1/responses", "max_output_tokens"),
        ("/api/chat", "num_predict"),
    ]:
        assert f"Raise {name}," in shared_thinker.http.post(path, json=body | limits).text


def test_responses_custom_namespace_and_hosted_tools(serve, small_toy, caplog):
    caplog.set_level("INFO", "mlxserve")
    create = Responses(serve(small_toy("plain", "caller"), thinking_budget=2)).client.responses.create
    note = {"type": "function", "name": "read", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "custom", "name": "get_weather"}, {"type": "web_search"}]
    tools.append({"type": "namespace", "name": "notes", "description": "", "tools": [note]})
    reply = create(model="default", input="Hi", tools=tools, reasoning={"summary": "auto"})
    assert (reply.output[0].summary[0].text, reply.output[1].type) == ("Okay bala", "custom_tool_call")
    choice = {"type": "function", "namespace": "notes", "name": "read"}
    call = create(model="default", input="Hi", tools=tools, tool_choice=choice).output[-1]
    assert (call.namespace, call.name, call.arguments) == ("notes", "read", "{}")
    assert "'web_search'" in caplog.text
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        create(model="default", input="Hi", previous_response_id="resp_1")
    assert (
        create(model="default", input="Hi", max_output_tokens=2, reasoning={"effort": "none"}).status
        == "incomplete"
    )


def test_ollama_listings_and_generate(shared_thinker, small_toy):
    api = Ollama(shared_thinker)
    [model] = api.client.list().models
    assert (model.model, api.client.ps().models[0].context_length) == (small_toy().name, 32768)
    assert api.client.show(f"{model.model}:latest").capabilities == ["completion", "tools", "thinking"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", shared_thinker.http.get("/api/version").json()["version"])
    assert shared_thinker.http.head("/").status_code == 200
    reply = api.client.generate("default", "Hi", options={"thinking_budget": 2, "stop": [" two"]})
    assert (reply.thinking, reply.response) == ("Okay bala", "The answer is forty")
    assert json.loads(api.bodies[-1])["thinking_report"]["tokens"] == 2
    assert api.client.generate("default", "Hi", think=False).thinking is None
    assert api.client.generate("default", toys.ANSWER[0].decode(), raw=True).response == ANSWER.removeprefix(
        "The"
    )
    assert api.client.generate("default").done_reason == "load"


def test_what_agents_wrap_their_text_and_tools_in_reaches_the_model(shared_thinker):
    def length(path, **body):
        response = shared_thinker.http.post(path, json={"thinking_budget": 0, **body})
        assert response.status_code == 200, response.text
        return response.json()["timings"]["cache_n"] + response.json()["timings"]["prompt_n"]

    text = [{"type": "text", "text": "7" * 300}]
    for block in (
        {"type": "search_result", "source": "x", "title": "T", "content": text},
        {"type": "document", "source": {"type": "content", "content": text}},
    ):
        assert length("/v1/messages", messages=[user([block])]) > 300
    more = {
        "type": "additional_tools",
        "tools": [{"type": "function", "name": "f", "description": "7" * 300}],
    }
    assert length("/v1/responses", input=[more, user("Hi")], tool_choice={"type": "web_search"}) > 300
    loop = [
        {"type": "function_call", "name": "shoot"},
        {"type": "function_call_output", "output": "See below"},
    ]
    assert length("/v1/responses", input=[user("Hi"), *loop, Responses(shared_thinker).picture()]) > 100
