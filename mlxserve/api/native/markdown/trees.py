"""Markdown as trees. A tree is a string, or a list of a tag, its attributes and its children.

The page builds nodes from them, so no text can ever become markup.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from markdown_it.tree import SyntaxTreeNode

from mlxserve.api.native.markdown.maths import formula_tree
from mlxserve.api.native.markdown.parser import parse

Tree = str | list[Any]

# An unfinished last line can still join the block before it, as "2" does a list once its dot comes.
_UNSETTLED_BLOCKS = 2


@dataclass(frozen=True)
class Rendering:
    blocks: list[Tree]
    settled_blocks: int
    """These first blocks stay as they are whatever is written next, so a stream need not send them again.
    Only a reference link may still change: it stays as written until its definition is in the same text.
    """
    settled_lines: int


def render(text: str) -> Rendering:
    blocks = SyntaxTreeNode(parse(text)).children
    settled = max(0, len(blocks) - _UNSETTLED_BLOCKS)
    lines = blocks[settled].map if settled else None
    return Rendering([tree for block in blocks for tree in _trees(block)], settled, lines[0] if lines else 0)


def _trees(node: SyntaxTreeNode) -> list[Tree]:
    for before, child in pairwise(node.children):
        if before.type == "math_inline_double" and child.token:  # it ends its line already
            child.token.content = child.content.removeprefix("\n")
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
        case "math_inline" | "math_inline_double":
            formula = formula_tree(node.content, is_displayed=node.type != "math_inline")
            return [formula or ["code", {}, node.info or node.markup + node.content + node.markup]]
        case "definition":  # CommonMark hides it, but it may be a source that nothing refers to
            label, link, title = node.meta["label"], _link(node.meta["url"], []), node.meta["title"]
            return [["p", {"class": "definition"}, f"[{label}]: ", link, f" {title}".rstrip()]]
        case "link" | "image":  # an image is only linked to, and never loaded
            address = str(node.attrs.get("href") or node.attrs.get("src") or "")
            if not address:  # as in calls[0]()
                return ["![" if node.type == "image" else "[", *inner, "]()"]
            return [_link(address, inner)]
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


def _link(address: str, inner: list[Tree]) -> Tree:
    attributes = {"href": address, "title": address, "target": "_blank", "rel": "noreferrer"}
    return ["a", attributes, *(inner or [address])]


def _code_block(node: SyntaxTreeNode) -> Tree:
    caption = [
        "figcaption",
        {},
        node.info.strip() or "code",
        ["button", {"type": "button", "class": "copy"}, "Copy"],
    ]
    return ["figure", {}, caption, ["pre", {"tabindex": "0"}, node.content.removesuffix("\n")]]
