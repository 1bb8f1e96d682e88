"""OpenAI's Responses API: its kinds of tool, as the plain functions that a model knows."""

from dataclasses import dataclass, replace

from pydantic import Field

from mlxserve.api.schemas.body import Body, validate
from mlxserve.api.schemas.tools import Function, ToolObjects
from mlxserve.core.limits import MAX_TOOL_NAME_LENGTH, MAX_TOOLS
from mlxserve.core.request import Json, Tool
from mlxserve.errors import RequestError

_RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# Each tool of a namespace repeats the namespace's description, so only this many characters of it are used.
_NAMESPACE_DESCRIPTION_LENGTH = 500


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
    """Collects a request's tools as plain functions.

    A namespace becomes a prefix of its tools' names, and a custom tool's raw input becomes one string
    argument.
    """

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self.origins: dict[str, ToolOrigin] = {}
        self.hosted: list[object] = []

    def add(self, entries: list[Json], param: str, namespace: _Tool = _NO_NAMESPACE) -> None:
        for index, entry in enumerate(entries):
            where, kind = f"{param}[{index}]", entry.get("type")
            if kind == "namespace":
                inner = validate(entry, _Tool, where)
                if namespace is not _NO_NAMESPACE:
                    inner.description = _described_within(namespace, inner.description)
                self.add(inner.tools, f"{where}.tools", inner)
            elif kind == "custom":
                self._add(_raw_input_tool(entry, where), namespace, is_custom=True)
            elif kind in ("function", None):
                self._add(validate(entry, Function, where).tool(), namespace, is_custom=False)
            else:
                self.hosted.append(kind)
            if len(self.tools) + len(self.hosted) > MAX_TOOLS:
                raise RequestError(f"There are too many tools; the limit is {MAX_TOOLS}.", param="tools")

    def add_from(self, item: Json, param: str) -> None:
        self.add(validate(item, _Tool, param).tools, f"{param}.tools")

    def _add(self, tool: Tool, namespace: _Tool, *, is_custom: bool) -> None:
        name, description = flat_name(namespace.name, tool.name), tool.description
        if namespace is not _NO_NAMESPACE:
            description = _described_within(namespace, description).strip()
        self.tools.append(replace(tool, name=name, description=description))
        self.origins[name] = ToolOrigin(tool.name, namespace.name, is_custom)


def _described_within(namespace: _Tool, description: str) -> str:
    return f"{namespace.description[:_NAMESPACE_DESCRIPTION_LENGTH]}\n{description}"


def _raw_input_tool(entry: Json, param: str) -> Tool:
    grammar = validate(entry, _Tool, param).format.get("definition")
    syntax = f"\n\nThe input must follow this grammar:\n{grammar}" if grammar else ""
    function = validate(entry, Function, param)
    return Tool(function.name, function.description + syntax, _RAW_INPUT)
