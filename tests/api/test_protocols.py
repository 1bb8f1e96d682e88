"""The same scenarios over all four APIs, and then what is particular to each."""

import itertools
import json
import re

import anthropic
import pytest

from mlxserve.runner.model import Model
from support import toys
from support.apis import APIS, Chat, Messages, Ollama, Responses, assert_exact_hit
from support.harness import ANSWER, QUESTION, filler, first_thoughts, user

CLOSE, END = [b"</think>", b"\n\n"], toys.EOS.encode()
MALFORMED = [[*CLOSE, b"<tool_call>", *toys.CALL[:3], b" two", toys.CALL[3], b"</tool_call>", END]]
TEXT_AROUND_A_CALL = [[*CLOSE, b"The", b"<tool_call>", *toys.CALL, b"</tool_call>", b" answer", END]]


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


def test_a_capped_turn_comes_back_as_an_exact_hit(shared, small_toy, api, stream, question, caplog):
    caplog.set_level("INFO", "mlxserve")
    client = api(shared(small_toy("hybrid")))
    turn = client.ask([question], stream=stream, thinking_budget=6, reasoning_budget_message="Enough.")
    assert (turn.reasoning, turn.content) == (f"{first_thoughts(6)[0]}\nEnough.", ANSWER)
    assert turn.report == {"budget": 6, "tokens": 6, "ended_by": "budget"}
    assert (
        client.ask([question, *turn.echo, user("Why?")], stream=stream, thinking_budget=0).content == ANSWER
    )
    assert_exact_hit(caplog)


def test_a_tool_loop(shared, small_toy, api, stream, question, caplog):
    caplog.set_level("INFO", "mlxserve")
    client = api(shared(small_toy("hybrid", "caller", "drops")))
    turn = client.ask([question], stream=stream, tools=True, thinking_budget=6)
    assert (turn.calls, turn.content) == ([("get_weather", {"city": "Paris"})], "")
    client.ask([question, *turn.echo, *turn.results], stream=stream, tools=True, thinking_budget=0)
    assert_exact_hit(caplog)


def test_a_tool_loop_with_no_user_message_keeps_its_thoughts(shared, small_toy, caplog):
    caplog.set_level("INFO", "mlxserve")
    client = Chat(shared(small_toy("hybrid", "caller", "drops")))
    history = [{"role": "system", "content": "Report the weather."}]
    for _ in range(3):
        turn = client.ask(history, stream=False, tools=True, thinking_budget=2)
        history += [*turn.echo, *turn.results]
    assert_exact_hit(caplog)


def test_arguments_arrive_in_pieces_where_the_api_has_them(shared, small_toy, api):
    client = api(shared(small_toy("hybrid", "caller", "drops")))
    pieces = client.ask(QUESTION, stream=True, tools=True, thinking_budget=0).pieces
    if api is Ollama:
        assert pieces == [{"city": "Paris"}]
    else:
        assert len(pieces) >= 3 and "".join(pieces) == '{"city": "Paris"}'


def test_a_call_that_the_limit_cuts_is_not_finished(shared, small_toy, api, stream):
    turn = api(shared(small_toy("hybrid", "caller", "drops"))).ask(
        QUESTION, stream=stream, tools=True, limit=4
    )
    assert turn.ending == {Messages: "max_tokens", Responses: "incomplete"}.get(api, "length")
    assert (len(turn.calls), turn.content) == (0 if api is Ollama else 1, "")
    assert api is not Responses or turn.echo[-1]["status"] == "incomplete"


def test_a_malformed_call_is_a_call_and_comes_back_as_a_hit(shared, small_toy, api, stream, question, caplog):
    caplog.set_level("INFO", "mlxserve")
    client = api(shared(small_toy("plain", MALFORMED)))
    turn = client.ask([question], stream=stream, tools=True, thinking_budget=0)
    [(name, arguments)] = turn.calls
    if api in (Messages, Ollama):
        assert not arguments.get("city")
        arguments = arguments["INVALID_JSON"]
    assert name == "get_weather" and arguments.startswith('{"city": "Paris" two}')
    client.ask([question, *turn.echo, *turn.results], stream=stream, tools=True, thinking_budget=0)
    assert_exact_hit(caplog)


def test_text_on_both_sides_of_a_call_comes_back_as_one_turn(shared, small_toy, api, question, caplog):
    caplog.set_level("INFO", "mlxserve")
    client = api(shared(small_toy("plain", TEXT_AROUND_A_CALL)))
    turn = client.ask([question], stream=True, tools=True, thinking_budget=0)
    assert (turn.content, len(turn.calls)) == ("The answer", 1)
    client.ask([question, *turn.echo, *turn.results], stream=True, tools=True, thinking_budget=0)
    assert_exact_hit(caplog)


def test_a_thought_comes_back_in_encrypted_content_alone(shared, small_toy, caplog):
    """That is all that LangChain keeps of a streamed one."""
    caplog.set_level("INFO", "mlxserve")
    client, question = Responses(shared(small_toy("hybrid", "caller", "drops"))), user("Is it warm?")
    turn = client.ask([question], stream=True, tools=True, thinking_budget=6)
    thought, call = turn.echo
    echo = [thought | {"content": [], "status": "in_progress"}, call]
    client.ask([question, *echo, *turn.results], stream=True, tools=True, thinking_budget=0)
    assert_exact_hit(caplog)


@pytest.mark.parametrize("api", [Chat, Responses, Messages])
def test_a_text_file_is_read_and_another_is_refused(shared_thinker, api, caplog):
    caplog.set_level("INFO", "mlxserve")
    client, text = api(shared_thinker), f"Café {api.path}"
    turn = client.ask([client.file(text.encode())], stream=False, thinking_budget=1)
    client.ask([user(f"a.txt\n{text}"), *turn.echo, *QUESTION], stream=False, thinking_budget=0)
    assert_exact_hit(caplog)
    with pytest.raises(client.error, match="holds a file that is a PDF"):
        client.ask([client.file(b"%PDF-1.7")], stream=False)
    earlier = [client.file(b"%PDF-1.7"), *turn.echo, *QUESTION]
    assert client.ask(earlier, stream=False, thinking_budget=0).content == ANSWER


def test_a_refused_image_begins_with_the_words_that_agents_look_for(shared_thinker):
    as_file = user([{"type": "file", "file": {"file_data": "data:image/png;base64,iVBORw0K"}}])
    bodies = [(api.path, api(shared_thinker).picture()) for api in (Chat, Responses, Messages)]
    bodies += [
        (Chat.path, as_file),
        (Ollama.path, user("") | {"images": ["AAAA"]}),
        ("/api/generate", user("")),
    ]
    for path, message in bodies:
        body = {"messages": [message], "input": [message], "images": ["AAAA"]}
        error = shared_thinker.http.post(path, json=body).json()["error"]
        assert (error if isinstance(error, str) else error["message"]).startswith("Could not process image")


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
        ([client.picture()], {}, "Could not process image"),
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


def test_a_refusal_names_the_limit_that_the_client_sent(shared_thinker):
    response = shared_thinker.post(max_completion_tokens=20, thinking_budget=64)
    assert response.status_code == 400 and "Raise max_completion_tokens" in response.text
