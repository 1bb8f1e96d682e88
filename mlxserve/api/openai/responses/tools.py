"""OpenAI's Responses API: its kinds of tool, as the plain functions that a model knows."""

from dataclasses import dataclass, replace

from pydantic import Field

from mlxserve.api.schemas.body import Body, validate
from mlxserve.api.schemas.tools import Function, ToolObjects
from mlxserve.core.limits import MAX_TOOL_NAME_LENGTH, MAX_TOOLS
from mlxserve.core.request import Json, Tool
from mlxserve.errors import RequestError

_RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NAMESPACE_NOTE = 500  # characters of its description, which each of its tools repeats


@dataclass(frozen=True)
class ToolOrigin:
    """How the client declared a tool that the model knows as a plain function."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class _Tool(Body):
    name: str = Field("", max_length=MAX_TOOL_NAME_LENGTH)
    description: str = ""
    tools: ToolObjects = Field(default_factory=list)
    format: Json = Field(default_factory=dict)


_NO_NAMESPACE = _Tool()


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ToolOffer:
    """Namespaces become prefixes, and raw input one string argument."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self.origins: dict[str, ToolOrigin] = {}
        self.hosted: list[object] = []

    def add(self, entries: list[Json], param: str, group: _Tool = _NO_NAMESPACE) -> None:
        for index, entry in enumerate(entries):
            where, kind = f"{param}[{index}]", entry.get("type")
            if kind == "namespace":
                inner = validate(entry, _Tool, where)
                if group is not _NO_NAMESPACE:
                    inner.description = f"{group.description[:_NAMESPACE_NOTE]}\n{inner.description}"
                self.add(inner.tools, f"{where}.tools", inner)
            elif kind == "custom":
                self._add(_raw_input_tool(entry, where), group, is_custom=True)
            elif kind in ("function", None):
                self._add(validate(entry, Function, where).tool(), group, is_custom=False)
            else:
                self.hosted.append(kind)
            if len(self.tools) + len(self.hosted) > MAX_TOOLS:
                raise RequestError(f"There are too many tools; the limit is {MAX_TOOLS}.", param="tools")

    def add_from(self, item: Json, param: str) -> None:
        self.add(validate(item, _Tool, param).tools, f"{param}.tools")

    def _add(self, tool: Tool, group: _Tool, *, is_custom: bool) -> None:
        name, description = flat_name(group.name, tool.name), tool.description
        if group is not _NO_NAMESPACE:
            description = f"{group.description[:_NAMESPACE_NOTE]}\n{description}".strip()
        self.tools.append(replace(tool, name=name, description=description))
        self.origins[name] = ToolOrigin(tool.name, group.name, is_custom)


def _raw_input_tool(entry: Json, param: str) -> Tool:
    grammar = validate(entry, _Tool, param).format.get("definition")
    syntax = f"\n\nThe input must follow this grammar:\n{grammar}" if grammar else ""
    function = validate(entry, Function, param)
    return Tool(function.name, function.description + syntax, _RAW_INPUT)
