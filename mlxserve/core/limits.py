"""Every limit on a request. docs/limits.md states them.

`api/limits.py` checks a body until it is parsed, and the fields of each protocol's schema declare their own
limits. `chat/limits.py` checks what depends on the model or on the whole conversation.
"""

MAX_BODY_BYTES = 64 * 2**20

LARGE_BODY_BYTES = 2**18
"""A larger body is prepared on threads of its own, where it cannot hold up small ones."""

UPLOAD_SECONDS = 120

MAX_JSON_DEPTH = 200
"""The parser's own limit, which cannot be set."""
MAX_JSON_SEPARATORS = 1_000_000
"""Commas and opening brackets, in text too. The parser holds up all threads while it builds the values."""

# The number of requests is the setting `max_queue`, and the length of a prompt is the model's context.

MAX_CHARACTERS_PER_TOKEN = 32
"""A prompt may have this many characters for each token of context. Ordinary text has about four."""

MAX_MESSAGES = 5000
"""Each tool call counts too. Some templates take time that grows with the square of this number."""

MAX_PICTURES = 100
MAX_PIXELS = 65_000_000
"""Room for the photographs of phones with 48, 50 and 64 megapixels."""

MAX_PDF_PAGES = 1000
"""Of these, `MAX_PICTURES` may be scans."""
MAX_PDF_CHARACTERS = 10_000_000
PDF_CPU_SECONDS = 30
PDF_MEMORY_BYTES = 2**30
ALL_PDFS_SECONDS = 60
"""After this long, a request starts to read no further PDF."""
MAX_PDF_BYTES = 256 * 2**20
"""The text and scans of one request's PDFs. As much is remembered, so that its next turn reads none again."""

MAX_TEXTS = 2048
"""The texts in one embedding or reranking request. OpenAI has this limit, so clients already keep to it."""
MAX_TOKENS_TO_ENCODE = 4_000_000
"""The tokens of all those texts together. A reranking query counts once for each document."""

MAX_TOOLS = 1024

MAX_TOOL_NAME_LENGTH = 256
MAX_CALL_NAME_LENGTH = 1024
"""Room for a namespace's name and a tool's, or for one that the model made up."""

MAX_TEMPLATE_DEPTH = 64
"""The nesting of tools, calls and template variables. Templates indent each value by its depth."""

MAX_SPECIAL_TOKEN_LENGTH = 256

MAX_SCHEMA_CHARACTERS = 2**20

# The time to compile a schema is in `output/grammar/matcher_host.py`, a program that imports nothing of ours.

MAX_STOPS = 256
MAX_STOP_LENGTH = 1024

MAX_FORCED_MESSAGE_LENGTH = 8192
"""The characters in a thought's opening message, and in its wrap-up message."""

MAX_TOP_LOGPROBS = 20

REPETITION_WINDOW = 64
"""The last tokens, of the prompt too, to which the repetition penalty applies."""
PENALTY_WINDOW = 1024
"""The last tokens of the reply, to which the presence and frequency penalties apply."""

MAX_MARKDOWN_LENGTH = 2**18
MAX_MARKDOWN_MARKS = 2**15
MAX_MARKDOWN_DEPTH = 30
MAX_FORMULA_LENGTH = 4096
"""The page shows a longer or deeper answer, or a longer formula, as plain text.

A list counts as two levels, the list and its item.
"""

MAX_COUNT = 2**31 - 1
"""The largest thinking budget, and the largest value of any other count."""

MAX_STORED_RESPONSE_BYTES = 64 * 2**20
"""The memory for all the conversations that `previous_response_id` can name, without their pictures."""
MAX_PICTURE_BYTES = 512 * 2**20
"""The memory for their pictures, in base64. So it is also the most that one conversation can have."""

CLIENT_TIMEOUT_SECONDS = 300.0
"""A connection is dropped once it has kept the server waiting for one to two times this long."""
