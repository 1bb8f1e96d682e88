"""`mlxserve chat` and `mlxserve answer-now`."""

import os
import pty
import select
import subprocess

import httpx

from support.harness import ANSWER, COMMAND, deltas, until


def test_the_answer_now_command(shared_runaway, cli):
    port = httpx.URL(shared_runaway.url).port
    stream, reply_id = shared_runaway.start_thinking()
    assert reply_id in cli("answer-now", "--port", port).stdout
    assert "".join(deltas(list(stream), "content")) == ANSWER
    assert cli("answer-now", "--port", port).stdout == "Nothing is thinking.\n"


def test_chat_in_a_terminal(shared_runaway):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "chat", "--port", str(httpx.URL(shared_runaway.url).port)]
    process, screen = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), bytearray()

    def type_and_expect(keys, text):
        screen.clear()
        os.write(ours, keys)
        while text.encode() not in screen:
            assert select.select([ours], [], [], 60)[0], screen
            screen.extend(os.read(ours, 4096))

    try:
        type_and_expect(b"", "\n> ")
        type_and_expect(b"Hello\n", "\x1b[2m bala")
        type_and_expect(b"\n", "\n> ")
        assert b"exactly" in screen and b"ended by client" in screen
        type_and_expect(b"More\n", "\x1b[2m bala")
        [entry] = shared_runaway.http.get("/v1/requests").json()["data"]
        shared_runaway.http.delete(f"/v1/requests/{entry['id']}")
        type_and_expect(b"", "\n> ")
        assert b"The request was cancelled." in screen and b"tok/s" not in screen
        type_and_expect(b"/budget 3\n", "thinking_budget is 3")
        type_and_expect(b"Again\n", "tok/s\x1b[0m\r\n\r\n> ")
        assert b"3 thinking, ended by budget" in screen and b" 0% cached" not in screen
        os.write(ours, b"/quit\n")
        # On macOS, a terminal's output must be read before its program can leave.
        until(
            lambda: (
                (select.select([ours], [], [], 0)[0] and os.read(ours, 4096), process.poll())[1] is not None
            )
        )
        assert process.returncode == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
