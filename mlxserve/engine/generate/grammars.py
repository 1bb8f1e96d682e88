"""Each request's grammar works on a thread of its own and answers with a command, so no step waits for it."""

import queue
import threading
import time
from collections.abc import Callable

from mlxserve.core.request import Grammar
from mlxserve.engine.commands import GrammarAnswer
from mlxserve.engine.generate.scheduler import GrammarQuery
from mlxserve.output.grammar.matcher import Matchers

MAX_COMPILING = 4  # a hostile schema can take hundreds of MB
# Most masks take a millisecond. A short wait for them keeps a batch together.
_SECONDS_WORTH_WAITING = 0.02

_Queries = queue.SimpleQueue[GrammarQuery | None]


class Grammars:
    def __init__(self, answer: Callable[[GrammarAnswer], None]) -> None:
        self._answer = answer
        self._queries: dict[str, _Queries] = {}
        self._deadlines: dict[str, float] = {}
        self._compiling = threading.Semaphore(MAX_COMPILING)

    @property
    def seconds_to_wait(self) -> float:
        return max(self._deadlines.values()) - time.monotonic() if self._deadlines else 0.0

    def start(self, request_id: str, grammar: Grammar, matchers: Matchers) -> None:
        queries = self._queries[request_id] = queue.SimpleQueue()
        arguments = request_id, grammar, matchers, queries
        threading.Thread(target=self._follow, args=arguments, name="grammar", daemon=True).start()

    def ask(self, request_id: str, query: GrammarQuery) -> None:
        self._deadlines[request_id] = time.monotonic() + _SECONDS_WORTH_WAITING
        self._queries[request_id].put(query)

    def mark_answered(self, request_id: str) -> None:
        self._deadlines.pop(request_id, None)

    def close(self, request_id: str) -> None:
        self.mark_answered(request_id)
        if queries := self._queries.pop(request_id, None):
            queries.put(None)

    def _follow(self, request_id: str, grammar: Grammar, matchers: Matchers, queries: _Queries) -> None:
        try:
            with self._compiling:
                if not queries.empty():  # the request was cancelled while it waited to compile
                    return
                matcher = matchers.start(grammar)
            if queries.empty():
                self._answer(GrammarAnswer(request_id, (matcher.first_mask,)))
            while query := queries.get():
                self._answer(GrammarAnswer(request_id, tuple(matcher.advance(query.tokens, query.draft))))
            matcher.close()
        except Exception as error:
            self._answer(GrammarAnswer(request_id, error=error))
