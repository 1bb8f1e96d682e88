"""`make test-models`. On a CPU, SmolLM3-3B takes 14 GB and about a second a token."""

import json

import pytest
from PIL import Image, ImageDraw, ImageFont

from support import vision_toys
from support.harness import CITY, TOOLS, ServerProcess, user

pytestmark = pytest.mark.models
OPENING = [user("What is 17 * 23?")]


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLXSERVE_HOME", str(tmp_path_factory.mktemp("home")))
        with ServerProcess("HuggingFaceTB/SmolLM3-3B", "--thinking-budget", 16, timeout=1800) as server:
            yield server


def test_a_reasoner_is_capped_and_answers(reasoner):
    reply = reasoner.chat(OPENING, max_tokens=32)
    assert (reply.reasoning_tokens, reply.ended_by) == (16, "budget")
    assert reply.content.strip() and "think>" not in reply.content
    later = reasoner.chat([*OPENING, reply.message, user("And 2 + 2?")], thinking_budget=0, max_tokens=12)
    assert later.cached >= reply.total_tokens - 1


def test_a_tool_round_trip_under_a_budget(reasoner):
    messages = [
        {"role": "system", "content": "Be brief."},
        user("What is the weather in Paris?"),
    ]
    first = reasoner.chat(messages, tools=TOOLS, thinking_budget=8, max_tokens=60)
    assert first.calls == [("get_weather", {"city": "Paris"})] and 0 < first.reasoning_tokens <= 8
    result = {"role": "tool", "tool_call_id": first.message["tool_calls"][0]["id"], "content": "Snow, -3 C"}
    second = reasoner.chat([*messages, first.message, result], tools=TOOLS, thinking_budget=8, max_tokens=44)
    assert "snow" in second.content.lower() and second.cached >= first.total_tokens - 1


def test_a_schema_under_a_budget(reasoner):
    schema = CITY | {"additionalProperties": False}
    reply = reasoner.chat(
        [{"role": "system", "content": "Answer in JSON."}, user("What is the capital of Japan?")],
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}},
        thinking_budget=8,
        max_tokens=40,
    )
    assert (json.loads(reply.content), reply.reasoning_tokens) == ({"city": "Tokyo"}, 8)


def test_a_model_that_does_not_reason_is_served_as_if_there_were_no_budget():
    with ServerProcess("HuggingFaceTB/SmolLM2-135M-Instruct", "--thinking-budget", 64, timeout=600) as server:
        reply = server.chat([user("What is the capital of France?")], max_tokens=12)
    assert "Paris" in reply.content
    assert reply["thinking"] == {"budget": None, "tokens": 0, "ended_by": None}


def test_a_model_that_sees_reads_a_word_and_answers_again_from_the_cache():
    image = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(image).text((256, 64), "BANANA", "black", ImageFont.load_default(80), anchor="mm")
    opening = [vision_toys.user(vision_toys.saved(image), "What word is written in the image?")]
    with ServerProcess("HuggingFaceTB/SmolVLM-256M-Instruct", timeout=900) as server:
        first = server.chat(opening, max_tokens=24)
        second = server.chat([*opening, first.message, user("What color is the text?")], max_tokens=24)
    print(first, second)
    assert "BANANA" in first.content and "black" in second.content.lower()
    assert second.cached >= first.total_tokens - 1
