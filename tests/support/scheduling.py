"""A scheduler driven by hand, with no thread and no HTTP, and the plain serial loop that it must match."""

import contextlib
import zlib
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import numpy as np

from mlxserve.cache.footprint import Footprint, LayerFootprint
from mlxserve.cache.prefix import common_length
from mlxserve.config.settings import Settings
from mlxserve.core.events import Failed, Finished
from mlxserve.core.request import Grammar
from mlxserve.engine.generate.request import GenerationRequest, output_processor_for
from mlxserve.engine.generate.scheduler import GrammarQuery
from mlxserve.engine.generate.sequence import Status
from mlxserve.engine.generate.step import Abilities, CacheHit, Drawn, StepResult
from mlxserve.engine.memory import Ledger
from mlxserve.engine.reservations import fit_alone
from mlxserve.engine.residents import LanguageResident, Residency
from mlxserve.engine.sizes import ModelSizes, Workspace
from mlxserve.output.grammar.matcher import allowed_tokens
from mlxserve.output.tools.formats import JSON_TOOLS
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.plan import Allowance, plan_thinking
from mlxserve.thinking.protocols import BlockStyle, ReasoningProtocol

SIZE, STOP = 128, 0
PONDER = ord("?")
"""After a prompt that begins with this, `paper_choice` writes lines and never stops."""
STYLE = BlockStyle(ReasoningProtocol("brackets", "[", "]"))
GRAMMAR = Grammar("every fifth token is one of a, b and c", "response_format")
BYTE_A_TOKEN = ModelSizes(context=Footprint((LayerFootprint(bytes_per_token=1),)))


class Letters:
    """A vocabulary of the ASCII characters."""

    added, fragments, adds_leading_space = {}, frozenset(), False
    stop_tokens, blanks = frozenset([STOP]), frozenset(b" \n")

    def __len__(self):
        return SIZE

    def piece(self, token):
        return bytes([token])

    def bytes_of(self, tokens):
        return bytes(tokens)

    def encode_within(self, text, controls=True):
        return list(text.encode())


LETTERS = Letters()


def request(name, prompt, max_tokens=8, *, budget=None, message="", when_sure=False, **fields):
    """`prompt` is tokens, or a length for tokens that no other name's prompt begins with."""
    if isinstance(prompt, int):
        prompt = np.random.default_rng(zlib.crc32(name.encode())).integers(33, 91, prompt).tolist()
    opening = Opening.ANSWERING if budget is None else Opening.OPEN
    allowance = Allowance(
        budget, chosen=True, lower_to_fit=True, max_tokens=max_tokens or None, stops_when_sure=when_sure
    )
    plan = plan_thinking(LETTERS, STYLE, opening, allowance, message)
    return GenerationRequest(name, "model", tuple(prompt), max_tokens, plan, **fields)


def output_for(request):
    return output_processor_for(request, LETTERS, JSON_TOOLS)


@cache
def grammar_mask(num_consumed):
    allowed = np.isin(np.arange(SIZE), list(b"abc")) | bool(num_consumed % 5)
    return np.packbits(allowed, bitorder="little").tobytes()


@cache
def allowed_by(mask, grammar_bits):
    if grammar_bits:
        return allowed_tokens(grammar_bits, SIZE)
    return np.isin(np.arange(SIZE), list(mask.tokens)) == mask.allow if mask else np.ones(SIZE, bool)


def serial_reply(request, choose):
    """The oracle: one request, one token at a time, and the whole context each time."""
    output, tokens, num_consumed = output_for(request), list(request.prompt), 0
    tokens += output.take_forced() if request.max_tokens else []
    while request.max_tokens and not output.finish_reason:
        bits = grammar_mask(num_consumed) if output.follows_grammar else None
        if output.accept(token := choose(tokens, allowed_by(output.mask, bits))):
            tokens.append(token)
            num_consumed += bool(bits)
        if trial := output.trial:
            while not trial.verdict:
                trial.read([paper_answer([*tokens, *trial.tokens])])
            tokens += output.end_trial()
        tokens += output.take_forced()
    return tuple(tokens[len(request.prompt) :])


def paper_choice(tokens, allowed):
    """Mostly a cycle, so that drafts are often right. The exceptions depend on the whole context."""
    digest = zlib.crc32(bytes(tokens))
    wish = {0: STOP, 1: ord("]")}.get(digest % 97, ord("a") + (digest if digest % 7 == 0 else tokens[-1]) % 5)
    if tokens[0] == PONDER:
        wish = ord("\n") if digest % 23 == 0 else ord("a") + wish % 5
    return next(token % SIZE for token in range(wish, wish + SIZE) if allowed[token % SIZE])


def paper_answer(tokens):
    """The next token of a trial's answer, and its log-probability. Both depend on the whole context."""
    digest = zlib.crc32(bytes(tokens))
    return ord("}" if digest % 2 and tokens[-1] != ord("{") else "4"), -1.0 * (digest % 3 == 0)


class PaperRunner:
    """Keeps lists of tokens where the real one keeps arrays, and asserts that each step could be run."""

    def __init__(self, abilities, choose):
        self.abilities, self.choose = abilities, choose
        self.states, self.snapshots, self.drafts, self.last_pass, self.stored = {}, {}, {}, {}, []
        self.guess = lambda _name, tokens: ord("a") + tokens[-1] % 5
        """The drafter's next token, or None if it fails."""
        self.answer, self.marks = paper_answer, {}
        self._restored = {}

    def take_restored(self):
        restored, self._restored = self._restored, {}
        return restored

    def run(self, step):
        result = StepResult()
        for name, count in step.rollbacks.items():
            width = self.last_pass.pop(name)
            assert count == width or (0 < count < width and self.abilities.rollback == "token")
            assert self.abilities.rollback != "none"
            del self.states[name][-count:]
        for name in step.rewinds:
            del self.states[name][self.marks.pop(name) :]
            self.drafts[name] = None
        if step.stores or step.frees or step.rewinds:
            self.last_pass = {}
        for store in step.stores:
            assert store.id not in self.marks
            tokens = self.states[store.id]
            assert 0 < store.length <= len(tokens) and (store.length == len(tokens) or not store.snapshot)
            ends = self.snapshots[store.id] | ({store.length} if store.snapshot else set())
            self.stored.append((tokens[: store.length], ends))
        for name in step.frees:
            self.states.pop(name, None)
            self.marks.pop(name, None)
            self._restored.pop(name, None)
        for restore in step.restores:
            name = restore.request.id
            assert name not in self.states and len(restore.tokens) <= restore.reserved
            hit = self._restored[name] = self._find(restore.tokens[:-1])
            self.states[name], self.snapshots[name] = list(restore.tokens[: hit.num_cached]), {hit.num_cached}
        result.drawn = {draw.id: self._draw(draw) for draw in step.draws}
        if step.chunks:
            self._forward(step, result)
        return result

    def _find(self, tokens):
        cached = shared = 0
        for stored, ends in self.stored:
            length = common_length(np.array(stored), np.array(tokens))
            resumable = max(end for end in {0, *ends} if end <= length)
            cached = max(cached, resumable if self.abilities.needs_snapshots else length)
            shared = max(shared, length)
        return CacheHit(cached, shared)

    def _draw(self, draw):
        tokens, draft = self.states[draw.id], self.drafts.pop(draw.id)
        assert draw.is_trial == (draw.id in self.marks)
        if draw.is_trial:
            assert draft == []
            answer = self.answer(tokens)
            return Drawn([answer[0]], logprobs=[[answer]])
        masks = draw.grammar_masks or [None] * (1 + len(draft))
        ends = range(len(tokens) - len(draft), len(tokens) + 1)[: len(masks)]
        drawn = [
            self.choose(tokens[:end], allowed_by(draw.mask, bits))
            for end, bits in zip(ends, masks, strict=True)
        ]
        return Drawn(drawn, draft)

    def _forward(self, step, result):
        self.last_pass = {}
        for chunk in step.chunks:
            tokens = self.states[chunk.id]
            if chunk.marks:
                assert chunk.id not in self.marks
                self.marks[chunk.id] = len(tokens)
            assert not (chunk.id in self.marks and (chunk.draft or chunk.draft_depth or step.is_prefill))
            fed = list(chunk.tokens or result.drawn[chunk.id].tokens)
            assert not (chunk.draft_depth and self.abilities.drafts_from_hidden) or len(chunk.tokens) == 1
            tokens += fed
            draft = list(chunk.draft)
            tokens += draft
            for _ in range(chunk.draft_depth):
                if (token := self.guess(chunk.id, tokens)) is not None:
                    draft.append(token)
                    tokens.append(token)
            assert len(tokens) <= chunk.reserved
            self.last_pass[chunk.id], result.num_drafted[chunk.id] = len(fed + draft), len(draft)
            result.shown_drafts |= {chunk.id: draft} if chunk.shows_draft else {}
            self.snapshots[chunk.id] |= {len(tokens)} if chunk.snapshot else set()
            self.drafts[chunk.id] = None if step.is_prefill else draft
        assert self.abilities.batches or len(step.chunks) == 1
        assert self.abilities.ragged or len(set(self.last_pass.values())) == 1


def paper_resident(name, sizes, settings, residency=Residency.LOADED):
    """What the ledger sees of a model."""
    files = SimpleNamespace(reading=contextlib.nullcontext)
    device = SimpleNamespace(open=lambda _: SimpleNamespace(sizes=sizes))
    resident = LanguageResident(SimpleNamespace(name=name, settings=settings, files=files), device, int)
    resident.residency = residency
    return resident


class Driver:
    """Plays the engine's loop. Without `runner` there is no model, and `choose` picks each token."""

    def __init__(self, abilities=None, *, runner=None, choose=None, **settings):
        settings = Settings(**{"speculate": "off", "disk_cache_size": 0, **settings})
        self.model = paper_resident("model", BYTE_A_TOKEN, settings)
        self.scheduler = self.model.scheduler
        self.scheduler.abilities = abilities or Abilities()
        self.paper = PaperRunner(self.scheduler.abilities, choose or (lambda *_: ord("x")))
        self.runner = runner or self.paper
        self.capacity = 10**12
        self.parked = []
        self.restores_at_once = True
        self.cost = lambda step: 0.001
        self.steps, self.events, self.queries = [], defaultdict(list), {}
        self.requests = {}
        self.answers_grammars, self.is_late_for_drafts = True, False
        self._num_consumed = defaultdict(int)

    @property
    def ledger(self):
        return Ledger([self.model], [], self.capacity)

    def add(self, *requests):
        for asked in requests:
            one = self.requests[asked.id] = fit_alone(
                asked, self.model.sizes, self.scheduler.settings, self.capacity
            )
            self.scheduler.add(one, output_for(one), len(self.events))
            self.events[one.id] = []
            if one.grammar:
                self.queries[one.id] = [GrammarQuery((), ())]
        return self

    def answer_grammar(self, name):
        for query in self.queries.pop(name):
            self._answer(name, query)

    def _answer(self, name, query):
        self._num_consumed[name] += len(query.tokens)
        masks = [grammar_mask(self._num_consumed[name])]
        for token in query.draft:
            if not allowed_tokens(masks[-1], SIZE)[token]:
                break
            masks.append(grammar_mask(self._num_consumed[name] + len(masks)))
        if sequence := self.scheduler.find(name):
            self.scheduler.set_grammar_masks(sequence, tuple(masks))

    def finish_restores(self):
        for name, hit in self.runner.take_restored().items():
            if (sequence := self.scheduler.find(name)) and sequence.status is Status.RESTORING:
                self.scheduler.start(sequence, hit)

    def schedule(self):
        free = self.ledger.unreserved_bytes()
        return self.scheduler.schedule(Workspace(self.model.sizes, lambda: free))

    def step(self, error=None):
        scheduler = self.scheduler
        for name in list(self.queries) if self.answers_grammars else ():
            sequence = scheduler.find(name)
            if not (self.is_late_for_drafts and sequence and sequence.num_drafted):
                self.answer_grammar(name)
        while action := self.ledger.next_action():
            self.parked += [action.claim.sequence.id] * (action.kind == "park")
            getattr(scheduler, action.kind)(action.claim.sequence)
            assert action.kind == "park" or self.ledger.unreserved_bytes() >= 0
        if step := self.schedule():
            assert self.schedule() == step, "asking changed something"
            self.steps.append(step)
            result = self.runner.run(step)
            if error:
                scheduler.fail_step(step, error)
            else:
                scheduler.update(step, result, self.cost(step))
        if self.restores_at_once:
            self.finish_restores()
        for name, output in scheduler.take_outputs():
            if isinstance(output, GrammarQuery):
                self.queries.setdefault(name, []).append(output)
            else:
                assert not self.end_of(name), "an event came after the last"
                self.events[name].append(output)
        for sequence in [*scheduler.waiting.values(), *scheduler.running.values()]:
            sequence.check_invariants()
        return step

    def until(self, condition):
        while not condition():
            assert self.step() or condition(), "the scheduler ran out of work"

    def finish(self):
        """Run until nothing is left, and return the steps that took, in short."""
        first = len(self.steps)
        while self.step() or (self.queries and self.answers_grammars):
            assert len(self.steps) < first + 20_000, "it never ends"
        return list(map(describe, self.steps[first:]))

    def end_of(self, name):
        return next((event for event in self.events[name][-1:] if isinstance(event, Finished | Failed)), None)


def describe(step):
    """As in "draw a; decode a:? b:3+2": `?` is a token not yet read, `+2` a draft, and `!` a snapshot."""

    def width(chunk):
        drafted = len(chunk.draft) + chunk.draft_depth
        return f"{len(chunk.tokens) or '?'}{f'+{drafted}' * bool(drafted)}{'!' * chunk.snapshot}"

    parts = {
        "rollback": [f"{name}:{count}" for name, count in step.rollbacks.items()],
        "rewind": step.rewinds,
        "store": [f"{store.id}:{store.length}" for store in step.stores],
        "free": step.frees,
        "restore": [restore.request.id for restore in step.restores],
        "draw": [draw.id for draw in step.draws],
        "mark": [chunk.id for chunk in step.chunks if chunk.marks],
        "prefill" if step.is_prefill else "decode": [f"{chunk.id}:{width(chunk)}" for chunk in step.chunks],
    }
    return "; ".join(f"{name} {' '.join(words)}" for name, words in parts.items() if words)
