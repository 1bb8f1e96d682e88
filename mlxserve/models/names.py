"""Which model a name stands for, as people type it."""

from collections.abc import Iterable


def without_tag(name: str) -> str:
    """Ollama's clients add this tag to every name."""
    return name.removesuffix(":latest")


def may_stand_for(typed: str, name: str) -> bool:
    """Case does not matter, and the publisher may be left out."""
    return without_tag(typed).casefold() in (name.casefold(), name.rpartition("/")[2].casefold())


def closest_names(typed: str, names: Iterable[str]) -> list[str]:
    """The exact name if it is there, or else the same in another case, or else all that end in it."""
    typed = without_tag(typed)
    possible = [name for name in dict.fromkeys(names) if may_stand_for(typed, name)]
    if typed in possible:
        return [typed]
    return [name for name in possible if name.casefold() == typed.casefold()] or possible
