"""Stop strings, matched on text so that tokenisation does not matter."""

from collections.abc import Iterable


class StopMatcher:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop."""
        if not self._stops:
            return text
        if self.matched:
            return ""
        text, self._held = self._held + text, ""
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            _, start, self.matched = min(found)
            return text[:start]
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stops):
                self._held = ending
                return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
