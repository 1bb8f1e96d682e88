"""LaTeX as a tree of MathML."""

import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

from mlxserve.core.limits import MAX_FORMULA_LENGTH

# A few nested definitions can expand to gigabytes.
_DEFINITION = re.compile(r"\\(def|(re)?new(command|environment)|DeclareMathOperator)(?![A-Za-z])")
_RESPELLINGS = (
    (r"(?<!\\)%", r"\\%"),  # a model means per cent, and LaTeX would drop the rest of the line
    (r"(\\begin|\\end)\{align(ed)?\}", r"\1{align*}"),  # the form that is set out, and not numbered
    (r"\\\\\[[\d.]+[a-z]{2}\]", r"\\\\"),  # the space after a row, which would show as text
)
# Only what sets out a formula: none of these links, styles or loads anything.
_ATTRIBUTES = frozenset({
    "accent", "columnalign", "display", "displaystyle", "fence", "form", "largeop", "linebreak",
    "linethickness", "lspace", "mathvariant", "maxsize", "minsize", "movablelimits", "notation", "rspace",
    "scriptlevel", "stretchy", "width",
})  # fmt: skip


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
    attributes = {name: value for name, value in element.attrib.items() if name in _ATTRIBUTES}
    text = [html.unescape(element.text)] if element.text else []
    return [element.tag, attributes, *text, *map(_tree, element)]
