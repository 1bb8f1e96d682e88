"""OpenAI's Responses API: its kinds of tool, as the plain functions that a model knows."""

from dataclasses import dataclass

from pydantic import Field

from mlxserve.api.body import Body, validate
from mlxserve.api.tools import MAX_TOOLS, Function, ToolObjects
from mlxserve.errors import RequestError
from mlxserve.request import Json, Tool

_RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NAMESPACE_NOTE = 500  # characters of its description, which each of its tools repeats


@dataclass(frozen=True)
class ToolOrigin:
    """How the client declared a tool that the model knows as a plain function."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class _Tool(Body):
    name: str = ""
    description: str = ""
    tools: ToolObjects = Field(default_factory=list)
    format: Json = Field(default_factory=dict)


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ToolOffer:
    """Namespaces become prefixes, and raw input one string argument."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self.origins: dict[str, ToolOrigin] = {}
        self.hosted: list[object] = []

    def add(self, entries: list[Json], param: str, namespace: str = "", notes: tuple[str, ...] = ()) -> None:
        for index, entry in enumerate(entries):
            where, kind = f"{param}[{index}]", entry.get("type")
            if kind == "namespace":
                group = validate(entry, _Tool, where)
                self.add(group.tools, f"{where}.tools", group.name, (*notes, group.description))
            elif kind == "custom":
                self._add(_raw_input_tool(entry, where), namespace, notes, is_custom=True)
            elif kind in ("function", None):
                self._add(validate(entry, Function, where).tool(), namespace, notes, is_custom=False)
            else:
                self.hosted.append(kind)

    def add_from(self, item: Json, param: str) -> None:
        self.add(validate(item, _Tool, param).tools, f"{param}.tools")

    def _add(self, tool: Tool, namespace: str, notes: tuple[str, ...], *, is_custom: bool) -> None:
        if len(self.tools) == MAX_TOOLS:
            raise RequestError(f"There are too many tools; the limit is {MAX_TOOLS}.", param="tools")
        name, description = flat_name(namespace, tool.name), tool.description
        for note in reversed(notes):
            description = f"{note[:_NAMESPACE_NOTE]}\n{description}".strip()
        self.tools.append(Tool(name, description, tool.parameters))
        self.origins[name] = ToolOrigin(tool.name, namespace, is_custom)


def _raw_input_tool(entry: Json, param: str) -> Tool:
    grammar = validate(entry, _Tool, param).format.get("definition")
    syntax = f"\n\nThe input must follow this grammar:\n{grammar}" if grammar else ""
    function = validate(entry, Function, param)
    return Tool(function.name, function.description + syntax, _RAW_INPUT)
