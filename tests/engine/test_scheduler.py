"""The steps that requests get, as tables. No model runs; `scheduling.describe` explains the notation."""

import pytest
from pydantic import TypeAdapter

from mlxserve.core.events import Failed, Progress, Started
from mlxserve.core.request import Sampling, Tool, ToolUse
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.engine.generate.step import Abilities, Step
from mlxserve.engine.time_share import TimeShare
from support.scheduling import GRAMMAR, STOP, Driver, describe, paper_choice, request, serial_reply

HYBRID = Abilities(needs_snapshots=True)
ALPHABET = b"abcdefghijklmnopqrstuvwxyz"


def saying(text, after):
    """A model that continues a prompt of length `after` with `text`, and then stops."""
    return lambda tokens, _allowed: [*text, STOP][min(len(tokens) - after, len(text))]


def passes(steps):
    return [part for step in steps for part in step.split("; ") if part.startswith(("prefill", "decode"))]


def test_the_life_of_a_lone_request():
    assert Driver(choose=saying(b"Yes", 30)).add(request("a", 30)).finish() == [
        "restore a",
        "prefill a:29",
        "decode a:1",
        "draw a",  # the first token goes out at once
        "decode a:1",
        "draw a; decode a:?",
        "draw a; decode a:?",
        "draw a; decode a:?",
        "rollback a:1; store a:33; free a",  # the stop token was fed before it was read
    ]


def test_the_last_token_of_a_limit_is_never_fed():
    assert Driver().add(request("a", 5, 3)).finish() == [
        "restore a", "decode a:5", "draw a", "decode a:1", "draw a; decode a:?", "draw a",
        "store a:7; free a",
    ]  # fmt: skip


@pytest.mark.parametrize("abilities", [Abilities(rollback="none"), Abilities(streams_experts=True)])
def test_no_pass_is_risked_where_a_wasted_one_would_cost_too_much(abilities):
    steps = Driver(abilities, choose=saying(b"Yes", 5)).add(request("a", 5)).finish()
    assert steps[1:] == ["decode a:5", *["draw a", "decode a:1"] * 3, "draw a", "store a:8; free a"]


@pytest.mark.parametrize(
    ("abilities", "expected"),
    [
        (Abilities(), ["prefill a:11 b:14 c:19", "decode a:1 b:1 c:1"]),
        (HYBRID, ["prefill a:9! b:12! c:17!", "decode a:3 b:3 c:3"]),
        (Abilities(ragged=False), ["prefill a:11", "decode a:1", "prefill b:14"]),
        (Abilities(batches=False, ragged=False), ["prefill a:11", "decode a:1", "prefill b:14"]),
    ],
)
def test_prompts_that_arrive_together_share_a_pass(abilities, expected):
    lengths = {"c": 20, "a": 12, "b": 15}
    requests = [request(name, length, snapshot_points=(length - 3,)) for name, length in lengths.items()]
    steps = passes(Driver(abilities).add(*requests).finish())
    assert [" ".join([kind, *sorted(rows)]) for kind, *rows in map(str.split, steps)][
        : len(expected)
    ] == expected


@pytest.mark.parametrize(("abilities", "mark"), [(Abilities(), ""), (HYBRID, "!")])
def test_a_common_prefix_is_computed_once(abilities, mark):
    common = request("system", 64).prompt
    driver = Driver(abilities).add(*(request(name, [*common, *name.encode() * 20]) for name in "abc"))
    assert driver.finish()[:3] == ["restore a", f"prefill a:64{mark}", "store a:64; restore b c"]
    assert [driver.end_of(name).usage.cached_tokens for name in "abc"] == [0, 64, 64]


def test_followers_go_on_when_their_leader_is_cancelled():
    common = request("system", 500).prompt
    driver = Driver(prefill_size=100).add(*(request(name, [*common, ord(name)]) for name in "abc"))
    driver.until(lambda: len(driver.steps) == 3)
    driver.scheduler.cancel(driver.scheduler.find("a"))
    driver.finish()
    assert [driver.end_of(name).usage.cached_tokens for name in "bc"] == [164, 500]


def test_requests_that_cannot_batch_take_turns():
    driver = Driver(Abilities(batches=False, ragged=False)).add(request("a", 2, 4), request("b", 2, 4))
    assert [step[7] for step in passes(driver.finish())] == list("abababab")


def test_no_more_run_than_the_limit_and_the_rest_in_order():
    driver = Driver(max_concurrency=2).add(*(request(name, 3, 2 + n) for n, name in enumerate("abcd")))
    assert [step for step in driver.finish() if "restore" in step] == [
        "restore a b",
        "restore c",
        "restore d",
    ]


def test_a_forced_tail_is_one_pass_and_pads_no_neighbour_for_long():
    def passes_with(message):
        thinker = request("a", 3, 400, budget=2, message=message, stops=("x",))
        return passes(Driver().add(thinker, request("b", 3, 6)).finish())

    assert passes_with("Enough.")[3] == "decode a:10 b:?"
    assert passes_with("Enough." * 20)[3:5] == ["decode a:143", "decode b:? a:?"]


def test_a_reply_that_ends_in_its_tail_is_computed_to_its_end_for_the_next_turn():
    driver = Driver().add(request("a", 3, 99, budget=1, message="Enough."))
    driver.until(lambda: len(driver.steps) == 3)
    driver.scheduler.cancel(driver.scheduler.find("a"))
    assert driver.finish() == ["prefill a:11", "store a:14; free a"]


def test_reasoning_that_the_template_drops_is_not_stored():
    assert (
        Driver().add(request("a", 20, 30, budget=5, keeps_reasoning=False)).finish()[-1]
        == "store a:20; free a"
    )


@pytest.mark.parametrize(
    ("seconds_per_token", "abilities", "expected"),
    [
        (0.0001, Abilities(), [64, 2048, 2048]),
        (0.005, Abilities(), [64, 128, 128]),
        (1, Abilities(), [64, 64, 64]),
        (1, Abilities(streams_experts=True), [2048, 2048, 2048]),
    ],
)
def test_chunks_are_sized_to_take_under_a_second(seconds_per_token, abilities, expected):
    driver = Driver(abilities).add(request("a", 9000))
    driver.cost = lambda step: seconds_per_token * sum(chunk.width for chunk in step.chunks)
    assert passes(driver.finish())[:3] == [f"prefill a:{width}" for width in expected]


def test_a_chat_gets_its_first_token_before_a_long_prompt_gets_another_chunk():
    driver = Driver(HYBRID).add(request("agent", 9000))
    driver.until(lambda: len(driver.steps) == 3)
    driver.add(request("chat", 60, snapshot_points=(35, 57)))
    assert driver.finish()[:6] == [
        "restore chat",
        "prefill chat:35!",
        "prefill chat:22!",
        "decode chat:3",
        "draw chat",
        "prefill agent:256",
    ]


def test_a_chat_does_not_wait_for_the_turn_of_a_long_prompt_that_begins_like_it():
    system = request("system", 30).prompt
    driver = Driver().add(
        request("first", 9000), request("second", [*system, *request("second", 9999).prompt])
    )
    driver.until(lambda: len(driver.steps) == 3)
    assert driver.add(request("chat", [*system, *b"hello"])).finish()[:4] == [
        "prefill second:30", "store second:30; restore chat", "decode chat:5", "draw chat",
    ]  # fmt: skip


def test_a_chat_takes_no_more_of_a_long_conversation_than_they_share():
    driver = Driver().add(agent := request("agent", 9000, 99))
    driver.until(lambda: driver.events["agent"][1:])
    assert (
        driver.add(request("chat", [*agent.prompt[:30], *b"hello"])).finish()[0]
        == "store agent:30; restore chat"
    )


def test_a_deep_prompt_does_not_get_the_chunks_of_a_shallow_one():
    deep = request("deep", 49000)
    driver = Driver().add(deep, request("shallow", 6000))
    driver.paper.stored.append((list(deep.prompt[:40000]), set()))
    driver.cost = lambda step: sum(
        chunk.width * (0.0004 + 5e-8 * len(driver.paper.states[chunk.id])) for chunk in step.chunks
    )
    driver.finish()
    chunks = [chunk for step in driver.steps for chunk in step.chunks]
    widest = {name: max(chunk.width for chunk in chunks if chunk.id == name) for name in driver.requests}
    assert widest == {"deep": 256, "shallow": 1024}


def test_streams_get_a_share_of_the_time_beside_a_long_prompt():
    driver = Driver(prefill_size=64).add(request("stream", 3, 500))
    driver.cost = lambda step: 0.5 if step.is_prefill else 1 / 32
    driver.until(lambda: len(driver.steps) == 5)
    kinds = [step.split()[0] for step in passes(driver.add(request("agent", 1000)).finish())]
    assert kinds[:15] == ["prefill", *["decode"] * 4] * 3


def test_a_long_prompt_ages():
    driver = Driver(prefill_size=64).add(request("long", 64 * 10, 1))
    driver.add(*(request(f"short{number}", 128, 1) for number in range(70)))
    driver.until(lambda: driver.end_of("long"))
    assert 3 <= sum(bool(driver.end_of(f"short{number}")) for number in range(70)) <= 10


def test_a_prewarm_on_streamed_experts_reads_them_as_seldom_as_a_request():
    driver = Driver(Abilities(streams_experts=True)).add(request("a", 3000, 0, is_prewarm=True))
    assert passes(driver.finish()) == ["prefill a:2048", "prefill a:951"]


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_drafter_drafts_under_a_grammar_and_a_slow_one_loses_only_its_drafts(is_slow):
    asked = [request("a", 9, 60, grammar=GRAMMAR), request("b", 9, 60)]
    driver = Driver(Abilities(max_draft_depth=3), choose=paper_choice, speculate="model", draft_tokens=3)
    driver.is_late_for_drafts = is_slow
    driver.add(*asked).finish()
    for one in asked:
        assert driver.end_of(one.id).tokens == serial_reply(one, paper_choice)
    constrained, free = (driver.end_of(name).timings for name in "ab")
    assert 5 < constrained["draft_n"] <= (18 if is_slow else 180) and free["draft_n_accepted"] > 5
    assert (constrained["draft_n_accepted"] > 5) != is_slow


def test_a_prewarm_goes_in_small_chunks():
    driver, prompt = Driver(), request("a", 150).prompt
    assert driver.add(request("a", prompt, 0, is_prewarm=True)).finish() == [
        "restore a", "prefill a:64", "prefill a:64", "prefill a:21", "store a:149; free a",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("rollback", "after_the_check", "fed"),
    [("token", "rollback a:3; decode a:1 b:1", 34), ("pass", "rollback a:7; decode a:5 b:1", 38)],
)
def test_each_row_drafts_and_commits_for_itself(rollback, after_the_check, fed):
    prompts = {"a": [*ALPHABET[:20], *b".abc"], "b": list(ALPHABET[::-1][:24])}

    def choose(tokens, _allowed):
        return (b"defg1234" if tokens[0] == ord("a") else b"12345678")[min(len(tokens) - 24, 7)]

    driver = Driver(Abilities(rollback=rollback), choose=choose, speculate="lookup")
    steps = driver.add(*(request(name, prompt, 8) for name, prompt in prompts.items())).finish()
    assert steps[3:7] == ["draw a b", "decode a:1+6 b:1", "draw a b", after_the_check]
    end = driver.end_of("a")
    assert (end.message.content, end.timings["draft_n"], end.timings["draft_n_accepted"]) == (
        "defg1234",
        6,
        3,
    )
    assert (end.timings["forward_tokens"], end.timings["forward_passes"]) == (fed, 6)


def test_a_draft_is_cut_back_before_it_pads_a_batch_too_much():
    copier = request("a", [*ALPHABET, *ALPHABET, *ALPHABET[:25]], 99)
    driver = Driver(choose=lambda *_: ord("z"), speculate="lookup", max_concurrency=9, prefill_size=77)
    driver.add(*(request(name, list(name.encode()), 3) for name in "bcdefghi"), copier)
    driver.finish()
    widths = [[chunk.width for chunk in step.chunks] for step in driver.steps if not step.is_prefill]
    assert max(len(row) * max(row) - sum(row) for row in widths if row) == 64


@pytest.mark.parametrize(
    ("cost_per_drafted_token", "is_right", "least", "most"),
    [(0.05, True, 0.8, 1), (0.5, False, 0.001, 0.03), (3, True, 0.001, 0.03)],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_auto_drafts_only_while_that_saves_time(cost_per_drafted_token, is_right, least, most, rows):
    def choose(tokens, _allowed):
        return ord("a") + (len(tokens) if is_right else len(tokens) ** 2 // 13) % 2

    driver = Driver(choose=choose, speculate="auto")
    driver.cost = lambda step: max(
        (1 + cost_per_drafted_token * (c.width - 1) for c in step.chunks), default=0
    )
    steps = passes(driver.add(*(request(str(row), b"ab" * 5, 1000) for row in range(rows))).finish())
    assert least <= sum("+" in step for step in steps) / len(steps) <= most


def test_a_slow_grammar_waits_aside_and_computes_nothing_twice():
    driver = Driver(choose=lambda *_: ord("a")).add(
        request("slow", 3, 5, grammar=GRAMMAR), request("b", 3, 20)
    )
    driver.until(lambda: len(driver.steps) == 5)
    driver.answers_grammars = False
    assert not any("slow" in step for step in driver.finish()) and driver.end_of("b").reason == "length"
    driver.answers_grammars = True
    driver.finish()
    assert driver.end_of("slow").timings["forward_tokens"] == 3 + 5 - 1


def test_a_grammar_that_is_compiling_holds_up_no_later_request():
    driver = Driver(max_concurrency=1)
    driver.answers_grammars = False
    driver.add(request("slow", 3, grammar=GRAMMAR), request("b", 3)).finish()
    assert driver.end_of("b") and not driver.events["slow"]


def test_after_a_failure_in_a_batch_each_goes_on_alone_and_then_fails_alone():
    driver = Driver(cache_size=0).add(request("a", 3, 9), request("b", 3, 9))
    driver.until(lambda: len(driver.steps) == 5)
    driver.step(RuntimeError("Metal"))
    assert [describe(driver.step()) for _ in range(2)] == ["free a b", "restore a b"]
    assert describe(driver.step(RuntimeError("Metal again"))) == "decode a:5"
    driver.finish()
    assert isinstance(driver.end_of("a"), Failed) and driver.end_of("b").message.content == "x" * 9
    assert sum(isinstance(event, Started) for event in driver.events["b"]) == 1


def test_a_failure_spares_one_that_only_had_tokens_to_take_back():
    driver = Driver(Abilities(batches=False), choose=lambda *_: ord("c"), speculate="lookup")
    driver.add(request("a", b"abcdefg.ab" + b"cccde.cc", 9), request("b", 3, 9))
    driver.until(lambda: (step := driver.schedule()) and "a" in step.rollbacks)
    assert describe(driver.step(RuntimeError("Metal"))).endswith("decode b:?")
    driver.finish()
    assert isinstance(driver.end_of("b"), Failed) and driver.end_of("a").message.content == "c" * 9


@pytest.mark.parametrize("method", ["accept", "take_forced", "take_deltas"])
def test_a_fault_in_reading_one_reply_ends_that_reply_alone(monkeypatch, method):
    driver = Driver().add(request("a", 30), request("b", 30))
    monkeypatch.setattr(driver.scheduler.find("a").output, method, lambda *_: 1 / 0)
    driver.finish()
    assert isinstance(driver.end_of("a"), Failed) and driver.end_of("b").message.content == "x" * 8
    assert not driver.paper.states


def test_models_share_time_and_an_idle_one_saves_none_up():
    share, costs, turns = TimeShare(), {"prompt": 0.75, "stream": 0.25}, []
    for _ in range(5):
        share.charge("prompt", costs["prompt"])
    for _ in range(8):
        turns.append(share.in_order(costs)[0])
        share.charge(turns[-1], costs[turns[-1]])
    assert turns == ["stream", "stream", "stream", "prompt"] * 2


def test_a_thought_of_white_space_reports_its_progress():
    driver = Driver(choose=lambda *_: ord(" ")).add(request("a", 3, 99, budget=50))
    driver.until(lambda: len(driver.steps) == 3)
    _, progress = driver.events["a"]
    assert isinstance(progress, Progress) and (progress.is_thinking, progress.thinking.tokens) == (True, 1)


def test_requests_and_steps_are_data():
    full = request(
        "a",
        30,
        99,
        budget=3,
        message="Enough.",
        sampling=Sampling(0.6, logit_bias={5: 1.5}, seed=7),
        tool_use=ToolUse((Tool("f", "", {"type": "object"}),), "required"),
        grammar=GRAMMAR,
    )
    as_json = TypeAdapter(GenerationRequest)
    assert as_json.validate_json(as_json.dump_json(full)) == full
    driver = Driver().add(request("a", 30, 20, budget=3))
    driver.finish()
    as_json = TypeAdapter(list[Step])
    assert as_json.validate_json(as_json.dump_json(driver.steps)) == driver.steps
