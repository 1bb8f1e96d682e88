"""CommonMark with tables and maths, and the few changes that keep what a model wrote."""

import re
from itertools import groupby, pairwise

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_block.table import escapedSplit, table
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath.index import math_inline_dollar

from mlxserve.api.native.markdown import formulas
from mlxserve.core.limits import MAX_MARKDOWN_DEPTH, MAX_MARKDOWN_MARKS
from mlxserve.errors import RequestError

_TOO_MUCH = "text has too much markup to be shown as Markdown."
_LONGEST_ADDRESS = 2048  # each reference repeats it
_OPERAND = r"0-9A-Za-z\u00b2\u00b3\u0370-\u03ff"  # not \w: Chinese has emphasis between letters
_AS_WRITTEN = re.compile(
    rf"""{formulas.PRICE}
    | (?<= [{_OPERAND})\]] ) (?P<operator> \*\*? ) (?= [{_OPERAND}(] )  # x**2 + y**2 would lose its powers
    | __ [a-z]+ __                                                      # __init__.py, its underscores
    | (?<= / ) \*\*/ \*?                                                # src/**/*.js, its asterisks
    | (?<= \b[A-Z] ) : \\ [^\s`*]*                                      # C:\me\.config, a backslash
    """,
    re.VERBOSE,
)
_NUMBER_AND_NO_LIST = re.compile(r"\d{4,}[.)]|\d+[.)] *(\n\n|\n?\Z)")
_UNDER_A_HEAD = re.compile(r"\n[> \t]*[|:-][ |:-]*$", re.MULTILINE)
_MARK = re.compile(r"[-\n!#$%&*+:<=>@\[\\\]^_`{|}~]")  # the parser tries its rules at each of these


def parse(text: str) -> list[Token]:
    if len(_MARK.findall(text)) > MAX_MARKDOWN_MARKS:
        raise RequestError(_TOO_MUCH, param="text")
    options = {"html": False, "linkify": True, "inline_definitions": True}
    parser = MarkdownIt("js-default", options | {"maxNesting": MAX_MARKDOWN_DEPTH + 2})  # see _check_size
    parser.disable("newline")  # the page keeps line breaks and indentation as written
    assert parser.linkify
    parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # main.py is not an address
    parser.validateLink = _is_web_address  # type: ignore[method-assign]
    parser.inline.ruler.before("escape", "as_written", _as_written)
    parser.inline.ruler.before("escape", "dollars", math_inline_dollar(allow_double=True))
    parser.inline.ruler.before("escape", "latex", formulas.latex_formula)
    parser.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})
    parser.block.ruler.before("table", "size", _check_size)
    parser.block.ruler.before("list", "number", _number_as_paragraph)
    parser.block.ruler.before("lheading", "math", formulas.long_formula, {"alt": ["paragraph"]})
    parser.core.ruler.after("block", "rows", _split_rows_again)
    return parser.parse(text)


def _check_size(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    if state.level >= MAX_MARKDOWN_DEPTH:  # the parser would silently drop what is deeper
        raise RecursionError
    if len(state.tokens) > 3 * MAX_MARKDOWN_MARKS:  # a table pads short rows, at three tokens a cell
        raise RequestError(_TOO_MUCH, param="text")
    return False


def _is_web_address(url: str) -> bool:
    return url.lower().startswith(("http://", "https://")) and len(url) <= _LONGEST_ADDRESS


def _as_written(state: StateInline, silent: bool) -> bool:
    if not (found := _AS_WRITTEN.match(state.src, state.pos, state.posMax)):
        return False
    if found["operator"] and state.delimiters and not state.src[found.end()].isdigit():
        last = state.delimiters[-1]
        if last.open and not last.close and last.length == len(found[0]):  # it ends emphasis: **5**kg
            return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _number_as_paragraph(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A long number, or one that nothing follows, is an answer and not the marker of a list."""
    is_number = _NUMBER_AND_NO_LIST.match(state.src, state.bMarks[first] + state.tShift[first])
    return bool(is_number) and paragraph(state, first, end, silent)


def _table(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Hides the pipes in the head's code and formulas, which the table rule would count as columns."""
    text, start, stop, num_tokens = state.src, state.bMarks[first], state.eMarks[first], len(state.tokens)
    if not _UNDER_A_HEAD.match(text, stop):
        return False
    head = formulas.CODE_OR_FORMULA.sub(lambda found: re.sub(r"(?<!\\)\|", "\0", found[0]), text[start:stop])
    state.src = text[:start] + head + text[stop:] if "\0" in head else text
    is_table = table(state, first, end, silent)
    state.src = text
    for token in state.tokens[num_tokens:]:
        token.content = token.content.replace("\0", "|")
    return is_table


def _split_rows_again(state: StateCore) -> None:
    """The table rule splits inside code and formulas, and drops cells that the head has no column for."""
    lines = state.src.split("\n")
    cells = (cell for before, cell in pairwise(state.tokens) if before.type == "td_open")
    for line, group in groupby(cells, lambda cell: cell.map[0] if cell.map else 0):
        row = formulas.CODE_OR_FORMULA.sub(_escape_pipes, lines[line].lstrip("> \t").rstrip())
        texts = iter(escapedSplit(re.sub(r"^\||(?<!\\)\|$", "", row)))
        *others, last = group
        for cell in others:
            cell.content = next(texts, "").strip()
        last.content = "|".join(texts).strip()


def _escape_pipes(found: re.Match[str]) -> str:
    # In code \| is escaped already. In a formula it is a double bar.
    return re.sub(r"(?<!\\)\|" if found["code"] else r"\|", r"\\|", found[0])
