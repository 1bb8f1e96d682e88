"""Every limit on a request, in the order of the table in docs/limits.md.

`api/limits.py` checks a body until it is parsed, and the fields of each protocol's schema declare their own
limits. `chat/limits.py` checks what depends on the model or on the whole conversation.
"""

MAX_BODY_BYTES = 64 * 2**20

MAX_BYTES_HELD = 512 * 2**20
"""By the bodies of all running and waiting requests."""
BYTES_PER_JSON_VALUE = 100
"""About what one takes once it is parsed."""
LARGE_BODY_BYTES = 2**18
"""Only a larger body is refused for what the others hold."""

UPLOAD_SECONDS = 120

MAX_JSON_DEPTH = 200
"""The parser's own limit, which cannot be set."""
MAX_JSON_VALUES = 500_000

# The number of requests is the setting `max_queue`, and the length of a prompt is the model's context.

MAX_CHARACTERS_PER_TOKEN = 32
"""Of context. Ordinary text has about four."""

MAX_MESSAGES = 20_000
"""Calls count too."""

MAX_PICTURES = 100
MAX_PIXELS = 65_000_000
"""Room for the photographs of phones with 48, 50 and 64 megapixels."""

MAX_TEXTS = 2048
"""To embed or rerank. It is OpenAI's limit, so clients already keep to it."""
MAX_TOKENS_TO_ENCODE = 4_000_000
"""Of all of them. A query counts again with each document."""

MAX_TOOLS = 1024

MAX_TOOL_NAME_LENGTH = 256
MAX_CALL_NAME_LENGTH = 1024
"""Room for a namespace's name and a tool's, or for one that the model made up."""

MAX_TOTAL_DEPTH = 5_000_000
"""Of all values in tools, calls and template variables."""

MAX_SPECIAL_TOKEN_LENGTH = 256

RENDER_SECONDS = 30

MAX_SCHEMA_CHARACTERS = 2**20

# The time to compile a schema is in `output/grammar/matcher_host.py`, a program that imports nothing of ours.

MAX_STOPS = 256
MAX_STOP_LENGTH = 1024

MAX_FORCED_MESSAGE_LENGTH = 8192
"""Of a thought's opening message, and of its wrap-up."""

MAX_TOP_LOGPROBS = 20

MAX_MARKDOWN_LENGTH = 2**18
MAX_MARKDOWN_DEPTH = 30
MAX_FORMULA_LENGTH = 4096
"""The page shows a longer or deeper answer, or a longer formula, as it was written. A list is two deep."""

MAX_COUNT = 2**31 - 1
"""For a budget, and any other count."""

MAX_STORED_RESPONSE_BYTES = 64 * 2**20
"""Of all the conversations that `previous_response_id` can name."""

CLIENT_TIMEOUT_SECONDS = 300.0
"""A connection is dropped once it has kept the server waiting for one to two times this long."""
