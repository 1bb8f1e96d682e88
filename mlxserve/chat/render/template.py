"""One model's chat template: messages in, text out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlxserve.chat.probe.sentinels import ASK, Render
from mlxserve.chat.probe.stops import find_stops
from mlxserve.chat.probe.template import opening_of, probe
from mlxserve.chat.render.escaping import Escaper, restore_marks
from mlxserve.chat.render.messages import count_leading_system, fit_to_template
from mlxserve.chat.render.parts import taking_parts
from mlxserve.chat.render.tool_loops import fit_tool_loops, tool_instructions
from mlxserve.chat.render.tool_schemas import fit_schema
from mlxserve.config.settings import Settings
from mlxserve.core.request import EFFORTS, ChatRequest, Json, Message, Tool, ToolCall
from mlxserve.errors import MlxserveError, RequestError, first_line
from mlxserve.models.vocabulary import Vocabulary, any_of
from mlxserve.output.tools.formats import find_format
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.protocols import BlockStyle, ReasoningProtocol

# These would reach apply_chat_template as its own arguments, not as template variables.
_NOT_VARIABLES = frozenset({
    "self", "messages", "conversation", "conversations", "tools", "chat_template", "add_generation_prompt",
    "tokenize", "padding", "continue_final_message", "truncation", "max_length", "return_tensors",
    "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs",
})  # fmt: skip


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    opening: Opening


class ChatTemplate:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, settings: Settings) -> None:
        """`tokenizer` is mlx-lm's wrapper."""
        if reserved := sorted(settings.chat_template_kwargs.keys() & {*_NOT_VARIABLES, "thinking_budget"}):
            raise MlxserveError(f"--chat-template-kwargs cannot set {reserved[0]}; remove it.")
        self._render, source = _renderer(tokenizer, vocabulary.tokenizer, settings.chat_template_kwargs)
        self.exists = bool(tokenizer.has_chat_template)
        added = {token.content for token in vocabulary.added.values()}
        self.facts = probe(self._render, source, added, _described_protocol(settings))
        inferred = vocabulary.tokenizer.init_kwargs.get("tool_parser_type")
        self.tool_format = find_format(source + _with_a_tool(self._render), inferred)
        protocol = self.facts.style.protocol
        call_markers = [marker for marker in (self.tool_format.start, self.tool_format.end) if marker]
        delimiters = [protocol.start, protocol.end, *protocol.answer_markup, *call_markers]
        self.escaper = Escaper(vocabulary, source, delimiters)
        stops = [vocabulary.piece(token).decode(errors="ignore") for token in vocabulary.stop_tokens]
        self.turn_end = any_of([self.facts.turn_end, *stops])

    def will_think(self, thinking: bool | None) -> bool:
        return self.facts.thinks_by_default if thinking is None else thinking

    def render(self, request: ChatRequest, thinking: bool | None) -> RenderedPrompt:
        messages = request.messages
        last = messages[-1]
        unfinished = last if last.can_be_continued else None
        text = self.render_messages(messages[:-1] if unfinished else messages, request, thinking)
        prompt = RenderedPrompt(text, opening_of(text, self.facts.style.protocol))
        if not self.will_think(thinking):
            if self.facts.switch and prompt.opening is Opening.UNOPENED:
                prompt = replace(prompt, opening=Opening.CLOSED)
            else:
                prompt = self.close_block(prompt, request)
        return self._continue(prompt, unfinished, request) if unfinished else prompt

    def render_messages(
        self, messages: Sequence[Message], request: ChatRequest, thinking: bool | None
    ) -> str:
        if not self.exists:
            raise RequestError("This model has no chat template. Use /v1/completions.", param="messages")
        variables = self._variables(request, thinking)
        messages = fit_tool_loops(list(map(self._escaped, messages)), self.facts.tools, self.tool_format)
        shown = [fit_schema(tool, self.facts.tools).as_function() for tool in request.tool_use.tools]
        if tools := self.escaper.escape_json(shown):
            if self.facts.tools.lists_tools:
                variables["tools"] = tools
            else:
                instructions = Message("system", tool_instructions(tools, self.tool_format))
                messages.insert(count_leading_system(messages), instructions)
        fitted = fit_to_template(messages, self.facts, thinking_off=thinking is False)
        try:
            return restore_marks(self._render(fitted, add_generation_prompt=True, **variables))
        except Exception as error:
            raise RequestError(
                f"The model's chat template refused these messages: {first_line(error)}", param="messages"
            ) from error

    def close_block(
        self, prompt: RenderedPrompt, request: ChatRequest, reasoning: str = ""
    ) -> RenderedPrompt:
        """End the prompt so that the reply is all answer."""
        style = self._style(request)
        if prompt.opening is Opening.OPEN:
            return RenderedPrompt(prompt.text + reasoning + style.closing, Opening.CLOSED)
        if prompt.opening is Opening.UNOPENED and style.declared:
            return RenderedPrompt(prompt.text + style.opened(reasoning) + style.closing, Opening.CLOSED)
        return replace(prompt, opening=Opening.CLOSED)

    def before_empty_block(self, text: str) -> str:
        """The text without the closed thinking block at its end, or all of it if it has none there."""
        head, start, block = text.rpartition(self.facts.style.protocol.start)
        is_last = start and self.facts.style.protocol.end in block and not self.turn_end.search(block)
        return head if is_last else text

    def _continue(self, prompt: RenderedPrompt, message: Message, request: ChatRequest) -> RenderedPrompt:
        """Append an unfinished assistant message to the prompt, for the model to go on from."""
        message = self._escaped(message)
        reasoning = message.reasoning or ""
        if message.content:
            # An empty request has no tools, so the block is closed in the way that leads to text and not to a
            # call.
            closed = self.close_block(prompt, ChatRequest(), reasoning)
            return RenderedPrompt(closed.text + message.content, Opening.ANSWERING)
        if message.closed:
            return self.close_block(prompt, request, reasoning)
        if message.reasoning is None or prompt.opening is Opening.CLOSED:
            return prompt
        opener = self._style(request).opened() if prompt.opening is Opening.UNOPENED else ""
        return RenderedPrompt(prompt.text + opener + reasoning, Opening.OPEN)

    def _style(self, request: ChatRequest) -> BlockStyle:
        return self.facts.style.for_reply(may_call=bool(request.tool_use.callable))

    def _escaped(self, message: Message) -> Message:
        escape = self.escaper.escape
        return replace(
            message,
            content=escape(message.content, allow_markup=message.role == "system"),
            reasoning=message.reasoning and escape(message.reasoning),
            tool_calls=tuple(map(self._escaped_call, message.tool_calls)),
        )

    def _escaped_call(self, call: ToolCall) -> ToolCall:
        arguments = json.dumps(self.escaper.escape_json(call.arguments_object), ensure_ascii=False)
        return replace(call, name=self.escaper.escape(call.name), arguments=arguments)

    def _variables(self, request: ChatRequest, thinking: bool | None) -> Json:
        variables = dict(request.template_kwargs)
        if reserved := sorted(variables.keys() & _NOT_VARIABLES):
            raise RequestError(
                f"chat_template_kwargs cannot set {reserved[0]}; remove it.", param="chat_template_kwargs"
            )
        if (switch := self.facts.switch) and thinking is not None:
            variables[switch.name] = switch.on if thinking else switch.off
        if (effort := request.thinking.effort) and self.facts.efforts and thinking is not False:
            variables[self.facts.effort_variable] = _nearest_effort(effort, self.facts.efforts)
        return variables


def stops_of_template(tokenizer: Any, settings: Settings) -> set[str]:
    """The special tokens with which the template ends a turn. `tokenizer` is mlx-lm's wrapper.

    This works without a `Vocabulary`, because a vocabulary's stop tokens are fixed when it is created.
    """
    render, source = _renderer(tokenizer, tokenizer._tokenizer, settings.chat_template_kwargs)
    added = tokenizer.added_tokens_decoder.values()
    facts = probe(render, source, {token.content for token in added}, _described_protocol(settings))
    return find_stops(render, facts, {token.content for token in added if token.special})


def _nearest_effort(effort: str, accepted: Sequence[str]) -> str:
    """Of two that are equally near, the higher is chosen."""
    return min(reversed(accepted), key=lambda known: abs(EFFORTS.index(known) - EFFORTS.index(effort)))


def _described_protocol(settings: Settings) -> ReasoningProtocol | None:
    if settings.think_start and settings.think_end:
        return ReasoningProtocol("as given", settings.think_start, settings.think_end)
    return None


def _with_a_tool(render: Render) -> str:
    """Render a prompt with one tool, or nothing if the template rejects it.

    A template written in Python has no source in which to find its call format, but its prompt describes it.
    """
    try:
        messages = [{"role": "system", "content": ""}, ASK]
        return render(messages, tools=[Tool("probe", "", {"type": "object"}).as_function()])
    except Exception:
        return ""


def _renderer(wrapper: Any, tokenizer: Any, defaults: Json) -> tuple[Render, str]:
    """The function that renders the template, and the template's source.

    This bypasses mlx-lm's wrapper where it can, because the wrapper turns thinking on whenever the switch is
    unset.
    """
    is_jinja = tokenizer.chat_template and not tokenizer.init_kwargs.get("chat_template_type")
    owner = tokenizer if is_jinja else wrapper

    def render(messages: list[Json], **variables: Any) -> str:
        return str(owner.apply_chat_template(messages, tokenize=False, **defaults | variables))

    if is_jinja:
        return taking_parts(render), str(tokenizer.chat_template)
    return render, f"{wrapper.think_start or ''} {wrapper.think_end or ''}"
