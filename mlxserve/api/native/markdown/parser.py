"""CommonMark with tables and maths, and the few changes that keep what a model wrote."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

from mlxserve.core.limits import MAX_FORMULA_LENGTH, MAX_MARKDOWN_DEPTH

_SOME = f"{{1,{MAX_FORMULA_LENGTH}}}?"
_FORMULA = re.compile(
    rf"""
      \$\$ (?P<dollars> [^$`]{_SOME} ) \$\$
    | \\\[ (?P<brackets> (?: (?!\\\[) [^`] | \\\\\[ ){_SOME} ) \\\]
    | \\\( (?P<parentheses> (?: (?!\\\() [^`] ){_SOME} ) \\\)
    # One dollar may be money or a shell's variable. Maths has a space inside both ends, or neither.
    | (?<![\w$]) \$ (?![\s)]) (?P<tight> (?: \\\$ | [^$`\n] ){_SOME} ) (?<![\s\\]) \$ (?![\w{{])
    | (?<![\w$]) (?<!\d[ ]) \$ [ ] (?![|\s]) (?P<spaced> [^$`\n]{_SOME} ) (?<!\|) [ ] \$ (?![ ]?\d|\w)
    """,
    re.VERBOSE | re.ASCII,
)
_DISPLAYED = ("dollars", "brackets")
_CODE_OR_FORMULA = re.compile(
    rf"(?<!`) (?P<ticks> `{{1,3}} ) (?!`) [^\n]{_SOME} (?<!`) (?P=ticks) (?!`) | {_FORMULA.pattern}",
    _FORMULA.flags,
)
_BLOCK_CLOSERS = {"$$": "$$", "\\[": "\\]"}
_MAX_FORMULA_LINES = 100
_OPERAND_END = re.compile(r"[A-Za-z0-9)\]]")
_HIDDEN_PIPE = "\0"  # the parser has replaced any that the text had


def create_parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False, "linkify": True, "maxNesting": MAX_MARKDOWN_DEPTH})
    # The page keeps line breaks and indentation as written, and a link's definition would vanish from it.
    parser.disable(["newline", "reference"])
    assert parser.linkify
    parser.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # main.py is not an address
    parser.validateLink = _is_web_address  # type: ignore[method-assign]
    parser.inline.ruler.at("emphasis", _emphasis_unless_operator)
    parser.inline.ruler.before("escape", "formula", _inline_formula)
    parser.block.ruler.before("table", "formula", _block_formula, {"alt": ["paragraph"]})
    parser.core.ruler.before("block", "hide_pipes", _hide_pipes)
    parser.core.ruler.after("block", "keep_extra_cells", _keep_extra_cells)
    parser.core.ruler.after("keep_extra_cells", "show_pipes", _show_pipes)
    return parser


def _is_web_address(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _emphasis_unless_operator(state: StateInline, silent: bool) -> bool:
    """Asterisks straight after an operand, as in x**2 + y**2, may end emphasis but never begin it."""
    follows_operand = state.pos > 0 and _OPERAND_END.match(state.src, state.pos - 1)
    known = len(state.delimiters)
    is_delimiter = emphasis.tokenize(state, silent)
    if follows_operand:
        for delimiter in state.delimiters[known:]:
            delimiter.open = False
    return is_delimiter


def _inline_formula(state: StateInline, silent: bool) -> bool:
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        assert found.lastgroup
        token = state.push("formula", "math", 0)
        token.content, token.markup = found[found.lastgroup], found[0]
        token.block = found.lastgroup in _DISPLAYED
    # A displayed formula ends its line, so the line break after it would show as an empty one.
    ends_line = found.lastgroup in _DISPLAYED and state.src.startswith("\n", found.end(), state.posMax)
    state.pos = found.end() + ends_line
    return True


def _block_formula(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """One over several lines, which might otherwise be read as a list or a heading."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    closer = _BLOCK_CLOSERS.get(line(first)[:2])
    if not closer or closer in line(first)[2:] or state.is_code_block(first):
        return False
    later = range(first + 1, min(end, first + _MAX_FORMULA_LINES))
    last = next((number for number in later if closer in line(number)), None)
    if last is None or not line(last).endswith(closer):
        return False
    if not silent:
        token = state.push("formula", "math", 0)
        token.markup, token.map = "\n".join(map(line, range(first, last + 1))), [first, last + 1]
        token.content, state.line = token.markup[2:-2], last + 1
    return True


def _hide_pipes(state: StateCore) -> None:
    """A table would split a cell at a pipe in code or in a formula."""

    def hidden(found: re.Match[str]) -> str:
        if found["ticks"]:
            return re.sub(r"(?<!\\)\|", _HIDDEN_PIPE, found[0])  # a table unescapes the others itself
        inside = found[0].strip("$")
        spans_cells = inside.startswith(" | ") or inside.endswith(" | ")  # prices, as in | $$ | $$$ |
        return found[0] if spans_cells else found[0].replace("|", _HIDDEN_PIPE)

    lines = state.src.split("\n")
    state.src = "\n".join(_CODE_OR_FORMULA.sub(hidden, line) if "|" in line else line for line in lines)


def _keep_extra_cells(state: StateCore) -> None:
    """A table would drop the cells of a row that has more than its head. They join the last one."""
    lines = state.src.split("\n")
    cells: list[Token] = []
    for token in state.tokens:
        if token.type == "tr_open":
            cells = []
        elif token.type == "inline":
            cells.append(token)
        elif token.type == "tr_close" and cells[-1].map:
            row = lines[cells[-1].map[0]].lstrip("> \t").rstrip().removeprefix("|")
            if extra := "|".join(escapedSplit(row)[len(cells) :]).removesuffix("|"):
                cells[-1].content += f" |{extra.rstrip()}"


def _show_pipes(state: StateCore) -> None:
    for token in state.tokens:
        token.content, token.markup, token.info = (
            text.replace(_HIDDEN_PIPE, "|") for text in (token.content, token.markup, token.info)
        )
