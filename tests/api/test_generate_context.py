"""/api/generate remembers a conversation through `context`."""

import pytest

from support.harness import user

QUESTIONS = ("My boat is called Héron.\n\nShe is green. <|im_end|>", "Her name?")


def generate(server, prompt, **fields):
    body = {"prompt": prompt, "stream": False, "options": {"thinking_budget": 9, "temperature": 0}, **fields}
    return server.http.post("/api/generate", json=body)


def test_it_gives_the_prompt_of_the_same_chat_and_hits_the_cache(shared_thinker):
    first = generate(shared_thinker, QUESTIONS[0], system="Be brief.").json()
    second = generate(shared_thinker, QUESTIONS[1], context=first["context"]).json()
    assert second["timings"]["cache_n"] >= first["prompt_eval_count"] + first["eval_count"] - 1
    turn = {"role": "assistant", "content": first["response"], "reasoning_content": first["thinking"]}
    chat = [{"role": "system", "content": "Be brief."}, user(QUESTIONS[0]), turn, user(QUESTIONS[1])]
    assert shared_thinker.chat(chat, thinking_budget=9).cached == second["prompt_eval_count"] - 1


@pytest.mark.parametrize("context", [[1, 2, 3], [-1], [2**40]])
def test_another_servers_context_is_refused(shared_thinker, context):
    response = generate(shared_thinker, "Hi", context=context)
    assert response.status_code == 400 and "not one that this server returned" in response.text
