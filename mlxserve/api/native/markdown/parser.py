"""CommonMark with tables and maths, and the few changes that keep what a model wrote."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

from mlxserve.api.native.markdown.formulas import CODE_OR_FORMULA, inline_formula, paragraph_with_long_formula
from mlxserve.core.limits import MAX_MARKDOWN_DEPTH

# Digits, and Latin, Greek and mathematical letters. Scripts without spaces have emphasis between letters.
_SYMBOL = (
    r"0-9A-Za-z\u00b2\u00b3\u00b5\u00c0-\u024f\u0370-\u03ff\u2070-\u209c\u2100-\u214f\U0001d400-\U0001d7ff"
)
_OPERAND_END = re.compile(rf"[{_SYMBOL})\]]")
_OPERAND_START = re.compile(rf"[{_SYMBOL}(]")
_NAME_OR_PATH = re.compile(
    r"""
      __ [a-z] \w{0,40}? __                       # __init__
    | (?: \*\*/ )? \* (?= \.\w )                  # *.py and **/*.py
    | (?<= / ) \*\* (?= / ) | (?<= \w/ ) \* (?! \* )  # src/**/ and src/*
    | (?<= \b[A-Za-z] ) : \\ [^\s`*]*             # C:\me\.config, from its colon
    """,
    re.VERBOSE | re.ASCII,
)
_NUMBER_AND_NO_LIST = re.compile(r"\d{4,}[.)]|\d+[.)] *(\n\n|\n?\Z)")
# The text cannot hold this character, because the parser has already replaced any NUL in it.
_HIDDEN_PIPE = "\0"


def create_parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False, "linkify": True, "maxNesting": MAX_MARKDOWN_DEPTH})
    # The page keeps line breaks and indentation as written, and a link's definition would vanish from it.
    parser.disable(["newline", "reference"])
    assert parser.linkify
    parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # main.py is not an address
    parser.validateLink = _is_web_address  # type: ignore[method-assign]
    parser.inline.ruler.at("emphasis", _emphasis_unless_operator)
    parser.inline.ruler.before("escape", "formula", inline_formula)
    parser.inline.ruler.before("escape", "name_or_path", _name_or_path)
    parser.block.ruler.before("list", "number", _number_as_paragraph)
    parser.block.ruler.before("lheading", "formula", paragraph_with_long_formula, {"alt": ["paragraph"]})
    parser.core.ruler.before("block", "hide_pipes", _hide_pipes)
    parser.core.ruler.after("block", "keep_extra_cells", _keep_extra_cells)
    parser.core.ruler.after("keep_extra_cells", "show_pipes", _show_pipes)
    return parser


def _is_web_address(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _emphasis_unless_operator(state: StateInline, silent: bool) -> bool:
    """Asterisks after an operand never begin emphasis. Between two, as in x**2, they do not end it either."""
    follows_operand = state.pos > 0 and _OPERAND_END.match(state.src, state.pos - 1)
    known = len(state.delimiters)
    is_delimiter = emphasis.tokenize(state, silent)
    if follows_operand:
        for delimiter in state.delimiters[known:]:
            delimiter.open = False
            delimiter.close &= not _OPERAND_START.match(state.src, state.pos)
    return is_delimiter


def _name_or_path(state: StateInline, silent: bool) -> bool:
    if not (found := _NAME_OR_PATH.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _number_as_paragraph(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A long number, or one that nothing follows, is an answer and not the marker of a list."""
    is_number = _NUMBER_AND_NO_LIST.match(state.src, state.bMarks[first] + state.tShift[first])
    return bool(is_number) and paragraph(state, first, end, silent)


def _hide_pipes(state: StateCore) -> None:
    """Hide the pipes in code and formulas from the table rule, which would split a cell at each of them."""

    def hidden(found: re.Match[str]) -> str:
        if found["ticks"]:
            return re.sub(r"(?<!\\)\|", _HIDDEN_PIPE, found[0])  # a table unescapes the others itself
        inside = found[0].strip("$")
        spans_cells = inside.startswith(" | ") or inside.endswith(" | ")  # prices, as in | $$ | $$$ |
        return found[0] if spans_cells else found[0].replace("|", _HIDDEN_PIPE)

    lines = state.src.split("\n")
    state.src = "\n".join(CODE_OR_FORMULA.sub(hidden, line) if "|" in line else line for line in lines)


def _keep_extra_cells(state: StateCore) -> None:
    """A table would drop the cells of a row that has more than its head. They join the last one."""
    lines = state.src.split("\n")
    cells: list[Token] = []
    is_in_body = False  # the head has no extra cells, and its line may begin with a list's marker
    for token in state.tokens:
        if token.tag == "tbody":
            is_in_body = token.nesting > 0
        elif token.type == "tr_open":
            cells = []
        elif token.type == "inline":
            cells.append(token)
        elif token.type == "tr_close" and is_in_body and cells[-1].map:
            row = lines[cells[-1].map[0]].lstrip("> \t").rstrip().removeprefix("|")
            if extra := "|".join(escapedSplit(row)[len(cells) :]).removesuffix("|"):
                cells[-1].content += f" |{extra.rstrip()}"


def _show_pipes(state: StateCore) -> None:
    for token in state.tokens:
        token.content, token.markup, token.info = (
            text.replace(_HIDDEN_PIPE, "|") for text in (token.content, token.markup, token.info)
        )
