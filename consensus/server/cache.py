"""An LRU cache of scored records."""

from collections import OrderedDict

from consensus.core.records import Record, compute_digest, replace

_USAGE_KEYS = ("prompt_tokens", "completion_tokens", "cost")


class ScoreCache:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._records = capacity, OrderedDict[int, Record]()

    def compute_key(self, record: Record, settings: object) -> int:
        """Return a hash of `settings` and of every record field except the id."""
        return compute_digest([settings, record.to_dict() | {"id": None}]) if self._capacity else 0

    def get_record(self, key: int, record: Record) -> Record | None:
        if key not in self._records:
            return None
        self._records.move_to_end(key)
        meta = self._records[key].meta | {"cached": True}
        for name in _USAGE_KEYS:
            meta.pop(name, None)  # type: ignore[misc]
        return replace(self._records[key], id=record.id, meta=meta)

    def put_record(self, key: int, scored: Record) -> None:
        if self._capacity and not scored.error:
            self._records[key] = scored
            if len(self._records) > self._capacity:
                self._records.popitem(last=False)
