"""Where a thought may be cut without breaking a sentence."""

import re

LOOK_BACK = 32
"""The bytes of a thought's end that `ends_a_sentence` needs."""
_WIDEST_MARGIN = 48

_CLOSERS = re.escape("\"'”’)]*_$」』）】")
_LATIN_STOP = re.compile(rf"[.!?][{_CLOSERS}]*\Z")
_NEW_SENTENCE = re.compile(r" (?![=+/<>,×÷≈])")  # "5! = 120" goes on
_CJK_STOP = re.compile(rf"[。！？｡．।][{_CLOSERS}]*\Z")
_CJK_GOES_ON = re.compile(rf"[。！？\n{_CLOSERS}]")
_NUMBERED_ITEM_OR_ABBREVIATION = re.compile(
    r"(\n[ *]*\d+|\b[^\W\d]\.[^\W\d]|\b(vs|approx|etc|Mr|Mrs|Ms|Dr|Step \d+))\.\Z"
)


def sentence_margin(tokens: int) -> int:
    """How many tokens away from a limit of `tokens` a cut may move, to fall at the end of a sentence."""
    return min(tokens // 4, _WIDEST_MARGIN)


def ends_a_sentence(thought: bytes, following: bytes) -> bool:
    """Whether `thought` ends with a sentence or a line.

    Only `following` tells a full stop from a decimal point, or from the dot in a name.
    """
    text, after = thought.decode(errors="replace"), following.decode(errors="replace")
    if text.endswith("\n"):
        return True
    if _CJK_STOP.search(text):
        is_decimal_point = text.endswith("．") and after[:1].isdigit()
        return not (is_decimal_point or _CJK_GOES_ON.match(after))
    if _NUMBERED_ITEM_OR_ABBREVIATION.search(text):
        return False
    return bool(_LATIN_STOP.search(text) and _NEW_SENTENCE.match(after))
