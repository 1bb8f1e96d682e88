"""The program that runs llguidance. It holds one tokenizer, and forks a process for each reply.

llguidance is native code. Some schemas overflow its stack, and some take it minutes, even in mid-reply. Here
that ends one small process, where in the server it would end or freeze every request.
This file is run by its path and imports nothing of ours, so that it starts quickly and is safe to fork.
"""

import contextlib
import os
import resource
import signal
import socket
from multiprocessing.connection import Connection

import llguidance

CPU_SECONDS = 3
"""The CPU time that a reply's process may use for compiling, and again for each token."""


def _host(server: Connection) -> None:
    """Takes a tokenizer, then the socket of each reply. It answers each with None, or with what is wrong."""
    try:
        tokenizer = llguidance.LLTokenizer(*server.recv())
    except ValueError as error:
        server.send(str(error))
        return
    server.send(None)
    with socket.socket(fileno=os.dup(server.fileno())) as inbox:
        while descriptors := socket.recv_fds(inbox, 1, 1)[1]:
            with Connection(descriptors[0]) as reply:
                if os.fork() == 0:
                    try:
                        inbox.close()
                        server.close()
                        _follow(tokenizer, reply)
                    finally:
                        os._exit(0)
            server.send(None)


def _follow(tokenizer: llguidance.LLTokenizer, reply: Connection) -> None:
    """Takes a grammar, then pairs of tokens and a draft. It answers each with bit masks, or what is wrong."""
    source = reply.recv()
    _restart_timer()
    if isinstance(source, list):  # grammars that are only to be tried
        reply.send([not llguidance.LLMatcher.validate_grammar(each, tokenizer) for each in source])
        return
    matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_lark(source), log_level=0)
    draft: list[int] = []
    while True:
        mask = matcher.compute_bitmask()
        reply.send(matcher.get_error()[:1000] if matcher.is_error() else _masks_along(draft, matcher, mask))
        tokens, draft = reply.recv()
        _restart_timer()
        matcher.consume_tokens(tokens)


def _masks_along(draft: list[int], matcher: llguidance.LLMatcher, first_mask: bytes) -> list[bytes]:
    masks = [first_mask]
    ahead = matcher.deep_copy() if draft else matcher
    for token in draft:
        _restart_timer()
        ahead.consume_token(token)
        mask = ahead.compute_bitmask()
        if ahead.is_error():
            break
        masks.append(mask)
    return masks


def _restart_timer() -> None:
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # with no handler, its signal ends the process


if __name__ == "__main__":
    # On macOS a client's socket can be inherited in the moment that it is accepted, and would stay open.
    os.closerange(3, min(os.sysconf("SC_OPEN_MAX"), 2**16))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombies gather
    for stop in (signal.SIGINT, signal.SIGTERM):  # the server's replies go on for a while after these
        signal.signal(stop, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):  # the server has gone
        _host(Connection(0))
