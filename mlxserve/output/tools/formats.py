"""How each family writes a tool call. A new family is a new row."""

import importlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from mlxserve.core.request import Json

Parser = Callable[[str, list[Json]], Any]
"""A parser of mlx-lm's. It takes the text between the delimiters and the tools, and gives calls."""

_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Pair:
    """An argument is `before KEY between VALUE after`. A string is bare, and anything else is JSON."""

    before: str
    between: str
    after: str
    between_if_typed: str = ""
    """Replaces `between` in a format that marks values other than strings. `*` is the type's name."""

    def opening(self, key: str, json_type: str) -> str:
        is_marked = json_type != "string" and self.between_if_typed
        typed = self.between_if_typed.replace("*", "number" if json_type == "integer" else json_type)
        return self.before + key + (typed if is_marked else self.between)


@dataclass(frozen=True)
class ToolFormat:
    """A call is `start head name_prefix NAME middle ARGUMENTS foot end`.

    In reading, white space may vary, `*` stands for a short run of anything, and the arguments may follow the
    name directly if there is no foot. A JSON object with a name and arguments is read in every format.
    """

    name: str
    start: str
    end: str
    head: str = '\n{"name": "'
    middle: str = '", "arguments": '
    foot: str = "}\n"
    name_prefix: str = ""
    """Written before the tool's name. Models may leave it out."""
    other_middles: tuple[str, ...] = ()
    pair: Pair | None = None
    """None where the arguments are JSON."""
    json_tags: tuple[str, str] | None = None
    """The tags around one JSON object that may stand in place of the pairs."""
    string_quote: str = ""
    """The quote around strings, in a format whose arguments are like JSON but with bare keys."""
    is_python: bool = False
    """The model writes a list of Python calls. We write JSON for it."""
    shares_delimiters: bool = False
    """Several calls go between one start and one end."""
    one_call_a_turn: bool = False
    has_header: bool = False
    """A call is a message whose header names the tool, somewhere after `to=`."""
    may_omit_start: bool = False
    """A call may begin with `head` alone, anywhere in an answer."""
    writes_bare_json: bool = False
    """A call without `start` is the rule, and so need not wait for the end of the turn."""
    sign: str = ""
    """Text that only this format's templates hold, for the formats that mlx-lm does not find."""
    parser_name: str = ""
    """Set for a format that is not listed here, and that only mlx-lm can read."""

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        bodies = [self.opening(name) + self._arguments(values) + self.foot for name, values in calls]
        return self.start + self.joiner.join(bodies) + self.end

    def opening(self, name: str) -> str:
        return self.head + self.name_prefix + name + self.middle

    @property
    def parser(self) -> Parser | None:
        return _parser_module(self.parser_name).parse_tool_call if self.parser_name else None

    @property
    def head_as_read(self) -> str:
        return "*to=" if self.has_header else self.head

    @property
    def middles_as_read(self) -> list[str]:
        return [middle for middle in (self.middle, *self.other_middles) if middle]

    @property
    def joiner(self) -> str:
        return "" if self.shares_delimiters else self.end + ("\n" if self.end else "") + self.start

    def _arguments(self, values: Json) -> str:
        def spell(value: Any) -> str:
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        if not (pair := self.pair):
            return spell(values)
        return "".join(
            pair.opening(key, _JSON_TYPES.get(type(value), "null")) + spell(value) + pair.after
            for key, value in values.items()
        )


JSON_TOOLS = ToolFormat("json_tools", "<tool_call>", "</tool_call>")
_FUNCTION_XML = ToolFormat(
    "qwen3_coder", "<tool_call>", "</tool_call>", "\n<function=", ">\n", "</function>\n",
    pair=Pair("<parameter=", ">\n", "\n</parameter>\n"), may_omit_start=True,
)  # fmt: skip
_DEEPSEEK = ToolFormat(
    "deepseek", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>",
    shares_delimiters=True, sign="<｜tool▁calls▁begin｜>",
)  # fmt: skip
_DSML = ToolFormat(
    "deepseek_v32", "<｜DSML｜function_calls>", "</｜DSML｜function_calls>",
    '\n<｜DSML｜invoke name="', '">\n', "</｜DSML｜invoke>\n",
    pair=Pair(
        '<｜DSML｜parameter name="', '" string="true">', "</｜DSML｜parameter>\n", '" string="false">'
    ),
    shares_delimiters=True, sign="｜DSML｜",
)  # fmt: skip

FORMATS = (
    ToolFormat(
        "harmony", "<|channel|>commentary to=", "", "", " <|constrain|>json<|message|>", "",
        name_prefix="functions.", other_middles=("*<|message|>",),
        sign="<|channel|>commentary", one_call_a_turn=True, has_header=True,
    ),
    replace(
        _DSML, name="deepseek_v4", start="<｜DSML｜tool_calls>", end="</｜DSML｜tool_calls>",
        sign="<｜DSML｜tool_calls>",
    ),
    _DSML,
    replace(
        _DEEPSEEK, name="deepseek_r1", sign="'```json'",
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        middle="\n```json\n", foot="\n```<｜tool▁call▁end｜>",
    ),
    _DEEPSEEK,
    ToolFormat(
        "llama3", "<|python_tag|>", "", '{"name": "', '", "parameters": ', "}",
        sign="<|start_header_id|>ipython", writes_bare_json=True, one_call_a_turn=True,
    ),
    replace(
        _FUNCTION_XML, name="seed", start="<seed:tool_call>", end="</seed:tool_call>",
        pair=Pair("<parameter=", ">", "</parameter>\n"), sign="<seed:tool_call>",
    ),
    ToolFormat("nemotron", "<TOOLCALL>", "</TOOLCALL>", '[{"name": "', foot="}]", sign="<TOOLCALL>"),
    ToolFormat("granite3", "<|tool_call|>", "", '[{"name": "', foot="}]", sign="<|tool_call|>"),
    _FUNCTION_XML,
    ToolFormat(
        "glm47", "<tool_call>", "</tool_call>", "", "", "",
        pair=Pair("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    ToolFormat(
        "longcat", "<longcat_tool_call>", "</longcat_tool_call>", "", "", "",
        pair=Pair("<longcat_arg_key>", "</longcat_arg_key><longcat_arg_value>", "</longcat_arg_value>"),
    ),
    ToolFormat(
        "minimax_m2", "<minimax:tool_call>", "</minimax:tool_call>",
        '\n<invoke name="', '">\n', "</invoke>\n",
        pair=Pair('<parameter name="', '">', "</parameter>\n"), shares_delimiters=True,
    ),
    ToolFormat("mistral", "[TOOL_CALLS]", "", "", "[ARGS]", "", other_middles=("[CALL_ID]*[ARGS]",)),
    ToolFormat(
        "kimi_k2", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>",
        "<|tool_call_begin|>", ":0<|tool_call_argument_begin|>", "<|tool_call_end|>",
        name_prefix="functions.", other_middles=(":*<|tool_call_argument_begin|>",), shares_delimiters=True,
    ),
    ToolFormat(
        "kimi_k3", "<|open|>tools<|sep|>", "<|close|>tools<|sep|>",
        '<|open|>call tool="', '" index="1"<|sep|>', "<|close|>call<|sep|>",
        other_middles=('"*<|sep|>',), shares_delimiters=True,
        pair=Pair(
            '<|open|>argument key="', '" type="string"<|sep|>', "<|close|>argument<|sep|>",
            '" type="*"<|sep|>',
        ),
        json_tags=("<|open|>json*<|sep|>", "<|close|>json<|sep|>"),
    ),
    ToolFormat(
        "muse_spark", "<atem:function_calls>", "</atem:function_calls>",
        '\n<atem:invoke name="', '">\n', "</atem:invoke>\n",
        pair=Pair('<atem:parameter name="', '">', "</atem:parameter>\n"), shares_delimiters=True,
    ),
    ToolFormat(
        "solar", "<|tool_call:start|>", "<|tool_call:end|>", "", "\n", "",
        pair=Pair("<|tool_arg:start|>", "<|tool_arg:value|>", "<|tool_arg:end|>\n"),
        sign="<|tool_arg:start|>",
    ),
    ToolFormat("gemma4", "<|tool_call>", "<tool_call|>", "call:", "", "", string_quote='<|"|>'),
    ToolFormat(
        "function_gemma", "<start_function_call>", "<end_function_call>", "call:", "", "",
        string_quote="<escape>",
    ),
    ToolFormat("pythonic", "<|tool_call_start|>", "<|tool_call_end|>", is_python=True),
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
    return ToolFormat(inferred, module.tool_call_start, module.tool_call_end, parser_name=inferred)


def _parser_module(name: str) -> ModuleType:
    """mlx-lm's parsers work on text alone."""
    return importlib.import_module(f"mlx_lm.tool_parsers.{name}")
