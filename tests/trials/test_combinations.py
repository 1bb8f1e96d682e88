"""Random combinations of all features must give the replies of a cold server that has everything off.

`make stress` runs many more of them, and SEED picks others.
"""

import contextlib
import functools
import logging
import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from mlxserve.cache.footprint import BLOCK
from mlxserve.engine.sizes import MIN_WIDTH
from support import drafter_toys
from support.conversations import Speaker, random_conversation
from support.embedding import RECORDED, SHORT, recorded_vectors, rerank, scores, vectors
from support.encoder_toys import TEXTS
from support.harness import TOLERANCE, Server, trial_size, until

SEED = int(os.environ.get("SEED", 0))
COMBINATIONS = trial_size(5, 18)
CONVERSATIONS = trial_size(2, 4)
# The cuts at 15 and 22 fall inside a character.
BUDGETS = trial_size([0, 3, 6, 15, 22], [0, 1, 3, 6, 11, 15, 22, 40, 130])
# The first five have every kind of model and every kind of drafter.
PAIRS = [
    ("plain", "dflash"),
    ("hybrid", "mtp"),
    ("sliding", "assistant"),
    ("moe", "draft model"),
    ("seer", "lookup"),
    ("plain", "lookup"),
    ("hybrid", "draft model"),
    ("sliding", "lookup"),
    ("moe", "mtp"),
    ("seer", "draft model"),
    ("plain", "draft model"),
    ("hybrid", "dflash"),
    ("sliding", "draft model"),
    ("hybrid_moe", "lookup"),
    ("moe seer", "lookup"),
    ("hybrid", "lookup"),
    ("sliding", None),
    ("seer", None),
]
EVERYTHING_OFF = {
    "cache_size": 0,
    "disk_cache_size": 0,
    "speculate": "off",
    "prewarm": False,
    "max_concurrency": 1,
}


@dataclass
class Combination:
    kind: str
    drafter: str | None
    script: str
    template: str
    settings: dict
    is_memory_short: bool
    restarts: bool
    parks: bool
    has_encoders: bool
    waits_between_turns: bool
    conversations: list

    def __str__(self):
        server = {name: value for name, value in vars(self).items() if name != "conversations"}
        return "\n\n".join(map(str, [server, *self.conversations]))


def random_combination(number):
    chance = random.Random(f"{SEED} {number}")
    kind, drafter = PAIRS[number % len(PAIRS)]
    settings = _random_settings(chance, kind, drafter)
    return Combination(
        kind,
        drafter,
        script=chance.choice(["thinker", "runaway", "caller"]),
        template=chance.choice(["keeps", "drops"]),
        settings=settings,
        is_memory_short=chance.random() < 0.5,
        restarts=settings["disk_cache_size"] == "1GB",
        parks=chance.random() < 0.5,
        has_encoders=chance.random() < 0.4,
        waits_between_turns=chance.random() < 0.5,
        conversations=[
            random_conversation(chance, number * CONVERSATIONS + n, sees="seer" in kind, budgets=BUDGETS)
            for n in range(CONVERSATIONS)
        ],
    )


def _random_settings(chance, kind, drafter):
    settings = {
        "cache_size": chance.choice([None, None, "2MB", "600KB"]),
        "disk_cache_size": chance.choice(["1GB", "1GB", "2MB", 0]),
        "prewarm": chance.random() < 0.7,
        "prefill_size": chance.choice([37, 128, 2048]),
        "max_concurrency": chance.choice([1, 2, 4, 8]),
        "speculate": "off",
    }
    if drafter:
        settings["speculate"] = chance.choice(["auto", *["lookup" if drafter == "lookup" else "model"] * 2])
        settings["draft_tokens"] = chance.choice([None, 1, 3, 5])
    if "moe" in kind and chance.random() < 0.7:
        settings |= {"stream_experts": True, "expert_cache_size": chance.choice([0, "60KB"])}
    return settings


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, toy, seer):
    """Builds the folders of a model and of its drafter, if that has its own."""

    @functools.cache
    def build(kind, drafter, script, template):
        folder = tmp_path_factory.mktemp("pair")
        model, own = folder / "model", folder / "drafter"
        match kind, drafter:
            case _, "mtp":
                sparse = kind == "moe"
                return drafter_toys.build_qwen3_5(model, "inline", script, template, sparse=sparse), None
            case _, "assistant":
                drafter_toys.build_gemma4(model, script, template)
                return model, drafter_toys.build_assistant(own, script)
            case "plain", "dflash":
                drafter_toys.build_qwen3(model, script, template)
                return model, drafter_toys.build_dflash(own, script)
            case "hybrid", "dflash":
                drafter_toys.build_qwen3_5(model, "stripped", script, template)
                return model, drafter_toys.build_dflash(own, script, version=2)
            case "seer" | "moe seer", _:
                small = seer(layout="text") if drafter == "draft model" else None
                return seer(script, template, experts="moe" in kind), small
        small = toy("hybrid" if kind == "plain" else "plain") if drafter == "draft model" else None
        return toy(kind, script, template), small

    return build


def tight_limit(model, settings, conversations, expected):
    """Holds the longest request, so that none is refused or shortened, but hardly a second one."""
    longest = max(
        outcome.exact["prompt_tokens"] + question.fields["limit"]
        for conversation, outcomes in zip(conversations, expected, strict=True)
        for question, outcome in zip(conversation.questions, outcomes, strict=True)
    )
    with Server(model, **settings | {"memory_limit": "48MB"}) as server:
        sizes = server.runner.sizes
    passing = max(sizes.pass_bytes(MIN_WIDTH, longest, samples=True), 3 * sizes.context.of(BLOCK))
    request = sizes.context.of(longest) + 4 * sizes.snapshot.of(longest) + passing
    return sizes.weight_bytes + sizes.tower.weight_bytes + int(1.3 * request) + 2**20


def park_at_random(scheduler):
    """As a shortage of memory does, but that needs replies of hundreds of tokens."""
    chance, update, times = random.Random(SEED), scheduler.update, Counter()

    def update_and_park(*arguments):
        update(*arguments)
        for sequence in list(scheduler.running.values()):
            may_park = not (sequence.is_leaving or sequence.request.is_prewarm) and times[sequence.id] < 2
            if may_park and chance.random() < 0.04:
                times[sequence.id] += 1
                scheduler.park(sequence)

    scheduler.update = update_and_park


def converse(server, speaker, turns, *, may_store=False, waits=False):
    speaker.connect(server, may_store=may_store)
    for _ in range(turns):
        speaker.take_turn()
        if waits:  # as a reader does, which gives prewarming its chance
            until(lambda: server.is_idle, timeout=600)
    speaker.disconnect()


@contextlib.contextmanager
def encoding_beside(server):
    done = threading.Event()

    def encode():
        while True:
            assert vectors(server, "bert", SHORT) == pytest.approx(recorded_vectors("bert", 3), abs=2e-5)
            found = scores(rerank(server, "bert_reranker", documents=TEXTS[:2]))
            assert found == pytest.approx(RECORDED["bert_reranker"]["scores"][:2], abs=2e-5)
            if done.wait(0.2):
                return

    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(encode)
        try:
            yield
        finally:
            done.set()
        work.result()


def outcomes_when_cold(model, conversations):
    speakers = list(map(Speaker, conversations))
    with Server(model, timeout=600, **EVERYTHING_OFF) as server:
        for speaker in speakers:
            converse(server, speaker, speaker.turns_left)
    return [speaker.outcomes for speaker in speakers]


def outcomes_together(model, settings, combination):
    speakers = list(map(Speaker, combination.conversations))

    def run_server(turns_of):
        with (
            Server(model, timeout=600, **settings) as server,
            encoding_beside(server) if combination.has_encoders else contextlib.nullcontext(),
            ThreadPoolExecutor(len(speakers)) as pool,
        ):
            if combination.parks:
                park_at_random(server.scheduler)
            options = {"may_store": True, "waits": combination.waits_between_turns}
            for talk in [pool.submit(converse, server, each, turns_of(each), **options) for each in speakers]:
                talk.result()

    # Only a long conversation's token ids outlive its server. A short one would be tokenised anew.
    if combination.restarts:
        run_server(lambda speaker: 1 if speaker.conversation.is_long else speaker.turns_left)
    run_server(lambda speaker: speaker.turns_left)
    return [speaker.outcomes for speaker in speakers]


@pytest.mark.parametrize("number", range(COMBINATIONS))
def test_a_combination_replies_as_a_cold_server_does(number, checkpoints, request, caplog):
    combination = random_combination(number)
    # pytest shows this with any failure.
    request.node.add_report_section("call", "combination", f"SEED={SEED}, number {number}: {combination}")
    model, drafter = checkpoints(
        combination.kind, combination.drafter, combination.script, combination.template
    )
    expected = outcomes_when_cold(model, combination.conversations)

    settings = combination.settings | {"draft_model": drafter and str(drafter)}
    if combination.has_encoders:
        settings["models_dir"] = [request.getfixturevalue("encoders")]
    if combination.is_memory_short:
        settings["memory_limit"] = tight_limit(model, settings, combination.conversations, expected)
    found = outcomes_together(model, settings, combination)

    totals = Counter()
    for name, outcomes in enumerate(found):
        for turn, (warm, cold) in enumerate(zip(outcomes, expected[name], strict=True)):
            place = f"SEED={SEED}, combination {number}, conversation {name}, turn {turn}"
            assert warm.exact == cold.exact, place
            assert warm.logprobs == pytest.approx(cold.logprobs, abs=TOLERANCE), place
            assert cold.timings["cache_n"] == 0 and "draft_n" not in cold.timings
            totals.update(turns=1, calls=len(warm.exact["calls"]), logprobs=len(warm.logprobs))
            totals.update(cached=warm.timings["cache_n"], drafted=warm.timings.get("draft_n_accepted", 0))
    # A drafter or a cache file that fails costs only time, so it shows nowhere but in the log.
    complaints = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert [line for line in complaints if "The model wrote a malformed call" not in line] == []
    print(f"\n{combination.kind}, {combination.drafter}: {dict(totals)}", end=" ")
