"""The four APIs behind one face. Each goes through its own package, and is checked against its types."""

import base64
import json
import re
from dataclasses import dataclass

import anthropic
import ollama
import openai
import pydantic
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from support.harness import CITY, TOOLS, WEATHER, user

_RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


@dataclass
class Turn:
    reasoning: str
    content: str
    calls: list
    report: dict
    echo: list
    """The turn as this API's clients send it back."""
    results: list
    """Tool results, in this API's form, for each of the calls."""
    ending: str
    """In this API's word."""
    pieces: list
    """Of the calls' arguments, as they were streamed."""


def parsed(arguments):
    """Or the text, if it is broken."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def data_url(data, media_type="text/plain"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


class Chat:
    path = "/v1/chat/completions"
    error = openai.APIError

    def __init__(self, server):
        self.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

    def ask(self, messages, *, stream, limit=500, tools=False, schema=None, **extra):
        fields = {"model": "default", "messages": messages, "max_tokens": limit, "extra_body": extra}
        fields |= {"tools": TOOLS} if tools else {}
        if schema:
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "s", "schema": schema},
            }
        pieces = []
        if stream:
            state = ChatCompletionStreamState()
            for chunk in self.client.chat.completions.create(stream=True, **fields):
                state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
                pieces += [call.function.arguments for call in chunk.choices[0].delta.tool_calls or []]
            reply, report = state.current_completion_snapshot, chunk.thinking
        else:
            reply = ChatCompletion.model_validate(self.client.chat.completions.create(**fields).to_dict())
            report = reply.thinking
        message = reply.choices[0].message
        calls = message.tool_calls or []
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, parsed(call.function.arguments)) for call in calls],
            report,
            [message.to_dict()],
            [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in calls],
            reply.choices[0].finish_reason,
            list(filter(None, pieces)),
        )

    def picture(self):
        return user([{"type": "image_url", "image_url": {"url": "data:,"}}])

    def file(self, data):
        return user([{"type": "file", "file": {"filename": "a.txt", "file_data": data_url(data)}}])


class Responses(Chat):
    path = "/v1/responses"
    error = (openai.APIError, RuntimeError)

    def ask(self, messages, *, stream, limit=500, tools=False, schema=None, **extra):
        fields = {"model": "default", "input": messages, "max_output_tokens": limit, "extra_body": extra}
        fields |= {"tools": [{"type": "function", "strict": False, **WEATHER}]} if tools else {}
        fields |= (
            {"text": {"format": {"type": "json_schema", "name": "s", "schema": schema}}} if schema else {}
        )
        events = []
        if stream:
            events = list(self.client.responses.create(stream=True, **fields))
            assert [event.sequence_number for event in events] == list(range(len(events)))
            if events[-1].type == "response.failed":
                raise RuntimeError(events[-1].response.error)
            reply = [_RESPONSE_EVENT.validate_python(event.to_dict()) for event in events][-1].response
            assert [e.item.to_dict() for e in events if e.type == "response.output_item.done"] == [
                item.to_dict() for item in reply.output
            ]
            assert (
                "".join(e.delta for e in events if e.type == "response.output_text.delta")
                == reply.output_text
            )
        else:
            reply = Response.model_validate(self.client.responses.create(**fields).to_dict())
        calls = [item for item in reply.output if item.type == "function_call"]
        return Turn(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, parsed(call.arguments)) for call in calls],
            reply.thinking,
            [item.to_dict() for item in reply.output],
            [{"type": "function_call_output", "call_id": call.call_id, "output": "sunny"} for call in calls],
            reply.status,
            [event.delta for event in events if event.type == "response.function_call_arguments.delta"],
        )

    def picture(self):
        return user([{"type": "input_image", "image_url": "data:,"}])

    def file(self, data):
        return user([{"type": "input_file", "filename": "a.txt", "file_data": data_url(data)}])


class Messages:
    path = "/v1/messages"
    error = anthropic.APIError

    def __init__(self, server):
        self.client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)

    def ask(self, messages, *, stream, limit=500, tools=False, schema=None, **extra):
        fields = {"model": "default", "messages": messages, "max_tokens": limit, "extra_body": extra}
        fields |= {"tools": [{"name": "get_weather", "input_schema": CITY}]} if tools else {}
        fields |= {"output_config": {"format": {"type": "json_schema", "schema": schema}}} if schema else {}
        fields["thinking"] = {"type": "adaptive"}
        raw = []
        if stream:
            with self.client.messages.stream(**fields) as events:
                raw = [e for e in events if e.type.startswith(("message_", "content_block_"))]
                reply = events.get_final_message()
            report = [_MESSAGE_EVENT.validate_python(event.to_dict()) for event in raw][-2].thinking
        else:
            reply = anthropic.types.Message.model_validate(self.client.messages.create(**fields).to_dict())
            report = reply.thinking
        calls = [block for block in reply.content if block.type == "tool_use"]
        return Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            report,
            [{"role": "assistant", "content": [block.to_dict() for block in reply.content]}],
            [user([{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}]) for call in calls],
            reply.stop_reason,
            [e.delta.partial_json for e in raw if hasattr(getattr(e, "delta", None), "partial_json")],
        )

    def picture(self):
        return user([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}])

    def file(self, data):
        source = {"type": "base64", "media_type": "text/plain", "data": base64.b64encode(data).decode()}
        return user([{"type": "document", "title": "a.txt", "source": source}])


class Ollama:
    path = "/api/chat"
    error = ollama.ResponseError

    def __init__(self, server):
        self.bodies = []
        self.client = ollama.Client(server.url, event_hooks={"response": [self._keep_body]})

    def _keep_body(self, response):
        """The package drops our report."""
        self.bodies.append(response.read())

    def ask(self, messages, *, stream, limit=500, tools=False, schema=None, model="default", **extra):
        options = {"num_predict": limit, **extra}
        reply = self.client.chat(
            model, messages, tools=TOOLS if tools else None, format=schema, options=options, stream=stream
        )
        parts = [chunk.message for chunk in (reply if stream else [reply])]
        reasoning, content = (
            "".join(part[key] or "" for part in parts if key in part) for key in ("thinking", "content")
        )
        calls = [call for part in parts for call in part.tool_calls or []]
        last = json.loads(self.bodies[-1].splitlines()[-1])
        return Turn(
            reasoning,
            content,
            [(call.function.name, call.function.arguments) for call in calls],
            last["thinking"],
            [{"role": "assistant", "content": content, "thinking": reasoning, "tool_calls": calls}],
            [{"role": "tool", "tool_name": call.function.name, "content": "sunny"} for call in calls],
            last["done_reason"],
            [call.function.arguments for call in calls] if stream else [],
        )

    def picture(self):
        return user("See") | {"images": [b"picture"]}


APIS = [Chat, Responses, Messages, Ollama]


def assert_exact_hit(caplog):
    """All of the turn before the last prompt was cached, but for its stop token."""
    lines = re.findall(r"prompt (\d+) \((\d+) cached.*?reply (\d+)", caplog.text)
    assert int(lines[-1][1]) == int(lines[-2][0]) + int(lines[-2][2]) - 1, lines[-2:]
