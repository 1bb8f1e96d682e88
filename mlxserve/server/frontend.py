"""Checks a request against one model, and turns it into what the engine runs."""

import copy
import logging
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mlxserve.cache.folder import CacheFolder
from mlxserve.chat.infill import Infill
from mlxserve.chat.limits import check_size
from mlxserve.chat.pictures import PictureProcessor
from mlxserve.chat.probe.template import PROMPT_ENDING_TOKENS
from mlxserve.chat.prompt import ChatPrompt
from mlxserve.chat.raw_prompt import raw_opening
from mlxserve.chat.render.template import ChatTemplate
from mlxserve.chat.truncation import truncated
from mlxserve.chat.turns.store import TurnStore
from mlxserve.config.settings import Preset, Settings, flag_name
from mlxserve.core.events import Finished
from mlxserve.core.request import ChatRequest, Grammar, Message, Sampling
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel
from mlxserve.errors import MlxserveError, PromptTooLong, RequestError
from mlxserve.models.context import context_length
from mlxserve.models.drafters import DrafterSpec
from mlxserve.models.files import FileSet
from mlxserve.models.spec import ModelSpec
from mlxserve.models.vision import VisionSpec
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.output.grammar.compiler import GrammarCompiler
from mlxserve.output.grammar.matcher import Matchers
from mlxserve.server.request_log import note_once
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.pacing import pacing_for
from mlxserve.thinking.plan import Allowance, ThinkingPlan, allowance_for, plan_thinking

log = logging.getLogger(__name__)

_TOKENS_OF_A_WORD = 4  # the next keystroke may change these last tokens before the cursor

OpenProcessor = Callable[[VisionSpec, Vocabulary], PictureProcessor]


class Frontend:
    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Any,
        open_processor: OpenProcessor,
        drafter: DrafterSpec | None = None,
    ) -> None:
        vocabulary, settings, vision = Vocabulary.of(tokenizer), spec.settings, spec.vision
        on_disk = settings.disk_cache_size and settings.cache_size != 0
        folder = CacheFolder(settings.cache_root, spec.checkpoint) if on_disk else None
        self.settings, self._context, self._preset = settings, spec.context_length, Preset()
        self.turn_store = TurnStore(folder)
        self.template = ChatTemplate(tokenizer, vocabulary, settings)
        self.infill = Infill.of(vocabulary)
        self._processor = open_processor(vision, vocabulary) if isinstance(vision, VisionSpec) else vision
        tool_format, protocol = self.template.tool_format, self.template.facts.style.protocol
        self.model = LanguageModel(
            spec, files_of(spec, drafter), vocabulary, tool_format, Matchers(vocabulary), folder, drafter
        )
        self._grammars = GrammarCompiler(vocabulary, tool_format, self.model.matchers, protocol)
        _check_forced_messages(settings, protocol.end)

    def under(self, preset: Preset | None) -> "Frontend":
        """The same model, with a preset's settings for the requests that it builds."""
        if not preset:
            return self
        other = copy.copy(self)
        other.settings, other._preset = self.settings.with_preset(preset), preset
        other._context = context_length(self.model.checkpoint, other.settings)
        return other

    def build(self, request_id: str, request: ChatRequest) -> tuple[GenerationRequest, ChatPrompt | None]:
        request = self._with_defaults(request)
        if request.raw_prompt is not None:
            return self._completion(request_id, request, request.raw_prompt), None
        if self.settings.truncate_history if request.may_truncate is None else request.may_truncate:
            request = self._truncated(request_id, request)
        prompt = self._chat_prompt(request)
        tokens, pictures = prompt.pictures.place(prompt.keys)
        plan = self._plan(request, tokens, prompt.opening)
        if plan.needs_closed_prompt:
            prompt.close_block()
            tokens, pictures = prompt.pictures.place(prompt.keys)
            plan = self._plan(request, tokens, prompt.opening)
        generation = replace(
            self._generation(request_id, request, tokens, plan),
            pictures=pictures,
            snapshot_points=tuple(prompt.snapshot_points()),
            keeps_reasoning=prompt.keeps_reasoning(),
        )
        return generation, prompt

    def count_tokens(self, request: ChatRequest) -> int:
        request = self._with_defaults(request)
        try:
            return len(self._chat_prompt(request).keys)
        except PromptTooLong as error:
            return error.tokens

    def prewarm(self, turn: GenerationRequest, prompt: ChatPrompt, end: Finished) -> GenerationRequest | None:
        """A request that computes the start of the next turn's prompt ahead of time, if that would help."""
        keys = prompt.next_prefix(end)
        if not 1 < len(keys) < self._context:
            return None
        tokens, pictures = prompt.pictures.place(keys)
        request = ChatRequest(max_tokens=0)
        plan = self._plan(request, tokens, Opening.CLOSED)
        # The new cache entry replaces the turn's, so it must keep those of the turn's snapshots that it
        # shares.
        earlier = turn.keys(turn.prompt)
        points = [at for at in turn.snapshot_points if at < len(keys) and earlier[:at] == keys[:at]]
        generation = self._generation(f"prewarm-{turn.id}", request, tokens, plan)
        return replace(generation, pictures=pictures, snapshot_points=tuple(points), is_prewarm=True)

    def _with_defaults(self, request: ChatRequest) -> ChatRequest:
        """The request, with the settings' and the preset's values where it has none."""
        preset, messages = self._preset, request.messages
        if preset.system and messages and all(message.role != "system" for message in messages):
            messages = (Message("system", preset.system), *messages)
        variables = self.settings.chat_template_kwargs if "chat_template_kwargs" in preset.settings else {}
        return replace(
            request,
            messages=messages,
            max_tokens=self.settings.max_tokens if request.max_tokens is None else request.max_tokens,
            stop=request.stop or preset.stop,
            template_kwargs=variables | request.template_kwargs,
        )

    def _truncated(self, request_id: str, request: ChatRequest) -> ChatRequest:
        def count_tokens(messages: tuple[Message, ...]) -> int:
            return self.count_tokens(replace(request, messages=messages))

        kept = truncated(request.messages, count_tokens, self._context, request.max_tokens or self._context)
        if dropped := len(request.messages) - len(kept):
            log.info("%s: the oldest %d messages are dropped, to fit the context.", request_id, dropped)
        return replace(request, messages=kept)

    def _chat_prompt(self, request: ChatRequest) -> ChatPrompt:
        check_size(request, self.model.vocabulary, self._context)
        return ChatPrompt(
            request,
            self._thinking(request),
            self.template,
            self.model.vocabulary,
            self.turn_store,
            self._context,
            self._processor,
        )

    def _generation(
        self, request_id: str, request: ChatRequest, tokens: list[int], plan: ThinkingPlan
    ) -> GenerationRequest:
        context_left, max_tokens = self._context_left(tokens, request), request.max_tokens
        return GenerationRequest(
            id=request_id,
            model=self.model.name,
            prompt=tuple(tokens),
            max_tokens=context_left if max_tokens is None else min(max_tokens, context_left),
            thinking=plan,
            sampling=self._sampling(request.sampling),
            top_logprobs=request.top_logprobs,
            stops=request.stop,
            tool_use=request.tool_use,
            grammar=self._grammar(request),
        )

    def _completion(
        self, request_id: str, request: ChatRequest, prompt: str | tuple[int, ...]
    ) -> GenerationRequest:
        check_size(request, self.model.vocabulary, self._context)
        tokens = self._raw_tokens(prompt, request.suffix)
        if not self.infill or (cursor := self.infill.cursor_in(tokens)) is None:
            plan = self._plan(request, tokens, self._raw_opening(request, tokens))
            generation = self._generation(request_id, request, tokens, plan)
            return replace(generation, verbatim=True, snapshot_points=(len(tokens) - 1,))
        style = replace(self.template.facts.style, declared=False)
        plan = plan_thinking(self.model.vocabulary, style, Opening.ANSWERING, Allowance(), None)
        return replace(
            self._generation(request_id, request, tokens, plan),
            verbatim=True,
            stop_tokens=self.infill.stop_tokens,
            cursor=cursor,
            snapshot_points=(cursor - _TOKENS_OF_A_WORD,) * (cursor > _TOKENS_OF_A_WORD),
        )

    def _raw_tokens(self, prompt: str | tuple[int, ...], suffix: str) -> list[int]:
        vocabulary = self.model.vocabulary
        if suffix and self.infill and isinstance(prompt, str):
            return self.infill.prompt(prompt, suffix)
        if suffix:
            cause = (
                "prompt is not text" if self.infill else f"{self.model.name} has no fill-in-the-middle tokens"
            )
            raise RequestError(
                f"suffix cannot be used: {cause}.", param="suffix", code="unsupported_parameter"
            )
        if isinstance(prompt, str):
            has_bos = prompt.startswith(vocabulary.tokenizer.bos_token or "\0")
            tokens = vocabulary.encode(prompt, with_bos=not has_bos)
        else:
            tokens = list(prompt)
            self._check_tokens(tokens, "prompt")
        if not tokens:
            raise RequestError("prompt is empty; give some text to continue.", param="prompt")
        return tokens

    def _raw_opening(self, request: ChatRequest, tokens: list[int]) -> Opening:
        vocabulary = self.model.vocabulary
        stops = (
            index + 1 for index in reversed(range(len(tokens))) if tokens[index] in vocabulary.stop_tokens
        )
        last_turn = self._text_of(tokens[next(stops, 0) :]).removeprefix(vocabulary.tokenizer.bos_token or "")
        thinking = self._thinking(request)
        if thinking is None and request.thinking.budget is not None:
            thinking = True
        return raw_opening(last_turn, self.template.facts, thinking)

    def _thinking(self, request: ChatRequest) -> bool | None:
        """Whether the model is to think. None leaves it to the template."""
        choices = (request.thinking.enabled, self.settings.thinking)
        unasked = False if request.thinking.off_unless_asked else None
        return next((choice for choice in choices if choice is not None), unasked)

    def _plan(self, request: ChatRequest, tokens: list[int], opening: Opening) -> ThinkingPlan:
        settings, style = self.settings, self.template.facts.style
        if request.raw_prompt is not None:
            style = replace(style, declared=False)
        allowance = allowance_for(request, settings, self._context_left(tokens, request))
        # An app that can only pick a preset cannot lower its budget for a title.
        if self.settings is not self.model.settings and request.thinking.budget is None:
            allowance = replace(allowance, lower_to_fit=True)
        # A request for no tokens only fills the cache, so no budget applies.
        if request.max_tokens == 0:
            allowance = Allowance()
        if allowance.budget is not None and not self.template.facts.shows_protocol:
            self._warn_of_budget()
        message = request.thinking.message
        if message is None:
            message = settings.reasoning_budget_message or None
        pacing = pacing_for(request, settings, self._text_of(tokens[-PROMPT_ENDING_TOKENS:]))
        return plan_thinking(self.model.vocabulary, style, opening, allowance, message, pacing)

    def _warn_of_budget(self) -> None:
        note_once(
            f"The template of {self.model.name} shows no known reasoning protocol, so a thinking budget caps "
            f"only a {self.template.facts.style.protocol.start} block. If the model thinks between other "
            "delimiters, give --think-start and --think-end.",
            logging.WARNING,
        )

    def _grammar(self, request: ChatRequest) -> Grammar | None:
        if not request.has_grammar:
            return None
        tool_use, headers = request.tool_use, self.template.facts.style.protocol.headers
        constraint = None if tool_use.choice == "required" else request.constraint
        header = headers.answer if headers and tool_use.callable else ""
        return self._grammars.compile(
            constraint, tool_use.callable, parallel=tool_use.parallel, answer_header=header
        )

    def _context_left(self, tokens: list[int], request: ChatRequest) -> int:
        context = self._context
        if len(tokens) >= context:
            raise PromptTooLong(len(tokens), context, "messages" if request.raw_prompt is None else "prompt")
        return context - len(tokens)

    def _sampling(self, asked: Sampling) -> Sampling:
        """The request's values override the server's, and those override the model's defaults."""
        self._check_tokens(list(asked.logit_bias or ()), "logit_bias")
        layers = (Sampling(seed=secrets.randbits(63)), self.settings.sampling, asked)
        given = {name: value for layer in layers for name, value in vars(layer).items() if value is not None}
        return replace(self.model.checkpoint.default_sampling, **given)

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        size = len(self.model.vocabulary)
        size = min(size, self.model.checkpoint.text_config.get("vocab_size") or size)
        if (unknown := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise RequestError(f"{param} names token {unknown}; use ids from 0 to {size - 1}.", param=param)

    def _text_of(self, tokens: list[int]) -> str:
        return self.model.vocabulary.bytes_of(tokens).decode(errors="ignore")


def files_of(spec: ModelSpec, drafter: DrafterSpec | None) -> FileSet:
    return spec.checkpoint.files | drafter.stamps if drafter else spec.checkpoint.files


def _check_forced_messages(settings: Settings, think_end: str) -> None:
    for name in ("reasoning_budget_message", "thinking_opening_message"):
        if think_end in getattr(settings, name):
            raise MlxserveError(f"{flag_name(name)} must not contain {think_end}: the server writes that.")
