"""The recent turns of Responses API conversations, which the upstream server stores and a request only names."""

import json
from collections import OrderedDict
from typing import Any, NamedTuple

_MAX_BYTES = 2**26
_TURN_OVERHEAD_BYTES = 400


class Turn(NamedTuple):
    previous_id: str | None
    encoded_items: str
    """The input and output items, as JSON."""
    is_withheld: bool

    @property
    def items(self) -> list[Any]:
        items: list[Any] = json.loads(self.encoded_items)
        return items


class ResponseHistory:
    """An LRU cache of turns by response id, bounded in bytes. An output item is also a turn, by its own id."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._turns: OrderedDict[str, Turn] = OrderedDict()
        self._free_bytes = max_bytes

    def add_turn(self, response_id: str, previous_id: str | None, items: list[Any], is_withheld: bool) -> None:
        if response_id in self._turns:
            self._free_bytes += _get_size(self._turns.pop(response_id))
        self._turns[response_id] = turn = Turn(previous_id, json.dumps(items), is_withheld)
        self._free_bytes -= _get_size(turn)
        while self._free_bytes < 0:
            self._free_bytes += _get_size(self._turns.popitem(last=False)[1])

    def get_turn(self, response_id: object) -> Turn | None:
        return self._turns.get(response_id) if isinstance(response_id, str) else None

    def collect_items(self, response_id: Any) -> list[Any] | None:
        """Return the items of the conversation that ends with `response_id`, or None if a turn is unknown."""
        turns: dict[str, Turn] = {}
        while response_id is not None:
            # An id repeats only if a server reuses it.
            if (turn := self.get_turn(response_id)) is None or response_id in turns:
                return None
            self._turns.move_to_end(response_id)
            turns[response_id], response_id = turn, turn.previous_id
        return [item for turn in reversed(turns.values()) for item in turn.items]


def _get_size(turn: Turn) -> int:
    return len(turn.encoded_items) + _TURN_OVERHEAD_BYTES
