"""Extract the text of a record's replies that is compared and graded."""

from consensus.core.records import Meta, Record, replace
from consensus.text.extraction.answer import extract_answer
from consensus.text.extraction.choices import match_choice
from consensus.text.extraction.main_claim import extract_main_claim
from consensus.text.matching.equivalence import compute_answer_key
from consensus.text.reasoning_tags import strip_reasoning
from consensus.text.refusals import is_refusal
from consensus.text.values.formula_workers import create_row_context
from consensus.text.values.quantities import QUANTITY_PATTERN


def get_comparable_answer(record: Record) -> str:
    answer = record.answer or ""
    is_extracted = record.meta.get("answer") == "greedy" or (
        record.meta.get("answer") == "majority" and record.meta.get("samples") == "model"
    )
    return answer if is_extracted else _extract_comparable_text(record, answer)


def get_comparable_samples(record: Record) -> list[str]:
    samples = record.samples or []
    if record.meta.get("samples") != "user":
        return samples
    context = create_row_context()  # A sample may be compared with options that are formulas.
    texts = {sample: context.run(_extract_comparable_text, record, sample) for sample in dict.fromkeys(samples)}
    return [texts[sample] for sample in samples]


def substitute_second_samples(record: Record) -> Record:
    """Return a copy of `record` whose samples are the second model's."""
    meta, answer = record.meta | Meta(samples="model" if "second" in record.meta else "user"), record.answer
    if meta.get("answer") == "majority":  # Extraction depends on the source of the original samples.
        answer, meta["answer"] = get_comparable_answer(record), "greedy"
    return replace(record, answer=answer, samples=record.second_samples, sample_logprobs=None, clusters=None, meta=meta)


def get_cluster_text(record: Record, answer: str) -> str:
    """Return the text to cluster: a choice or a final answer unchanged, otherwise the main claim."""
    return answer if record.kind in ("choice", "reasoning") else extract_main_claim(record.question, answer)


def has_choices(record: Record) -> bool:
    return bool(record.choices) and record.kind in ("choice", "reasoning")


def compute_merge_key(record: Record, answer: str) -> str:
    """Return the deduplication key of `answer`. Each choice has a distinct key, even one such as "Unknown"."""
    if not has_choices(record):
        return compute_answer_key(answer)
    if answer in (record.choices or ()):
        return f"\0{answer}"
    # Multiple choice bypasses the judge, so refusals are merged here by rule.
    return "\0" if compute_answer_key(answer) and is_refusal(answer) else compute_answer_key(answer)


def format_vote(record: Record, answer: str) -> str:
    """Strip the currency or unit from a numeric answer, to match the format of gold answers."""
    match = None if has_choices(record) else QUANTITY_PATTERN.fullmatch(answer)
    if (
        not match
        or match["scale"]
        or (match["unit"] and match.start("unit") == match.end("number") and match["unit"].isalpha())
    ):
        return answer
    return "-" * ("-" in (match["sign"], match["late_sign"])) + match["number"]


def get_voted_sample(record: Record) -> str:
    """Return the sample that `record.vote` came from, including its unit."""
    samples, clusters = get_comparable_samples(record), record.clusters or []
    voters = [i for i, sample in enumerate(samples[: len(clusters)]) if format_vote(record, sample) == record.vote]
    return samples[max(voters, key=lambda index: clusters.count(clusters[index]))] if voters else record.vote or ""


def _extract_comparable_text(record: Record, reply: str) -> str:
    """Extract the answer from a user-supplied reply as from a generated one. The record keeps the original text."""
    choices = record.choices if has_choices(record) else None
    if choices and reply in choices:
        return reply
    answer = extract_answer(reply, record.kind or "short", record.question)
    if choices and answer:
        # If the extracted answer is not a choice, the line that contains it may still name one.
        for text in (answer, *strip_reasoning(reply).splitlines()[-1:]):
            if (index := match_choice(text, choices, record.labels)) is not None:
                return choices[index]
    return answer
