"""How each family writes a tool call. A new family is a new row."""

import importlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from mlxserve.core.request import Json

Parser = Callable[[str, list[Json]], Any]
"""One of mlx-lm's: from the text between the delimiters, and the tools, to a call or a list of calls."""


@dataclass(frozen=True)
class ToolFormat:
    """A call is `start head NAME middle ARGUMENTS foot end`."""

    name: str
    start: str
    end: str
    head: str = '\n{"name": "'
    middle: str = '", "arguments": '
    foot: str = "}\n"
    pair: tuple[str, str, str] | None = None
    """What stands before a key, before its value and after it. None where the arguments are JSON."""
    shares_delimiters: bool = False
    """Several calls go between one start and one end."""
    one_call_a_turn: bool = False
    sign: str = ""
    """Text that only this format's templates hold, for the formats that mlx-lm does not find."""
    parser_name: str = ""
    native_head: str | None = None
    """How the model begins a call, where that is a syntax that only its parser knows."""
    string_quote: str = ""
    """Set where arguments are like JSON, but with bare keys and this around strings."""
    bare_starts: tuple[str, ...] = ()
    """An answer that begins like this is a call, even without `start`."""
    header_pattern: str = ""
    """Where a call is a header and then JSON: a pattern for the header, whose one group is the name."""

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        bodies = [
            self.head + name + self.middle + self._arguments(values) + self.foot for name, values in calls
        ]
        return self.start + self.joiner.join(bodies) + self.end

    @property
    def parser(self) -> Parser | None:
        return _parser_module(self.parser_name).parse_tool_call if self.parser_name else None

    @property
    def has_own_syntax(self) -> bool:
        """Its arguments are neither JSON nor tagged pairs."""
        return self.native_head is not None or bool(self.string_quote)

    @property
    def joiner(self) -> str:
        return "" if self.shares_delimiters else self.end + ("\n" if self.end else "") + self.start

    def _arguments(self, values: Json) -> str:
        def spell(value: Any) -> str:
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        if not self.pair:
            return spell(values)
        before, between, after = self.pair
        return "".join(before + key + between + spell(value) + after for key, value in values.items())


JSON_TOOLS = ToolFormat("json_tools", "<tool_call>", "</tool_call>", parser_name="json_tools")
_FUNCTION_XML = ToolFormat(
    "qwen3_coder", "<tool_call>", "</tool_call>", "\n<function=", ">\n", "</function>\n",
    pair=("<parameter=", ">\n", "\n</parameter>\n"), parser_name="qwen3_coder",
)  # fmt: skip
_DEEPSEEK = ToolFormat(
    "deepseek", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>",
    shares_delimiters=True, sign="<｜tool▁calls▁begin｜>",
)  # fmt: skip

FORMATS = (
    ToolFormat(
        "harmony", "<|channel|>commentary to=", "", "functions.", " <|constrain|>json<|message|>", "",
        sign="<|channel|>commentary", one_call_a_turn=True,
        header_pattern=r"to=(?:functions\.)?([^\s<]+).*?<\|message\|>",
    ),
    replace(
        _DEEPSEEK, name="deepseek_r1", sign="'```json'",
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        middle="\n```json\n", foot="\n```<｜tool▁call▁end｜>",
    ),
    _DEEPSEEK,
    ToolFormat(
        "llama3", "<|python_tag|>", "", '{"name": "', '", "parameters": ', "}",
        sign="<|start_header_id|>ipython", bare_starts=('{"name"', '{"type": "function"'),
        one_call_a_turn=True,
    ),
    replace(
        _FUNCTION_XML, name="seed", start="<seed:tool_call>", end="</seed:tool_call>",
        pair=("<parameter=", ">", "</parameter>\n"), sign="<seed:tool_call>",
    ),
    ToolFormat("nemotron", "<TOOLCALL>", "</TOOLCALL>", '[{"name": "', foot="}]", sign="<TOOLCALL>"),
    ToolFormat("granite3", "<|tool_call|>", "", '[{"name": "', foot="}]", sign="<|tool_call|>"),
    _FUNCTION_XML,
    ToolFormat(
        "glm47", "<tool_call>", "</tool_call>", "", "", "",
        pair=("<arg_key>", "</arg_key><arg_value>", "</arg_value>"), parser_name="glm47",
    ),
    ToolFormat(
        "minimax_m2", "<minimax:tool_call>", "</minimax:tool_call>",
        '\n<invoke name="', '">\n', "</invoke>\n",
        pair=('<parameter name="', '">', "</parameter>\n"), shares_delimiters=True, parser_name="minimax_m2",
    ),
    ToolFormat("mistral", "[TOOL_CALLS]", "", "", "[ARGS]", "", parser_name="mistral"),
    ToolFormat(
        "kimi_k2", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>",
        "<|tool_call_begin|>functions.", ":0<|tool_call_argument_begin|>", "<|tool_call_end|>",
        shares_delimiters=True, parser_name="kimi_k2",
    ),
    ToolFormat(
        "gemma4", "<|tool_call>", "<tool_call|>", "call:", "", "", parser_name="gemma4", string_quote='<|"|>'
    ),
    ToolFormat(
        "pythonic", "<|tool_call_start|>", "<|tool_call_end|>", parser_name="pythonic", native_head="["
    ),
    JSON_TOOLS,
)  # fmt: skip


def find_format(template_source: str, inferred: str | None) -> ToolFormat:
    """`inferred` is the parser that mlx-lm chose. A model with no format of its own is taught JSON."""
    if not inferred:
        signed = (known for known in FORMATS if known.sign and known.sign in template_source)
        return next(signed, JSON_TOOLS)
    if found := next((known for known in FORMATS if known.name == inferred), None):
        return found
    module = _parser_module(inferred)
    return ToolFormat(
        inferred, module.tool_call_start, module.tool_call_end, parser_name=inferred, native_head=""
    )


def _parser_module(name: str) -> ModuleType:
    """mlx-lm's parsers work on text alone."""
    return importlib.import_module(f"mlx_lm.tool_parsers.{name}")
