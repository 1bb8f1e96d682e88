"""Random conversations that mix all that a request can ask for, and a client that holds one."""

import base64
import functools
import json
from dataclasses import dataclass

from support import apis
from support.harness import filler, user
from support.vision_toys import data_url, picture

# Only Chat and Ollama give log-probabilities.
_APIS = ["Chat", "Responses", "Ollama", "Chat", "Messages"]
_STOP_FIELDS = {"Chat": "stop", "Ollama": "stop", "Messages": "stop_sequences"}
_PICTURES = [(1, (64, 64)), (2, (192, 128)), (3, (96, 160))]
_SCHEMAS = [
    {"type": "object", "properties": {"n": {"enum": [1, 22]}}, "required": ["n"]},
    {"type": "array", "items": {"enum": ["forty", "two"]}, "minItems": 3, "maxItems": 5},
    {"type": "string", "maxLength": 30},
]
_PACINGS = [
    {"pace_thinking": True},
    {"thinking_cut": "sentence"},
    {"thinking_opening_message": "I have {budget}.", "reasoning_budget_message": "Now answer."},
]
# A toy strays from its script only at such temperatures.
_SAMPLINGS = [
    {"temperature": 7},
    {"temperature": 9, "top_k": 20, "top_p": 0.95},
    {"temperature": 8, "frequency_penalty": 1, "repetition_penalty": 1.3},
]
_ROOM = 36
_ROOM_FOR_WORDINGS = 400


@dataclass
class Question:
    text: str
    pictures: list
    """The seed and the size of each."""
    fields: dict


@dataclass
class Conversation:
    api: str
    system: tuple
    """The length and the tag of its filler. Conversations with the same tag share a prefix."""
    questions: list
    echoes_reasoning: bool
    is_stored: bool

    @property
    def is_long(self):
        """Enough for the disk cache."""
        return self.system[0] >= 512


def random_conversation(chance, number, *, sees, budgets):
    api, tools = _APIS[number % len(_APIS)], chance.random() < 0.4
    questions = [
        Question(
            filler(chance.choice([10, 40, 90]), f"{number}.{turn} "),
            chance.sample(_PICTURES, chance.randrange(3)) if sees else [],
            _random_fields(chance, api, tools, chance.choice(budgets)),
        )
        for turn in range(chance.randint(1, 2))
    ]
    questions.append(_last_question(api, tools))
    system = chance.choice([20, 60, 530, 600]), chance.choice("AB")
    is_stored = api == "Responses" and chance.random() < 0.7
    return Conversation(api, system, questions, is_stored or chance.random() < 0.6, is_stored)


def _last_question(api, tools):
    """A few tokens of plain answer, whose log-probabilities show any error that the earlier turns left."""
    fields = {"stream": False, "tools": tools, "temperature": 0, "enable_thinking": False, "limit": 4}
    if tools:
        fields["tool_choice"] = {"type": "none"} if api == "Messages" else "none"
    return Question("And so?", [], fields)


def _random_fields(chance, api, tools, budget):
    fields = {"stream": chance.random() < 0.5, "tools": tools, "temperature": 0, "thinking_budget": budget}
    if chance.random() < 0.15:
        fields["enable_thinking"] = False
    if chance.random() < 0.4:
        fields |= chance.choice(_SAMPLINGS) | {"seed": chance.randrange(1000)}
    if api in _STOP_FIELDS and chance.random() < 0.2:
        fields[_STOP_FIELDS[api]] = [chance.choice(["ty tw", " is", "exactly!"])]
    if tools and api != "Ollama" and chance.random() < 0.4:
        fields["tool_choice"] = {"type": "any"} if api == "Messages" else "required"
    elif chance.random() < 0.25:
        fields["schema"] = chance.choice(_SCHEMAS)
    room = _ROOM
    if chance.random() < 0.35:
        fields |= chance.choice(_PACINGS)
        # The built-in wordings need much room, and a toy that has left its script would use it all up.
        room = 2 * _ROOM if fields.keys() & {"seed", "schema", "tool_choice"} else _ROOM_FOR_WORDINGS
    return fields | {"limit": budget + room}


@dataclass
class Outcome:
    exact: dict
    """What must be the same on any server."""
    logprobs: list
    timings: dict


class Speaker:
    """Holds a conversation through its API's own package, a turn at a time."""

    def __init__(self, conversation):
        self.conversation, self.outcomes = conversation, []
        self._history = [{"role": "system", "content": filler(*conversation.system)}]
        self._results = []

    @property
    def turns_left(self):
        return len(self.conversation.questions) - len(self.outcomes)

    def connect(self, server, *, may_store):
        """A new server has no stored responses."""
        self._api, self._body = getattr(apis, self.conversation.api)(server), b""
        self._stores, self._previous_id = may_store and self.conversation.is_stored, None
        if self.conversation.api == "Ollama":
            self._api.client.chat = functools.partial(self._api.client.chat, logprobs=True, top_logprobs=3)
        _http_client(self._api).event_hooks["response"].append(self._keep_body)

    def disconnect(self):
        _http_client(self._api).close()

    def _keep_body(self, response):
        """`apis` passes on neither counts nor log-probabilities."""
        self._body = response.read()

    def take_turn(self):
        question = self.conversation.questions[len(self.outcomes)]
        news = self._results or [self._message(question)]
        fields = dict(question.fields)
        if self.conversation.api == "Chat":
            fields["top_logprobs"] = 3
        if self._previous_id:
            turn = self._api.ask(news, previous_response_id=self._previous_id, **fields)
        else:
            turn = self._api.ask([*self._history, *news], **fields)
        records = _records(self._body, is_stream=fields["stream"])
        self.outcomes.append(_outcome(turn, records))
        self._previous_id = records[-1].get("response", records[-1])["id"] if self._stores else None
        echo = turn.echo if self.conversation.echoes_reasoning else _without_reasoning(turn.echo)
        self._history += [*news, *echo]
        self._results = turn.results

    def _message(self, question):
        files, text = [picture(*recipe) for recipe in question.pictures], question.text
        if not files:
            return user(text)
        if self.conversation.api == "Ollama":
            return user(text) | {"images": files}
        return user([*map(self._picture_part, files), {"type": self._text_type, "text": text}])

    @property
    def _text_type(self):
        return "input_text" if self.conversation.api == "Responses" else "text"

    def _picture_part(self, file):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
        return {
            "Chat": {"type": "image_url", "image_url": {"url": data_url(file)}},
            "Responses": {"type": "input_image", "image_url": data_url(file)},
            "Messages": {"type": "image", "source": source},
        }[self.conversation.api]


def _http_client(api):
    return api.client._client


def _without_reasoning(value):
    if isinstance(value, list):
        kept = (item for item in value if dict(item).get("type") not in ("reasoning", "thinking"))
        return [_without_reasoning(item) for item in kept]
    kept = {key: item for key, item in value.items() if key not in ("reasoning_content", "thinking")}
    blocks = kept.get("content")
    return kept | ({"content": _without_reasoning(blocks)} if isinstance(blocks, list) else {})


def _records(body, *, is_stream):
    lines = [line.removeprefix(b"data: ") for line in body.split(b"\n")] if is_stream else [body]
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def _values_of(key, value):
    """At any depth."""
    if isinstance(value, dict):
        if key in value:
            return [value[key]]
        value = list(value.values())
    return [found for item in value for found in _values_of(key, item)] if isinstance(value, list) else []


def _outcome(turn, records):
    timings = _values_of("timings", records)[-1]
    exact = {name: getattr(turn, name) for name in ("reasoning", "content", "calls", "report", "ending")}
    exact["prompt_tokens"] = timings["cache_n"] + timings["prompt_n"]
    exact["reply_tokens"] = timings["predicted_n"]
    return Outcome(exact, _values_of("logprob", _values_of("top_logprobs", records)), timings)
