"""Markdown as trees. A tree is a string, or a list of a tag, its attributes and its children.

The page builds nodes from them, so no text can ever become markup.
"""

from dataclasses import dataclass
from typing import Any

from markdown_it.tree import SyntaxTreeNode

from mlxserve.api.native.markdown.maths import formula_tree
from mlxserve.api.native.markdown.parser import create_parser
from mlxserve.core.limits import MAX_MARKDOWN_DEPTH

Tree = str | list[Any]

# An unfinished last line can still join the block before it, as "2" does a list once its dot comes.
_UNSETTLED_BLOCKS = 2


@dataclass(frozen=True)
class Rendering:
    blocks: list[Tree]
    settled_blocks: int
    """These first blocks stay as they are whatever is written next, so a stream need not send them again."""
    settled_lines: int


def render(text: str) -> Rendering:
    tokens = create_parser().parse(text)
    if any(token.nesting > 0 and token.level >= MAX_MARKDOWN_DEPTH - 1 for token in tokens):
        # The parser silently drops whatever is nested deeper, so the result would be incomplete.
        raise RecursionError
    blocks = SyntaxTreeNode(tokens).children
    settled = max(0, len(blocks) - _UNSETTLED_BLOCKS)
    lines = blocks[settled].map if settled else None
    return Rendering([tree for block in blocks for tree in _trees(block)], settled, lines[0] if lines else 0)


def _trees(node: SyntaxTreeNode) -> list[Tree]:
    inner = [tree for child in node.children for tree in _trees(child)]
    match node.type:
        case "inline":
            return inner
        case "text" | "text_special":
            return [node.content] if node.content else []
        case "code_inline":
            return [["code", {}, node.content]]
        case "fence" | "code_block":
            return [_code_block(node)]
        case "formula":
            return [formula_tree(node.content, is_displayed=node.block) or ["code", {}, node.markup]]
        case "link" | "image":  # an image is only linked to, and never loaded
            address = str(node.attrs.get("href") or node.attrs.get("src") or "")
            if not address:  # as in calls[0]()
                return ["![" if node.type == "image" else "[", *inner, "]()"]
            attributes = {"href": address, "title": address, "target": "_blank", "rel": "noreferrer"}
            return [["a", attributes, *(inner or [address])]]
        case "heading":  # two levels down, below the page's own headings
            return [[f"h{min(6, int(node.tag[1]) + 2)}", {}, *inner]]
        case "ordered_list":
            return [["ol", {"start": str(node.attrs.get("start", 1))}, *inner]]
        case "table":
            return [["div", {"class": "table", "tabindex": "0"}, ["table", {}, *inner]]]
        case "th" | "td":
            alignment = str(node.attrs.get("style", "")).removeprefix("text-align:")
            return [[node.tag, {"class": alignment} if alignment else {}, *inner]]
    return [[node.tag, {}, *inner]]


def _code_block(node: SyntaxTreeNode) -> Tree:
    language = node.info.strip().partition(" ")[0] or "code"
    caption = ["figcaption", {}, language, ["button", {"type": "button", "class": "copy"}, "Copy"]]
    return ["figure", {}, caption, ["pre", {"tabindex": "0"}, node.content.removesuffix("\n")]]
