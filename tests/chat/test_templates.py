"""Small templates, each with one habit that real ones have."""

import pytest

from mlxserve.config.settings import Settings
from mlxserve.core.request import ChatRequest, Message, ThinkingOptions, Tool, ToolCall, ToolUse
from mlxserve.errors import MlxserveError, RequestError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.spec import describe
from mlxserve.runner.loading import read_tokenizer
from mlxserve.runner.vision.families import open_family
from mlxserve.server.frontend import Frontend
from support import toys
from support.harness import ANSWER, CITY

HI = [Message("user", "Hi")]
TOOL_LOOP = [
    Message("system", "RULE1"),
    Message("system", "RULE2"),
    Message("user", "ASK1"),
    Message(
        "assistant", "SAY1", "MUSE", tuple(ToolCall(n, "weather", f'{{"city": "ARG{n}"}}') for n in "12")
    ),
    Message("tool", "RESULT2", tool_call_id="2"),
    Message("tool", "RESULT1", tool_call_id="1"),
    Message("system", "RULE3"),
    Message("user", "ASK2"),
]
CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)


def template(turn="{{ m.content }}", before="", suffix=""):
    return (
        before + "{% for m in messages %}[{{ m.role }}]" + turn + "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]" + suffix + "{% endif %}"
    )


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


@pytest.fixture
def prompt_for(toy, tmp_path):
    def render(source, messages=HI, tools=(), settings=None, **thinking):
        (tmp_path / "chat.jinja").write_text(source)
        settings = Settings(chat_template=tmp_path / "chat.jinja", **settings or {})
        checkpoint = Checkpoint.read("toy", toy())
        frontend = Frontend(describe(checkpoint, settings), read_tokenizer(checkpoint, settings), open_family)
        request = ChatRequest(tuple(messages), thinking=ThinkingOptions(**thinking), tool_use=ToolUse(tools))
        return b"".join(
            map(frontend.model.vocabulary.piece, frontend.build("id", request)[0].prompt)
        ).decode()

    return render


@pytest.mark.parametrize(
    "turn",
    [
        "{{ m.content }}",
        "{% if m.role != 'tool' %}{{ m.content }}{% endif %}",
        "{% if m.role != 'system' %}{{ m.content }}{% endif %}",
        "{% if m.role != 'system' or loop.first %}{{ m.content }}{% endif %}" + CALLS,
        "{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}",
        "{% if not m.tool_calls %}{{ m.content }}{% endif %}" + CALLS,
        refusing("m.tool_calls and m.tool_calls | length > 1") + "{{ m.content }}" + CALLS,
        refusing("(m.role == 'user') != (loop.index0 % 2 == 0)") + "{{ m.content }}",
        refusing("m.role in ['user', 'system'] and loop.index > 1 and loop.previtem.role == 'tool'")
        + "{{ m.content }}"
        + CALLS,
    ],
    ids=[
        "ignores calls", "drops results", "drops system", "drops later system", "string arguments",
        "drops text with calls", "one call a turn", "strict alternation", "no user after a result",
    ],
)  # fmt: skip
def test_no_part_of_a_conversation_is_lost(prompt_for, turn):
    text = prompt_for(template(turn), TOOL_LOOP, (Tool("weather", "DESCRIPTION", CITY),))
    places = [
        text.index(word) for word in ("RULE1", "RULE2", "DESCRIPTION", "ASK1", "SAY1", "RESULT1", "RESULT2")
    ]
    assert places == sorted(places) and places[-1] < text.index("RULE3") < text.index("ASK2")
    assert '{"city": "ARG1"}' in text and '{"city": "ARG2"}' in text


@pytest.mark.parametrize(
    "refusal",
    [
        "'user' not in messages | map(attribute='role') | list",
        "(messages | rejectattr('role', 'eq', 'system') | list or [{}])[0].role != 'user'",
    ],
    ids=["needs a user", "needs a user first"],
)
def test_a_history_with_no_user_message_is_served(prompt_for, refusal):
    source = template("{{ m.content }}" + CALLS, before=refusing(refusal))
    rule, summary, loop = TOOL_LOOP[0], Message("assistant", "SAY0"), TOOL_LOOP[3:6]
    for messages in ([rule], [summary], [rule, summary, *loop], loop, loop[1:], [rule, summary, *HI]):
        text = prompt_for(source, messages)
        assert all(message.content in text for message in messages)
    later = prompt_for(source, [rule, *loop, summary, *HI])
    assert later.startswith(prompt_for(source, [rule, *loop]))


def test_tools_that_are_listed_beside_a_user_message_are_shown_without_one(prompt_for):
    source = template("{% if m.role == 'user' and tools %}{{ tools | tojson }}{% endif %}{{ m.content }}")
    assert "DESCRIPTION" in prompt_for(source, TOOL_LOOP[:1], (Tool("weather", "DESCRIPTION", CITY),))


def test_no_user_message_is_made_up_where_none_is_needed(prompt_for):
    assert "[user]" not in prompt_for(template(), TOOL_LOOP[:1])
    assert prompt_for(template(), [Message("assistant", "Hello"), *HI]).startswith("[assistant]Hello")


def test_a_template_that_shows_a_calls_id_for_its_name(prompt_for):
    turn = "{{ m.content }}" + CALLS.replace("c.function.name", "c.id")
    assert 'functions.weather:1{"city": "ARG2"}' in prompt_for(template(turn), TOOL_LOOP)


def test_what_a_template_refuses_is_refused_by_name(prompt_for):
    with pytest.raises(RequestError, match=r"template refused these messages: No\."):
        prompt_for(template(refusing("m.content == 'Hi'")))


@pytest.mark.parametrize(
    ("switch", "off"), [("enable_thinking", "false"), ("thinking", "false"), ("thinking_budget", 0)]
)
def test_each_switch(prompt_for, switch, off):
    source = template(suffix=f"{{% if {switch} == {off} %}}</think>{{% else %}}<think>{{% endif %}}")
    assert prompt_for(source, enabled=False).endswith("[assistant]</think>")
    assert prompt_for(source, enabled=True, budget=0).endswith("[assistant]<think>")


def test_with_no_switch_the_block_is_closed_in_the_prompt(prompt_for):
    assert prompt_for(template(suffix="<think>\n"), enabled=False).endswith("<think>\n\n</think>\n\n")
    assert prompt_for(template(), enabled=False).endswith("[assistant]")
    harmony = template(before="{# <|channel|>analysis<|message|> #}")
    assert prompt_for(harmony, enabled=False).endswith("<|end|><|start|>assistant<|channel|>final<|message|>")


def test_an_effort_arrives_as_the_nearest_that_the_template_accepts(prompt_for):
    picky = template(
        before=refusing("reasoning_effort | default('low') not in ['low', 'xhigh']")
        + "{{ reasoning_effort }}"
    )
    assert [prompt_for(picky, effort=e).split("[")[0] for e in ("minimal", "high")] == ["low", "xhigh"]
    assert prompt_for(template(before="{{ reasoning_effort }}"), effort="max").startswith("high[")


@pytest.mark.parametrize(
    "turn",
    [
        "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "<think>{{ m.content[0].thinking }}</think>{{ m.content[1].text }}{% endif %}",
        "{{ m.content | replace('\n', '') }}",
    ],
    ids=["key", "block", "inline"],
)
def test_reasoning_reaches_a_template_in_the_form_that_it_reads(prompt_for, turn):
    messages = [*HI, Message("assistant", "SAY", "MUSE"), *HI]
    assert "[assistant]<think>MUSE</think>SAY<|im_end|>" in prompt_for(template(turn), messages)


def test_template_flags(prompt_for):
    assert (
        prompt_for(template(before="{{ mood }}"), settings={"chat_template_kwargs": '{"mood": 7}'})[0] == "7"
    )
    assert prompt_for("\ufeff" + template()).startswith("[user]")
    with pytest.raises(MlxserveError, match=r"chat\.jinja, line 2"):
        prompt_for("\n{% wibble %}")


@pytest.mark.parametrize(
    ("start", "end", "script", "described"),
    [
        ("[THINK]", "[/THINK]", "thinker", False),
        ("<seed:think>", "</seed:think>", "thinker", False),
        ("<|channel>thought", "<channel|>", "channel", False),
        ("<ponder>", "</ponder>", "thinker", True),
    ],
)
def test_each_family_is_capped(serve, small_toy, start, end, script, described):
    source = toys.TEMPLATES["unopened"].replace("</think>", end).replace("<think>", start)
    folder = small_toy("plain", script, source, {"<think>": start.removesuffix("thought"), "</think>": end})
    reply = serve(folder, **{"think_start": start, "think_end": end} if described else {}).chat(
        thinking_budget=3
    )
    assert (reply.reasoning, reply.reasoning_tokens, reply.content) == ("Okay bala", 3, ANSWER)


def test_inspect(toy, cli):
    text = " ".join(cli("inspect", toy("hybrid_moe", "thinker", "drops")).stdout.split())
    for fact in (
        "<think> ... </think>", "enable_thinking, on by default", r"'\n</think>'", "dropped at the next user",
        "json_tools", "1 recurrent, 1 full attention", "32,768 tokens", "with its experts streamed",
        "1.0 MB for 1,000",
    ):  # fmt: skip
        assert fact in text
