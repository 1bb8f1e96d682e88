"""The opening message, the sentence cut, and the switch that turns on both and a wrap-up."""

import random
import re

import mlx_lm
import pytest

from mlxserve import InvalidThinkingBudget, cap_thinking
from mlxserve.errors import MlxserveError
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.pacing import LARGE_BUDGET, SMALL_BUDGET, Pacing
from mlxserve.thinking.plan import Allowance, plan_thinking
from mlxserve.thinking.processor import ThinkingBudgetProcessor
from mlxserve.thinking.protocols import HARMONY, THINK, BlockStyle
from support import toys
from support.apis import APIS
from support.harness import ANSWER, QUESTION, TOOLS, assert_matches_mlx_lm, first_thoughts
from support.scripted import Pieces, play, vocabulary_of

# Sentences of seven tokens. After any line that is forced, the toy begins at the first word again.
SENTENCES = [
    token for at, stop in enumerate(b".!?") for token in (*toys._WORDS[6 * at : 6 * at + 6], bytes([stop]))
]
PROSE = [
    [toys.HEADER, b"<think>", b"\n", *SENTENCES, SENTENCES[0]],
    [b"</think>", b"\n\n", *toys.ANSWER, toys.EOS.encode()],
]
STYLE, OPENED = BlockStyle(THINK), "<think>\n"


def plan(allowance, opening=Opening.OPEN, message=None, style=STYLE, prompt_ending=OPENED, **pacing):
    """With a token for each byte."""
    return plan_thinking(
        Pieces(), style, opening, allowance, message, Pacing(prompt_ending=prompt_ending, **pacing)
    )


def chosen(budget, limit=None):
    return Allowance(budget, chosen=True, max_tokens=limit, reserve=4096)


@pytest.mark.parametrize(
    ("opening", "style", "prompt_ending", "head"),
    [
        (Opening.OPEN, STYLE, OPENED, b"Only 9\n"),
        (Opening.OPEN, STYLE, "<think>", b"\nOnly 9\n"),
        (Opening.OPEN, STYLE, "<think>\nSo far", b""),
        (Opening.OPEN, STYLE, "far into a thought", b""),
        (Opening.UNOPENED, STYLE, "", b"\nOnly 9\n"),
        (Opening.UNOPENED, BlockStyle(THINK, after_start=""), "", b"Only 9\n"),
        (Opening.UNOPENED, BlockStyle(HARMONY), "", b"Only 9\n"),
        (Opening.CLOSED, STYLE, "<think>\n\n</think>\n\n", b""),
    ],
)
def test_an_opening_message_is_the_thoughts_first_line(opening, style, prompt_ending, head):
    made = plan(chosen(9), opening, None, style, prompt_ending, opening_message=" Only {budget}\n\n")
    assert bytes(made.head) == head and made.overhead.opening_message == len(head)


def test_an_opening_message_names_the_cap_in_force_however_the_limit_lowers_it():
    for limit in range(1, 260):
        made = plan(Allowance(5000, max_tokens=limit, reserve=4096), opening_message="{budget} {x} {budget}")
        cap = made.cap.tokens
        assert bytes(made.head) == (f"{cap} {{x}} {cap}\n".encode() if cap else b"")
        assert made.cap.has_room == plan(Allowance(5000, max_tokens=limit, reserve=4096)).cap.has_room
        assert made.answer_room >= limit // 2 or not made.cap.has_room
    assert cap > 100 and not plan(chosen(0, 20), opening_message="x" * 50).head


@pytest.mark.parametrize("own", [{}, {"opening_message": "Mine"}, {"message": "Stop"}])
@pytest.mark.parametrize("allowance", [chosen(64), Allowance(64, reserve=4096), Allowance(reserve=4096)])
def test_pacing_leaves_out_what_does_not_fit_and_refuses_nothing(own, allowance):
    seen = set()
    for limit in range(1, 900, 3):
        limited = Allowance(**vars(allowance) | {"max_tokens": limit})
        try:
            plain = plan(limited, **own)
        except InvalidThinkingBudget:
            continue
        paced = plan(limited, is_on=True, **own)
        assert paced.answer_room >= min(plain.answer_room, plain.answer_room / 2)
        assert paced.cap == plain.cap or (
            plain.cap.cause == "reserve" and 2 * paced.cap.tokens >= plain.cap.tokens
        )
        assert "opening_message" not in own or paced.head == plain.head
        assert "message" not in own or paced.tail == plain.tail
        seen.add((paced.head != plain.head, paced.tail != plain.tail))
    assert {(False, False), ("opening_message" not in own, "message" not in own)} <= seen


def test_more_room_never_means_less_pacing_for_a_budget_that_fits():
    plans = [plan(Allowance(128, max_tokens=limit, reserve=4096), is_on=True) for limit in range(300, 600)]
    added = [each.optional_tokens for each in plans]
    assert {each.cap.tokens for each in plans} == {128} and added == sorted(added) and added[0] > 0


def test_the_opening_suits_the_cap_that_it_leaves():
    for limit in range(300, 800, 7):
        made = plan(Allowance(max_tokens=limit, reserve=4096), is_on=True)
        assert not made.head or (b"Room is short" in bytes(made.head)) == (made.cap.tokens <= SMALL_BUDGET)


def test_the_wordings_suit_the_budget_and_the_tools():
    small, modest, large = (
        plan(chosen(n), is_on=True) for n in (SMALL_BUDGET, SMALL_BUDGET + 1, LARGE_BUDGET)
    )
    assert (
        b"Room is short" in bytes(small.head)
        and b"Room is short" not in bytes(modest.head)
        and not large.head
    )
    assert b"final answer" in bytes(large.tail)
    with_tools = bytes(plan(chosen(64), is_on=True, may_call=True).tail)
    assert b"call a tool" in with_tools and b"final answer" not in with_tools
    for bare in (plan(chosen(0), is_on=True), plan(chosen(64), message="", is_on=True, opening_message="")):
        assert (bare.head, bytes(bare.tail)) == ((), b"\n</think>")


def cut_after(pieces, budget=40, filler=32, act=None, **pacing):
    """What is kept of `pieces`, which come after `filler` tokens and before endless others."""
    vocabulary, pacing = Pieces(), Pacing(**{"cut": "sentence"} | pacing)
    data = [b"x"] * filler + [piece.encode() for piece in pieces] + [b"y"] * 60
    machine = ThinkingBudgetProcessor(vocabulary, STYLE, Opening.OPEN, chosen(budget), "", pacing=pacing)
    kept = []
    for token in (vocabulary.split(piece, [])[0] for piece in data):
        if act and len(kept) == filler:
            act(machine)
        if machine.forced or machine.refuses(token) or not machine.is_thinking:
            break
        machine.feed(token)
        kept.append(vocabulary.piece(token))
    while machine.forced:
        machine.feed(machine.forced[0])
    return b"".join(kept[filler:]).decode(), machine.ended_by


@pytest.mark.parametrize(
    ("pieces", "kept"),
    [
        ([" so", ".", " Then"], " so."),
        ([" so", "?", " Then"], " so?"),
        ([" 3", ".", "14", ".", " Then"], " 3.14."),
        ([" 5", "!", " =", " 9", ".", " So"], " 5! = 9."),
        ([" a", ".", "py", "\n", "Then"], " a.py\n"),
        ([" so", ".", "\n\n", "Then"], " so.\n\n"),
        ([" e", ".g", ".", " 7", '."', " Then"], ' e.g. 7."'),
        (["好", "。", "那"], "好。"),
        (["はい", "。", "」", "と"], "はい。」"),
        (["3", "．", "5", "！", "次"], "3．5！"),
        ([], "y" * 8),
    ],
)
def test_the_sentence_cut(pieces, kept):
    assert cut_after(pieces) == (kept, "budget")


def test_the_sentence_cut_looks_only_in_the_last_stretch_and_only_if_asked():
    assert cut_after([".", " a", "\n", "1", ".", " b", ".", " c"], filler=26) == (". a\n1. b.", "budget")
    assert cut_after([".", " a"], cut="exact", is_on=True, opening_message="") == (". a" + "y" * 6, "budget")


@pytest.mark.parametrize("closer", [["</think>"], ["</", "think", ">"]])
def test_a_model_that_closes_its_own_thought_is_not_cut(closer):
    assert cut_after([".\n", *closer]) == (".\n" + "</think>", "model")


@pytest.mark.parametrize(
    ("causes", "pieces", "kept"),
    [
        (["time"], [" a", " b", ".", " c"], " a b."),
        (["time"], [], "y" * 8),
        (["client"], [" a", " b", ".", " c"], " a"),
        (["time", "client"], [" a", " b", ".", " c"], " a"),
    ],
)
def test_a_time_limit_waits_briefly_for_a_sentence_and_answer_now_does_not(causes, pieces, kept):
    outcome = cut_after(pieces, budget=1000, act=lambda machine: list(map(machine.end_thinking, causes)))
    assert outcome == (kept, causes[0])


@pytest.mark.parametrize("seed", range(4))
def test_whatever_a_paced_model_says_the_budget_holds_and_an_answer_follows(toy, seed):
    vocabulary, chance = vocabulary_of(toy()), random.Random(seed)
    phrases = ["<think>", "</think>", toys.EOS, "\n", " ", " bala", "🤔", "。", "x", "."]
    for _ in range(150):
        budget, opening = chance.randrange(30), chance.choice([Opening.OPEN, Opening.UNOPENED])
        pacing = Pacing(True, chance.choice([None, "Only {budget}"]), prompt_ending=OPENED)
        with pytest.raises(InvalidThinkingBudget) as refusal:
            plan_thinking(vocabulary, STYLE, opening, chosen(budget, 1), None, pacing)
        limit = int(re.search(r">= (\d+)", str(refusal.value))[1]) + chance.choice([0, 0, 400])
        machine = ThinkingBudgetProcessor(vocabulary, STYLE, opening, chosen(budget, limit), pacing=pacing)
        opener = "<think>" if opening is Opening.UNOPENED else ""
        script = opener + "".join(chance.choices(phrases, [1, chance.choice([0, 1]), 1, *[3] * 7], k=90))
        reply = play(machine, vocabulary, script, limit=limit)
        assert machine.reasoning_tokens <= budget + 3 and machine.ended_by and reply.content.strip(), script


@pytest.mark.parametrize(("arch", "template"), [("plain", "keeps"), ("hybrid", "unopened")])
def test_an_opening_message_costs_one_pass_and_comes_back_as_an_exact_hit(serve, toy, arch, template):
    server = serve(folder := toy(arch, "thinker", template), speculate="off", prewarm=False)
    plain = server.chat(thinking_budget=9)
    reply = server.chat(thinking_budget=9, thinking_opening_message="Only {budget} tokens")
    assert (reply.reasoning, reply.reasoning_tokens) == (f"Only 9 tokens\n{first_thoughts(9)[0]}", 9)
    assert (reply.content, reply.prompt_tokens) == (ANSWER, plain.prompt_tokens)
    assert reply["timings"]["forward_passes"] <= plain["timings"]["forward_passes"] + 1
    later = assert_matches_mlx_lm(server, folder, [*QUESTION, reply.message, *QUESTION])
    assert later.cached >= reply.total_tokens - 1


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.__name__)
def test_every_api_takes_the_three_fields(shared, small_toy, api):
    client = api(shared(small_toy("plain", PROSE)))

    def ask(**fields):
        return client.ask(QUESTION, stream=True, limit=2000, thinking_budget=40, **fields)

    opened, cut, paced = (
        ask(thinking_opening_message="Go"),
        ask(thinking_cut="sentence"),
        ask(pace_thinking=True),
    )
    assert opened.reasoning.startswith("Go\n") and opened.report["tokens"] == 40
    assert (cut.reasoning[-1], cut.report["tokens"], cut.report["ended_by"]) == ("!", 35, "budget")
    assert paced.reasoning.startswith("Room is short") and paced.reasoning.endswith(Pacing().built_in_wrap_up)
    assert opened.content == cut.content == paced.content == ANSWER


def test_the_servers_settings_are_defaults(serve, small_toy):
    server = serve(
        small_toy("plain", PROSE), thinking_budget=40, pace_thinking=True, thinking_opening_message="Mine"
    )
    assert server.http.get("/v1/models").json()["data"][0]["pace_thinking"] is True
    assert server.chat().reasoning.startswith("Mine\n")
    assert server.chat(tools=TOOLS).reasoning.endswith(Pacing(may_call=True).built_in_wrap_up)
    declined = server.chat(pace_thinking=False, thinking_opening_message="")
    assert declined.reasoning.startswith("bala") and declined.reasoning_tokens == 40
    assert not server.chat(enable_thinking=False).reasoning and not server.chat(thinking_budget=0).reasoning
    continued = {"prompt": "<think>\n bala", "temperature": 0}
    assert "Mine" not in server.http.post("/v1/completions", json=continued).json()["choices"][0]["text"]


def test_bad_values_are_refused_by_name(shared_thinker, serve, small_toy):
    bad = [("thinking_cut", "word"), ("pace_thinking", "much"), ("thinking_opening_message", "a</think>")]
    for name, value in [*bad, ("thinking_opening_message", "x" * 9000)]:
        assert shared_thinker.post(**{name: value}).json()["error"]["param"] == name
    with pytest.raises(MlxserveError, match="--thinking-opening-message must not contain </think>"):
        serve(small_toy(), thinking_opening_message="</think>")


@pytest.mark.parametrize("template", ["keeps", "unopened"])
def test_a_library_user_paces_mlx_lm(small_toy, template):
    model, tokenizer = mlx_lm.load(str(small_toy("plain", PROSE, template)))
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    cap = cap_thinking(
        tokenizer, prompt, 40, pace_thinking=True, thinking_opening_message="Go", message="Done"
    )
    text = mlx_lm.generate(model, tokenizer, prompt, logits_processors=[cap]).removeprefix(OPENED)
    assert text.startswith("Go\n bala") and text.endswith(f"!\nDone\n</think>\n\n{ANSWER}")
    with pytest.raises(InvalidThinkingBudget, match="thinking_cut"):
        cap_thinking(tokenizer, prompt, 40, thinking_cut="word")
