"""Questions whose answers a program can check: reading them from JSON Lines, and marking a reply."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from mlxserve.errors import MlxserveError, first_line
from mlxserve.system.host import decode_text, format_bytes

SCORED = Path(__file__).with_name("questions") / "scored.jsonl"
"""No wording was chosen by these. That is what `tuning.jsonl` beside it is for."""
MAX_FILE_BYTES = 2 * 10**6
MAX_QUESTIONS = 1000

_NUMBER = re.compile(r"(?:(?<![A-Za-z0-9)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_AS_PLAIN_TEXT = {"\N{MINUS SIGN}": "-", "{,}": ","}
_EXPONENT_OF_A_UNIT = re.compile(r"(?<=[A-Za-z}])\^\{?\d")
_BOXED_OPTION = re.compile(r"\\boxed\{(?:\\text\w*\{)?([A-Z])\}")
_PART_OF_A_WORD = r"[^\W_\u2e80-\u9fff]"  # Chinese and Japanese put no space between words
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Line = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^\r\n]+$")]


class Question(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    question: _Text
    answer: int | float | _Line | Annotated[list[int | float | _Line], Field(min_length=1)]
    """Any one of a list will do."""

    def is_answered_by(self, reply: str) -> bool:
        answers = self.answer if isinstance(self.answer, list) else [self.answer]
        return any(_matches(answer, reply) for answer in answers)


def read_questions(file: Path) -> list[Question]:
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise MlxserveError(f"{file} is over the limit of {format_bytes(MAX_FILE_BYTES)}.")
        lines = re.split(r"\r\n?|\n", decode_text(content))
    except UnicodeError:
        raise MlxserveError(f"Cannot read {file}: it is not Unicode text. Save it as UTF-8.") from None
    except OSError as error:
        raise MlxserveError(f"Cannot read {file}: {first_line(error)}") from None
    questions = [_parse(line, f"{file}, line {at}") for at, line in enumerate(lines, 1) if line.strip()]
    if not 1 <= len(questions) <= MAX_QUESTIONS:
        raise MlxserveError(f"{file} has {len(questions)} questions; give 1 to {MAX_QUESTIONS}.")
    return questions


def _parse(line: str, place: str) -> Question:
    try:
        return Question.model_validate_json(line)
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["loc"][:1] == ("answer",) and fault["type"] != "missing":
            cause = "answer must be a number, one line of text, or a list of those"
        else:
            cause = ": ".join([*map(str, fault["loc"]), fault["msg"].replace("line 1 ", "")])
        example = '{"question": "What is 6 * 7?", "answer": 42}'
        raise MlxserveError(f"{place}: {cause}. Each line is like {example}") from None


def _matches(answer: float | str, reply: str) -> bool:
    """A reply's last number counts, or the words of its last line."""
    reply = _BOXED_OPTION.sub(r"(\1)", reply)
    if isinstance(answer, str) and not _NUMBER.fullmatch(answer):
        last_line = next((line for line in reversed(reply.splitlines()) if re.search(r"\w", line)), "")
        words = rf"(?<!{_PART_OF_A_WORD})(?<!\w-){re.escape(answer.casefold())}(?!-?{_PART_OF_A_WORD})"
        return re.search(words, last_line.casefold()) is not None
    for spelling, plain in _AS_PLAIN_TEXT.items():
        reply = reply.replace(spelling, plain)
    numbers = _NUMBER.findall(_EXPONENT_OF_A_UNIT.sub("", reply))
    return bool(numbers) and _value(numbers[-1]) == _value(str(answer))


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
