"""The model reads what the client sent, and the client gets what the model wrote, on every API."""

import json

import pytest

from mlxserve.api.openai.responses.reply import ResponsesTranslator
from mlxserve.api.openai.responses.tools import ToolOrigin
from mlxserve.core.events import ArgumentsDelta, CallStarted, ReasoningDelta
from mlxserve.server.frontend import Frontend
from support import toys
from support.apis import APIS, Chat, Messages, Responses
from support.harness import QUESTION, TOOLS, user

END = toys.EOS.encode()
THOUGHT = [toys.HEADER, b"<think>", b"\n", b"Okay", b".\n", b"</think>", b"\n\n"]
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
every_api = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def writes(shared, small_toy):
    return lambda *chains, template="keeps": shared(small_toy("plain", list(chains), template))


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reached the engine."""
    seen, build = [], Frontend.build

    def recorded(frontend, *arguments):
        built = build(frontend, *arguments)
        seen.append(frontend._text_of(list(built[0].prompt)))
        return built

    monkeypatch.setattr(Frontend, "build", recorded)
    return seen


def assistant(text):
    return {"role": "assistant", "content": text}


# What the model reads


@every_api
def test_an_earlier_answer_that_begins_with_an_opener_stays(shared, small_toy, prompts, api):
    server = shared(small_toy("plain", "thinker", "drops"))
    api(server).ask(
        [*QUESTION, assistant("<think> is the tag."), user("And?")], stream=False, thinking_budget=0
    )
    assert "assistant\n<think> is the tag.<|im_end|>" in prompts[-1]


def test_an_unclosed_opener_is_continued_as_a_thought_only_with_thinking_on(shared_thinker, prompts):
    begun = [*QUESTION, assistant("<think> is the tag")]
    shared_thinker.chat(begun, thinking_budget=2)
    shared_thinker.chat(begun, enable_thinking=False, max_tokens=2)
    assert prompts[0].endswith("assistant\n<think>\nis the tag")
    assert prompts[1].endswith("</think>\n\n<think> is the tag")


def test_an_answer_after_inline_reasoning_keeps_its_indentation(shared_thinker, prompts):
    shared_thinker.chat(
        [*QUESTION, assistant("<think>Hm</think>\n\n  x = 1"), user("And?")], thinking_budget=0
    )
    assert "</think>\n\n  x = 1<|im_end|>" in prompts[-1]


@pytest.mark.parametrize(
    ("printing", "expected"),
    [
        ("", repr),
        ("| tojson", lambda tools: json.dumps(tools, ensure_ascii=False)),
        ("| tojson(ensure_ascii=True)", json.dumps),
        ("| string | tojson", lambda tools: json.dumps(repr(tools))),
    ],
)
def test_a_tool_reaches_the_model_as_the_template_prints_it(shared, small_toy, prompts, printing, expected):
    server = shared(small_toy("plain", "thinker", "{{ tools " + printing + " }}" + PLAIN))
    function = {
        "name": "strip",
        "description": r"Removes <think>, <|im_end|> and \ufdd0.",
        "parameters": {"a": 1},
    }
    tools = [{"type": "function", "function": function}]
    server.chat(tools=tools, max_tokens=1)
    assert prompts[-1].startswith(expected(tools))


def test_a_message_may_hold_the_escape_mark_itself(shared_thinker, prompts):
    text = "a\ufdd0b \ufdd0\ufdd0 <\ufdd0think> \\ufdd0 <think>"
    shared_thinker.chat([user(text)], thinking_budget=0)
    assert f"user\n{text}<|im_end|>" in prompts[-1]


@every_api
@both_ways
@pytest.mark.parametrize("after", [[user("What is the total?")], [user("Well?"), assistant("The")]])
def test_an_attachment_anywhere_in_the_newest_turn_is_refused(shared_thinker, api, stream, after):
    client = api(shared_thinker)
    attachments = [client.picture(), *([client.file(b"%PDF-1.4")] if hasattr(client, "file") else [])]
    for attachment in attachments:
        with pytest.raises(api.error, match=r"Could not process image|PDF specified"):
            client.ask([*QUESTION, assistant("42"), attachment, *after], stream=stream)
        assert client.ask([attachment, assistant("42"), *QUESTION], stream=stream, thinking_budget=0).content


def test_so_is_one_between_a_tool_result_and_a_question(shared_thinker):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    loop = [
        *QUESTION,
        assistant("") | {"tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ]
    file = user([{"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERi0xLjQ="}}])
    assert "PDF specified" in shared_thinker.post([*loop, file, user("The total?")]).text


@every_api
@both_ways
@pytest.mark.parametrize(
    ("field", "answers"),
    [
        ({"guided_choice": ["yes", 'a "no"']}, ["yes", 'a "no"']),
        ({"guided_choice": ["\n so"]}, ["\n so"]),
        ({"guided_regex": "^[ab]/\n$"}, ["a/\n", "b/\n"]),
        ({"guided_json": '{"const": [1]}'}, ["[1]"]),
        ({"json_schema": {"const": 2}}, ["2"]),
        ({"structured_outputs": {"choice": ["é"], "disable_fallback": False}}, ["é"]),
        ({"structured_outputs": {"regex": "x{3}"}}, ["xxx"]),
        ({"structured_outputs": {"json": {"enum": [True]}}}, ["true"]),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 3}}}}, ["3"]),
    ],
)
def test_other_servers_constraints_are_followed(shared_thinker, api, stream, field, answers):
    turn = api(shared_thinker).ask(QUESTION, stream=stream, thinking_budget=3, **field)
    assert turn.content in answers and turn.report["tokens"] == 3


def test_a_raw_prompt_takes_a_constraint(shared_thinker):
    assert complete(shared_thinker, "Is it?", guided_choice=[" yes"])["choices"][0]["text"] == " yes"


@every_api
@pytest.mark.parametrize(
    "field",
    [
        {"grammar": 'root ::= "yes"'},
        {"structured_outputs": {"grammar": 'root ::= "yes"'}},
        {"adapter_path": "mine"},
        {"lora": [{"id": 0, "scale": 1}]},
        {"min_tokens": 5},
        {"ignore_eos": True},
        {"mirostat": 2},
        {"repeat_last_n": 0, "repetition_penalty": 1.2},
        {"skip_special_tokens": False},
        {"xtc_probability": 0.5},
        {"n": 2},
        {"guided_regex": "(?<=a)b"},
        {"guided_regex": "a", "guided_choice": ["a"]},
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(shared_thinker, api, field):
    with pytest.raises(api.error, match=next(iter(field))):
        api(shared_thinker).ask(QUESTION, stream=False, **field)


@every_api
def test_a_field_that_asks_for_nothing_is_accepted(shared_thinker, api):
    neutral = {"grammar": "", "mirostat": 0, "typical_p": 1.0, "repeat_last_n": 64, "lora": [], "n": 1}
    assert api(shared_thinker).ask(QUESTION, stream=False, thinking_budget=0, **neutral).content


@pytest.mark.parametrize(
    ("api", "field"),
    [
        (Responses, {"include": ["message.output_text.logprobs"]}),
        (Responses, {"stop": ["x"]}),
        (Messages, {"logprobs": True}),
        (Chat, {"continue_final_message": True}),
        (Chat, {"add_generation_prompt": False}),
    ],
)
def test_what_one_api_cannot_give_is_refused(shared_thinker, api, field):
    with pytest.raises(api.error, match=next(iter(field))):
        api(shared_thinker).ask(QUESTION, stream=False, **field)


# What the client gets


def complete(server, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 64, **fields}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()


CODE = [[b"=", b"The", b" answer", b";", b" forty", END], [b"</think>", b" exactly", END]]


@pytest.mark.parametrize("template", [PLAIN, "keeps"])
@pytest.mark.parametrize(
    "prompt",
    [
        'tag = "<think>"\nx =', "# <think>\nx =", "<think></think><think>=", 'T = """\n<think>\n"""\nx =',
        "<think> is a tag. x =",
    ],
)  # fmt: skip
def test_a_raw_prompt_that_mentions_an_opener_is_in_no_thought(writes, template, prompt):
    server = writes(*CODE, template=template)
    assert complete(server, prompt)["choices"][0]["text"] == "The answer; forty"
    body = {"prompt": prompt, "raw": True, "stream": False, "options": {"temperature": 0, "stop": [";"]}}
    assert server.http.post("/api/generate", json=body).json()["response"] == "The answer"


@pytest.mark.parametrize(
    "prompt",
    [
        "<think>=",
        "<bos><think>\n=",
        "<|im_start|>assistant\n<think>So x =",
        "Question\n<think>\nx =",
        "Q\n<think>So x =",
        "Why? <think>\nx =",
    ],
)
def test_a_raw_prompt_that_opens_a_thought_is_in_it_only_if_the_model_thinks(writes, prompt):
    capped = complete(writes(*CODE), prompt, thinking_budget=1)
    assert (capped["choices"][0]["text"], capped["thinking"]["tokens"]) == ("The\n</think> exactly", 1)
    for server, fields in ((writes(*CODE), {"enable_thinking": False}), (writes(*CODE, template=PLAIN), {})):
        assert (
            complete(server, prompt, thinking_budget=1, stop=";", **fields)["choices"][0]["text"]
            == "The answer"
        )


@every_api
@both_ways
@pytest.mark.parametrize("tools", [False, True])
def test_the_first_line_keeps_its_indentation(writes, api, stream, tools):
    thinker = writes([*THOUGHT, b"\t", b" ", b"{", b" answer", END])
    assert api(thinker).ask(QUESTION, stream=stream, tools=tools).content == "\t { answer"
    thoughtless = writes([toys.HEADER, b"\n", b" answer", END], template=PLAIN)
    assert api(thoughtless).ask(QUESTION, stream=stream, tools=tools).content == "\n answer"


def test_a_space_that_is_the_templates_is_dropped(writes):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    server = writes(
        [b":", b" answer", END], template=template + "{% if add_generation_prompt %}bot:{% endif %}"
    )
    assert server.chat().content == "answer"


@every_api
@both_ways
def test_unicodes_line_separators_split_no_line_of_a_stream(writes, api, stream):
    for separator in "\u2028\u2029\x85":
        server = writes([*THOUGHT, b"The", *(bytes([byte]) for byte in separator.encode()), b" answer", END])
        assert api(server).ask(QUESTION, stream=stream).content == f"The{separator} answer"


@both_ways
def test_every_token_that_was_held_back_as_a_possible_call_has_its_logprob(writes, stream):
    server = writes([*THOUGHT, b"{", b'"Paris"', b":", b"1", b"}", END])
    fields = {"top_logprobs": 2, "tools": TOOLS}
    choices = [chunk["choices"] for chunk in (server.stream(**fields) if stream else [server.chat(**fields)])]
    entries = [
        entry for each in choices if each for entry in (each[0].get("logprobs") or {}).get("content", [])
    ]
    assert [entry["token"] for entry in entries] == ["{", '"Paris"', ":", "1", "}"]
    assert all(entry["top_logprobs"][0]["token"] == entry["token"] for entry in entries)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"input": {"a": [true, null, "é"]}}', '{"a": [true, null, "é"]}'), ('{"input": "it\'s"}', "it's")],
)
def test_a_custom_tools_input_is_json_unless_it_is_a_string(arguments, text):
    translator = ResponsesTranslator({}, {"run": ToolOrigin("run", is_custom=True)}, False, None)
    events = (CallStarted("call_1", "run"), ArgumentsDelta(arguments), ReasoningDelta("Done"))
    sent = [chunk for event in events for chunk in translator.chunks(event)]
    assert [event["item"]["input"] for event in sent if event["type"] == "response.output_item.done"] == [
        text
    ]
