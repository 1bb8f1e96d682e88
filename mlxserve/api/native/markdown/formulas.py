"""Where a formula begins and ends. Dollars follow dollarmath's inline rule.

The plugins' block rules are not used: they cannot follow a line of prose, and texmath's drops the rest of a
formula's last line.
"""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from mlxserve.core.limits import MAX_FORMULA_LENGTH

_BODY = r"(?: \\. | [^\\$`\n] )*+"
# dollarmath pairs any two dollars. Its options against prices would also refuse 25$^\circ$C and $ x $.
PRICE = rf"""
      \$ (?![$\\]) (?= \) | {_BODY} (?: [`\n] | \$\d ) )     # ($), and $5-$10
    | \$ (?= [^\s$] ) (?= {_BODY} (?<= [\s(/:] ) \$ \S )     # $HOME and $PATH
    | \$ (?= {_BODY} (?<= [^^_$]["*>+=-] ) \$ \w )           # "$A" or "$B", and $this->$name
    | \$ (?= [ ] {_BODY} (?<= \S ) \$ | [ ]\d {_BODY} \$[ ]\d | [ ]\|[ ] )  # 5$ or 6$, $ 5 or $ 6, | $ | $ |
    | (?: (?<= \d ) | (?<= \d[ ] ) ) \$ (?= [,./] | -\d | [ ][a-z]+[ ]\w )  # 5 $ a day, 5$/kg
"""
# Models also write LaTeX's own delimiters anywhere in a line, where CommonMark reads them as escapes.
_SOME = f"{{1,{MAX_FORMULA_LENGTH}}}?"
_NAME = r"(?: align | aligned | array | cases | equation | gather | [pbvBV]?matrix ) \*?"
_BRACES = r"\{ (?: [^{}`\n] | " * 4 + "(?!)" + r" )*+ \}" * 4
_FORMULA = re.compile(rf"""
      \\\[ (?P<displayed> (?: \\[^\[`] | [^\\`] ){_SOME} ) \\\]
    | \\\( (?P<inline> (?: \\[^(`] | [^\\`] ){_SOME} ) \\\)
    | \\begin\{{ (?P<name> {_NAME} ) \}} (?: (?! \\begin\{{ (?P=name) \}} ) [^`] ){_SOME}
      \\end\{{ (?P=name) \}}
    | \\boxed {_BRACES}
""", re.VERBOSE)  # fmt: skip
_DOLLARS = rf"\\[$\\] | {PRICE} | \$\$ (?![ ]\|) [^$]+ \$\$ | \$ (?!\$) {_BODY} \$"
CODE_OR_FORMULA = re.compile(rf"(?P<code> `[^`]+` ) | {_FORMULA.pattern} | {_DOLLARS}", re.VERBOSE)
_OPENER = re.compile(rf"\$\$ | \\\[ | \\\( | \\begin\{{ {_NAME} \}}", re.VERBOSE)


def latex_formula(state: StateInline, silent: bool) -> bool:
    """Makes the same tokens as dollarmath."""
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push(
            "math_inline_double" if found["displayed"] or found["name"] else "math_inline", "math", 0
        )
        token.content = found["displayed"] or found["inline"] or found[0]
        token.info = found[0]  # shown if it cannot be typeset
    state.pos = found.end()
    return True


def long_formula(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Keeps a formula's lines together, since "+ c" would begin a list and "=" would make a heading."""
    line, start = _line(state, first), state.eMarks[first]
    if state.is_code_block(first) or not (opener := _OPENER.search(CODE_OR_FORMULA.sub("", line))):
        return False
    closer = opener[0].replace("[", "]").replace("(", ")").replace("begin", "end")
    stop = max(start, state.src.find(closer, start, start + MAX_FORMULA_LENGTH))
    lines = range(first, first + 1 + state.src.count("\n", start, stop))
    # In the middle of a line $$ may be a price, so it does not reach past an empty line or its list item.
    breaks = (state.isEmpty(number) or state.sCount[number] < state.blkIndent for number in lines[1:])
    if stop == start or lines.stop > end or (not line.startswith(opener[0]) and any(breaks)):
        return False
    if not silent:
        state.line = lines.stop
        state.push("paragraph_open", "p", 1).map = [first, state.line]
        state.push("inline", "", 0).content = "\n".join(_line(state, number) for number in lines)
        state.push("paragraph_close", "p", -1)
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()
