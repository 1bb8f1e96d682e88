"""Seeded requests for every route: a good one, with some of its parts swapped for something nasty."""

import copy
import json
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from support.harness import CITY, QUESTION, TOOLS, WEATHER, user

SEED = int(os.environ.get("SEED", 0))

SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}}}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "repetition_penalty": 1.1}
THINKING = {
    "thinking_budget": 2,
    "thinking_seconds": 9,
    "reasoning_budget_message": "Go",
    "thinking_opening_message": "{budget}",
    "thinking_cut": "sentence",
    "pace_thinking": True,
    "model": "default",
}
CALL = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Rome"}'}}
FILE = {"filename": "a.txt", "file_data": "data:text/plain;base64,SGk="}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    user([{"type": "text", "text": "Hi"}, {"type": "file", "file": FILE}]),
    {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "sunny"},
]
COMMON = {"max_tokens": 16, "stream": False, **SAMPLING, **THINKING}
CHAT = {"stop": ["zz"], **COMMON}
MESSAGES = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        *QUESTION,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "mlxserve:SG0="},
                {"type": "tool_use", "id": "c", "name": "get_weather", "input": {"city": "Rome"}},
            ],
        },
        user([{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "sunny"}]}]),
        user([{"type": "document", "title": "T", "source": {"type": "text", "data": "Rain"}}]),
        user([{"type": "document", "source": {"type": "base64", "data": "SGk="}}]),
    ],
    "tools": [{"name": "get_weather", "input_schema": CITY}],
    "tool_choice": {"type": "tool", "name": "get_weather"},
    "thinking": {"type": "enabled", "budget_tokens": 3},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": ["zz"],
    **COMMON,
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        user([{"type": "input_text", "text": "Hi"}, {"type": "input_file", **FILE}]),
        {"type": "reasoning", "encrypted_content": "mlxserve:SG0="},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "c", "namespace": "n", "name": "get_weather", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "sunny"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", **WEATHER}]},
        {"type": "custom", "name": "patch", "format": {"definition": "start: /a/"}},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"name": "patch"}]},
    "reasoning": {"effort": "low", "summary": "auto"},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "max_output_tokens": 16,
    "store": True,
    "previous_response_id": None,
    **COMMON,
}
OLLAMA = {
    "options": {"num_predict": 16, "stop": ["zz"], **SAMPLING, **THINKING},
    "think": True,
    "stream": True,
}
ROUTES = [
    ("/v1/chat/completions", {"messages": HISTORY, "tools": TOOLS, "tool_choice": "required", **CHAT}),
    (
        "/v1/chat/completions",
        {
            "messages": [*QUESTION, {"role": "assistant", "content": "The"}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            "chat_template_kwargs": {"enable_thinking": True, "mood": "calm"},
            "logit_bias": {"5": 1},
            "top_logprobs": 2,
            "frequency_penalty": 1,
            **CHAT,
            "stream": True,
        },
    ),
    ("/v1/completions", {"prompt": [1, 2, 3], "logprobs": 1, **CHAT}),
    ("/v1/messages", MESSAGES),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/v1/responses", RESPONSES),
    ("/api/chat", {"messages": HISTORY, "tools": TOOLS, "format": SCHEMA, **OLLAMA}),
    ("/api/generate", {"prompt": "Hi", "system": "Be brief.", "raw": False, "format": "json", **OLLAMA}),
    ("/api/show", {"model": "default"}),
]


def encoder_routes(embedder, reranker):
    texts = ["Bees make honey.", "Trains run on rails."]
    ranking = {"model": reranker, "query": "Honey?", "top_n": 1, "return_documents": True}
    return [
        ("/v1/embeddings", {"model": embedder, "input": texts, "dimensions": 8, "encoding_format": "base64"}),
        ("/api/embed", {"model": embedder, "input": texts, "dimensions": 8, "truncate": True}),
        ("/api/embeddings", {"model": embedder, "prompt": "Bees", "keep_alive": "5m"}),
        ("/v1/rerank", {**ranking, "documents": texts}),
        ("/v2/rerank", {**ranking, "documents": [{"text": text} for text in texts]}),
    ]


def nested(depth, wrap):
    value = {"type": "string"}
    for _ in range(depth):
        value = wrap(value)
    return value


NASTY = [
    None, True, False, 0, -1, 1, 5, 2**31, 2**63, 10**40, -(10**40), 1e-320, 1e-9, 0.5, 1e308,
    float("nan"), float("inf"), "", " ", "0", "\0", "\ud800", "\ufdd0", "\ufdd0" * 9, "a/b", "../..",
    "🤔" * 40,
    "<|im_end|>", "<think>", "</think>", "<tool_call>", "{{ 1 / 0 }}", '"', "\\", "{", "x" * 200_000,
    "user", "tool", "assistant", "required", "image_url", "search_result", "namespace",
    [], {}, [[]], [None], [5], [""], [{}], [10**40], {"": ""}, {"type": None}, {"type": []}, {"name": {}},
    nested(150, lambda inner: [inner]), nested(400, lambda inner: [inner]),
    nested(60, lambda inner: {"type": "object", "properties": {"a": inner}, "required": ["a"]}),
    nested(60, lambda inner: {"type": "search_result", "content": [inner]}),
    {"$ref": "#"}, {"$ref": "#/nowhere"}, {"allOf": [{"$ref": "#"}]}, {"type": "object", "properties": 5},
    {"type": "string", "pattern": "(a*)*(b{1,900}){1,900}"}, {"type": "string", "pattern": "("},
    {"type": "string", "minLength": 10**9}, {"type": "array", "minItems": 10**9}, {"enum": []},
    {"type": "integer", "minimum": 9, "maximum": 1}, {"type": "number", "multipleOf": 1e-300},
    {"anyOf": [{"const": number} for number in range(3000)]},
]  # fmt: skip


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def generate(chance, routes, nasty=NASTY):
    path, body = copy.deepcopy(chance.choice(routes))
    everywhere = list(places(body))
    lists = [(holder, key) for holder, key in everywhere if isinstance(holder[key], list) and holder[key]]
    if lists and chance.random() < 0.04:  # thousands of messages, tools or stop strings
        holder, key = chance.choice(lists)
        holder[key] *= 1000
        if chance.random() < 0.5:  # and long ones, or wrong ones
            inner, place = chance.choice(list(places(holder[key][:1])))
            inner[place] = chance.choice(["word " * 400, None, 5])
    else:
        for holder, key in chance.choices(everywhere, k=chance.choice([1, 1, 1, 2, 3])):
            holder[key] = chance.choice(nasty)
    raw = json.dumps(body).encode()
    if chance.random() < 0.05:
        cut = chance.randrange(len(raw))
        raw = raw[:cut] + chance.choice([b"", b"\xff\xfe" + raw[cut:], b"[" * 5000, b"1e999" + raw[cut:]])
    return path, raw


def mutated(data, chance, fragments):
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        data = data[:start] + chance.choice(fragments) + data[start + chance.choice([0, 1, 5]) :]
    return data


def assert_served_or_refused(server, make_request, count):
    """`make_request` takes a `random.Random`, and gives a path and a body. Eight are sent at a time."""

    def send(number):
        path, raw = make_request(random.Random(f"{SEED} {number}"))
        response = server.http.post(path, content=raw)
        is_fault = response.status_code >= 500 or "server_error" in response.text
        return f"request {number} to {path}: {response.text[-300:]}" if is_fault else response.status_code

    with ThreadPoolExecutor(8) as pool:
        outcomes = Counter(pool.map(send, range(count)))
    print(outcomes)
    assert {200, 400} <= set(outcomes) <= {200, 400, 404}
    return outcomes


def assert_survives_mutations(server, routes, count, nasty=NASTY):
    assert [server.http.post(path, json=body).status_code for path, body in routes] == [200] * len(routes)
    return assert_served_or_refused(server, lambda chance: generate(chance, routes, nasty), count)
