"""LaTeX as a tree of MathML."""

import html
import re
from itertools import groupby
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.commands import FUNCTIONS
from latex2mathml.converter import convert_to_element

from mlxserve.core.limits import MAX_FORMULA_LENGTH

# A few nested definitions can expand to gigabytes.
_DEFINITION = re.compile(r"\\(def|(re)?new(command|environment)|DeclareMathOperator)(?![A-Za-z])")
_RESPELLINGS = (
    (r"(?<!\\)%", r"\\%"),  # a model means per cent, and LaTeX would drop the rest of the line
    (r"(\\begin|\\end)\{align(ed)?\}", r"\1{align*}"),  # the form that is laid out with no numbers
    (r"\\\\\[[\d.]+[a-z]{2}\]", r"\\\\"),  # the space after a row, which would show as text
    (r"\\label\{[^{}]*\}|@\{[^{}]*\}", ""),  # a name and a space between columns, which are not for reading
    (r"\\arg(?![A-Za-z])", r"\\operatorname{arg}"),  # latex2mathml does not know it
    # Chrome ignores the rowlines that latex2mathml makes of these. An unknown command marks the row.
    (r"\\h(dash)?line|\\cline\{[\d-]+\}", r"\\RowLine "),
)
# Only layout attributes are kept. None of these can link to, style or load anything.
_ATTRIBUTES = frozenset({
    "accent", "columnalign", "display", "displaystyle", "fence", "form", "largeop",
    "linethickness", "lspace", "mathvariant", "maxsize", "minsize", "movablelimits", "notation", "rspace",
    "scriptlevel", "stretchy", "width",
})  # fmt: skip
_ESCAPE_IN_TEXT = re.compile(r"\\([%$&#_])")
_BAR = "\N{HORIZONTAL BAR}"
_LINES = {"mover": "overline", "munder": "underline"}
_THIN_SPACE = "0.17em"


def formula_tree(latex: str, *, is_displayed: bool) -> list[Any] | None:
    """None for a formula that cannot be typeset."""
    if len(latex) > MAX_FORMULA_LENGTH or _DEFINITION.search(latex):
        return None
    for pattern, replacement in _RESPELLINGS:
        latex = re.sub(pattern, replacement, latex)
    try:
        return _tree(convert_to_element(latex, display="block" if is_displayed else "inline"))
    except Exception:  # its errors have no common class
        return None


def _tree(element: Element) -> list[Any]:
    """Convert an element, and rewrite what browsers do not draw: line breaks, overlines and underlines, and
    the space around a function name such as sin.
    """
    attributes = {name: value for name, value in element.attrib.items() if name in _ATTRIBUTES}
    text = html.unescape(element.text or "")
    if element.tag == "mtext":
        text = _ESCAPE_IN_TEXT.sub(r"\1", text)
    elif text == r"\RowLine":
        return ["mspace", {"class": "hline"}]
    elif element.tag == "mi" and f"\\{text}" in FUNCTIONS:
        return ["mo", {"lspace": _THIN_SPACE, "rspace": _THIN_SPACE}, text]
    elif element.tag in _LINES and html.unescape(element[-1].text or "") == _BAR:
        return ["mrow", {"class": _LINES[element.tag]}, _tree(element[0])]
    elif element.tag == "mrow" and any(map(_is_break, element)):
        rows = (map(_tree, row) for is_break, row in groupby(element, _is_break) if not is_break)
        return ["mtable", {"displaystyle": "true"}, *(["mtr", {}, ["mtd", {}, *row]] for row in rows)]
    return [element.tag, attributes, *([text] if text else []), *map(_tree, element)]


def _is_break(element: Element) -> bool:
    return element.get("linebreak") == "newline"
