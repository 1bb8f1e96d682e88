"""Drafts from a conversation's own text: what followed its last few tokens when they occurred before."""

KEY_LENGTH = 3
MAX_DRAFT = 32


class PromptLookup:
    def __init__(self) -> None:
        self._latest_end: dict[tuple[int, ...], int] = {}
        self._num_indexed = KEY_LENGTH
        self._distance = 0  # how far back the last draft came from

    def propose(self, tokens: list[int], min_match: int) -> list[int]:
        """A draft, if at least the last `min_match` tokens occurred before. `tokens` may only grow."""
        for end in range(self._num_indexed, len(tokens)):
            self._latest_end[tuple(tokens[end - KEY_LENGTH : end])] = end
        self._num_indexed = max(self._num_indexed, len(tokens))
        latest = self._latest_end.get(tuple(tokens[-KEY_LENGTH:]))
        if latest is None:
            return []
        # Also try the source of the last draft: while a passage is copied, its last few tokens may have
        # occurred more recently somewhere else.
        sources = [latest, len(tokens) - self._distance] if self._distance else [latest]
        matches = ((at, _match_length(tokens, at)) for at in sources)
        source, match = max(matches, key=lambda pair: pair[1])
        if match < min_match:
            return []
        self._distance = len(tokens) - source
        # The longer two texts have agreed, the longer they are likely to go on.
        return tokens[source : source + min(MAX_DRAFT, match + match // 2)]


def _match_length(tokens: list[int], end: int) -> int:
    """How many tokens before `end` are the same as the last ones."""
    most = min(end, MAX_DRAFT)
    return next((back for back in range(most) if tokens[end - 1 - back] != tokens[-1 - back]), most)
