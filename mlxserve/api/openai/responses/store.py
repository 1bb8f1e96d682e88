"""The conversations that `previous_response_id` names, in memory.

They form a tree with a message at each node, so what two share is held once, however it was sent. A node is
always more recent than its children, so the oldest is a leaf, and dropping it frees its bytes.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mlxserve.chat.pictures import without_the_oldest_pictures
from mlxserve.core.limits import MAX_PICTURE_BYTES, MAX_STORED_RESPONSE_BYTES
from mlxserve.core.request import Message
from mlxserve.errors import RequestError

# The memory that is counted for each message, call, picture or id, apart from its text.
_BYTES_PER_RECORD = 512


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node | None"
    message: Message
    response_ids: list[str] = field(default_factory=list)


class ResponseStore:
    """Keeps the most recently used conversations that fit. Any thread may use it.

    `capacity` is the bytes of their text. Pictures are counted apart, since a few would fill that.
    """

    def __init__(self, capacity: int = MAX_STORED_RESPONSE_BYTES) -> None:
        self.size = self.picture_bytes = 0
        self._capacity = capacity
        self._lock = threading.Lock()
        self._nodes: OrderedDict[tuple[_Node | None, Message], _Node] = OrderedDict()
        self._by_id: dict[str, _Node] = {}

    def conversation(self, response_id: str) -> list[Message]:
        if not (node := self._by_id.get(response_id)):
            raise RequestError(
                f"Previous response with id '{response_id[:100]}' not found. It was never stored or has "
                "been dropped. Leave previous_response_id out, and send what the model needs in input.",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        messages = [node.message]
        while node := node.parent:
            messages.append(node.message)
        return messages[::-1]

    def add(self, response_id: str, conversation: Sequence[Message]) -> bool:
        """Store a conversation. Returns False if it is too large to keep."""
        conversation = without_the_oldest_pictures(list(map(_as_earlier_turn, conversation)))
        if sum(map(_size_of, conversation)) + _BYTES_PER_RECORD > self._capacity:
            return False
        with self._lock:
            path: list[_Node] = []
            for message in conversation:
                path.append(self._child(path[-1] if path else None, message))
            path[-1].response_ids.append(response_id)
            self._by_id[response_id] = path[-1]
            self.size += _BYTES_PER_RECORD
            for node in reversed(path):
                self._nodes.move_to_end((node.parent, node.message))
            while self.size > self._capacity or self.picture_bytes > MAX_PICTURE_BYTES:
                self._drop_oldest()
            return response_id in self._by_id

    def clear(self) -> None:
        with self._lock:
            while self._nodes:
                self._drop_oldest()

    def _child(self, parent: _Node | None, message: Message) -> _Node:
        if not (node := self._nodes.get((parent, message))):
            node = self._nodes[parent, message] = _Node(parent, message)
            self.size += _size_of(message)
            self.picture_bytes += message.picture_bytes
        return node

    def _drop_oldest(self) -> None:
        _, node = self._nodes.popitem(last=False)
        self.size -= _size_of(node.message) + _BYTES_PER_RECORD * len(node.response_ids)
        self.picture_bytes -= node.message.picture_bytes
        for response_id in node.response_ids:
            del self._by_id[response_id]


def _as_earlier_turn(message: Message) -> Message:
    pictures = tuple(replace(picture, is_asked_about=False) for picture in message.pictures)
    return replace(message, pictures=pictures) if pictures else message


def _size_of(message: Message) -> int:
    texts = [message.content, message.reasoning, message.tool_call_id]
    texts += [text for call in message.tool_calls for text in (call.id, call.name, call.arguments)]
    num_records = 1 + len(message.tool_calls) + len(message.pictures)
    return _BYTES_PER_RECORD * num_records + sum(_text_size(text) for text in texts if text)


def _text_size(text: str) -> int:
    """An upper bound on the text's memory.

    `sys.getsizeof` would not do, because its answer grows once Python has cached the text's UTF-8 form.
    """
    return len(text) if text.isascii() else 8 * len(text)
