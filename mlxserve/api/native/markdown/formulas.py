"""The parser's rules that find where a formula begins and ends."""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from mlxserve.core.limits import MAX_FORMULA_LENGTH

# A lazy "one or more", bounded so that an opener with no closer is not searched to the end of the text.
_SOME = f"{{1,{MAX_FORMULA_LENGTH}}}?"
_IN_DOLLARS = rf"(?: \\[^`\n] | [^\\$`\n] ){_SOME}"
_ALGEBRA = r"\\ | \d* [A-Za-z] [ ]? [-+*/=<>^_($]"
_ENVIRONMENT = r"(?: align | aligned | array | cases | equation | gather | [pbvBV]?matrix ) \*?"


def _braces(depth: int) -> str:
    nested = f"| {_braces(depth - 1)}" if depth > 1 else ""
    return rf"\{{ (?: \\. | [^\\{{}}`\n] {nested} ){_SOME} \}}"


_FORMULA = re.compile(
    rf"""
      \$\$ (?!\$) (?P<dollars> (?: \\[^`] | [^\\$`] | \$(?!\$) ){_SOME} ) \$\$
    | \\\[ (?P<brackets> (?: \\[^\[`] | [^\\`] ){_SOME} ) \\\]
    | \\\( (?P<parentheses> (?: (?!\\\() [^`] ){_SOME} ) \\\)
    | (?P<environment>
        \\begin\{{ (?P<name> {_ENVIRONMENT} ) \}}
        (?: (?! \\begin\{{ (?P=name) \}} ) [^`] ){_SOME}
        \\end\{{ (?P=name) \}}
      )
    | (?P<boxed> \\boxed {_braces(4)} )
    # One dollar may be money or a shell's variable. Maths has a space inside both ends, or neither.
    | (?<![\w$]) \$ (?![\s)]) (?P<tight> {_IN_DOLLARS} ) (?<!\s) \$ (?![\w{{])
    # Beside a number a spaced dollar is a price, unless what it opens begins like algebra.
    | (?<![\w$]) \$ [ ] (?= {_ALGEBRA} ) (?P<algebra> {_IN_DOLLARS} ) (?<!\|) [ ] \$ (?!\w)
    | (?<![\w$]) (?<!\d[ ]) \$ [ ] (?![|\s]) (?P<spaced> {_IN_DOLLARS} ) (?<!\|) [ ] \$ (?![ ]?\d|\w)
    """,
    re.VERBOSE | re.ASCII,
)
CODE_OR_FORMULA = re.compile(
    rf"(?<!`) (?P<ticks> `{{1,3}} ) (?!`) [^\n]{_SOME} (?<!`) (?P=ticks) (?!`) | {_FORMULA.pattern}",
    _FORMULA.flags,
)
_DISPLAYED = ("dollars", "brackets", "environment")
_OPENER = re.compile(r"\$\$|\\\[|\\\(|\\begin\{")


def inline_formula(state: StateInline, silent: bool) -> bool:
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


def paragraph_with_long_formula(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Keeps a formula's lines together, which might otherwise be read as a list or a heading."""
    last, position = first, state.bMarks[first]
    while found := _formula_left_open(state.src, position, state.eMarks[last]):
        lines = range(last + 1, last + 1 + found[0].count("\n"))
        begins_line = found.start() == state.bMarks[last] + state.tShift[last]
        # An opener in the middle of a line may be a price, so its formula may not cross an empty line or
        # leave its list item.
        breaks = (state.isEmpty(line) or state.sCount[line] < state.blkIndent for line in lines)
        if lines.stop > end or (not begins_line and any(breaks)):
            break
        last, position = last + len(lines), found.end()
    if last == first or state.is_code_block(first):
        return False
    if not silent:
        state.line = last + 1
        state.push("paragraph_open", "p", 1).map = [first, state.line]
        inline = state.push("inline", "", 0)
        inline.content = "\n".join(_line(state, line) for line in range(first, state.line))
        inline.children = []
        state.push("paragraph_close", "p", -1)
    return True


def _formula_left_open(text: str, start: int, line_end: int) -> re.Match[str] | None:
    outside = CODE_OR_FORMULA.sub(lambda found: " " * len(found[0]), text[start:line_end])
    opener = _OPENER.search(outside)
    return _FORMULA.match(text, start + opener.start()) if opener else None


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()
