"""Token usage and cost accounting."""

from msgspec.structs import asdict

from consensus.core.config import Settings
from consensus.core.records import Meta, Record, WorkingRecord

_TOKENS_PER_PRICE_UNIT = 1_000_000


def sum_token_usage(record: Record) -> tuple[int, int]:
    """Return the prompt and completion token counts of this run's requests for `record`."""
    usage = record.token_usage if isinstance(record, WorkingRecord) else ()
    return sum(prompt for prompt, _ in usage), sum(completion for _, completion in usage)


def finalize_record(record: Record, settings: Settings) -> Record:
    """Drop the working state, adding this run's token usage and cost to the totals in `meta`."""
    fields, meta, (prompt, completion) = asdict(record), record.meta, sum_token_usage(record)
    del fields["token_usage"], fields["internals"]
    if prompt or completion:
        fields["meta"] = meta = meta | Meta(
            prompt_tokens=meta.get("prompt_tokens", 0) + prompt,
            completion_tokens=meta.get("completion_tokens", 0) + completion,
        )
        if settings.prompt_price is not None or settings.completion_price is not None:
            cost = prompt * (settings.prompt_price or 0) + completion * (settings.completion_price or 0)
            meta["cost"] = round(meta.get("cost", 0) + cost / _TOKENS_PER_PRICE_UNIT, 12)
    return Record(**fields)
