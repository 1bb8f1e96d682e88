"""Whether a name, as people and apps write it, can mean a model. `qwen3:8b` can mean `Qwen3-8B-4bit`."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

LONGEST_NAME = 512

_FILLERS = {"instruct", "it", "chat", "latest", "mlx", "gguf", "hf", "meta", "nvidia", "lm", "ud"}
_HUB = re.compile(r"\A(https://)?(hf|huggingface)\.co/")
_WORD = re.compile(r"i?q\d(?:_[0-9a-z]{1,2})*(?![0-9a-z])|\d+[-_]?bits?\b|[^-_: ]+")
_BITS = re.compile(r"(?:i?q|int|fp|bf|f|mxfp|nvfp)(\d+)(?:_.*)?|(\d+)[-_]?bits?")
_SIZE_OR_METHOD = re.compile(r"(?:\d+x|[ae])?\d+(?:\.\d+)?[bm]|l\d+|dwq|awq|qat|optiq")
_VERSION = re.compile(r"v\d+(?:\.\d+)*|\d{4}|\d{6}")


class Parts(NamedTuple):
    publisher: str
    family: str
    details: frozenset[str]
    """Its size and quantisation."""
    versions: frozenset[str]


def without_tag(name: str) -> str:
    """Ollama's clients add a tag to every name, and may put the hub's host before it."""
    return _HUB.sub("", name.strip().removesuffix(":latest"))


def parts_of(name: str) -> Parts:
    publisher, _, own = without_tag(name).casefold().rpartition("/")
    family, details, versions = [], set(), set()
    for word in _WORD.findall(own):
        if bits := _BITS.fullmatch(word):
            details |= {f"{bits[1] or bits[2]} bits", *([word] if word.startswith(("mxfp", "nvfp")) else [])}
        elif _SIZE_OR_METHOD.fullmatch(word):
            details.add(word)
        elif _VERSION.fullmatch(word):
            versions.add(word)
        elif word not in _FILLERS:
            family.append(word)
    return Parts(publisher, "".join(family), frozenset(details), frozenset(versions))


def matches(
    typed: str, names: Iterable[str], quantization_of: Callable[[str], str] | None = None
) -> Iterator[list[str]]:
    """The names that `typed` can mean, in groups from the closest to the loosest. No group is empty.

    `quantization_of` gives a model's own, for names that do not state it.
    """
    typed, names = without_tag(typed), list(names)
    yield from _spelled_alike(typed, names, str) or _spelled_alike(typed, names, str.casefold)
    if len(typed) > LONGEST_NAME or typed.count("/") > 1 or typed.startswith(("/", ".", "~")):
        return  # a path is no name
    yield from _spelled_alike(typed, names, lambda name: name.rpartition("/")[2].casefold())
    if agreeing := [name for name in names if _agrees(parts_of(typed), name, quantization_of)]:
        yield agreeing


def _spelled_alike(typed: str, names: list[str], spelling: Callable[[str], str]) -> list[list[str]]:
    alike = [name for name in names if spelling(name) == spelling(typed)]
    return [alike] if alike else []


def _agrees(asked: Parts, name: str, quantization_of: Callable[[str], str] | None) -> bool:
    own = parts_of(name)
    if not asked.family or asked.family != own.family:
        return False
    # With a publisher it is a whole id, so e5-small is not e5-small-v2.
    if not (asked.versions == own.versions if asked.publisher else asked.versions <= own.versions):
        return False
    missing = asked.details - own.details
    return not missing or bool(quantization_of and missing <= parts_of(quantization_of(name)).details)
