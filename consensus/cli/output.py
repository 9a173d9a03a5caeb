"""Terminal output. Control characters in text from files or models are removed to prevent escape injection."""

import re
import sys

import typer

from consensus.core.citations import find_weakest_claim, format_citation, split_by_support
from consensus.core.formatting import strip_control_characters
from consensus.core.records import Record, summarize_clusters
from consensus.semantics.claims.conversation import list_evidence_sources

_LOW_CONFIDENCE_THRESHOLD = 0.5


def print_lines(*results: object, to_stderr: bool = False) -> None:
    """Print each result on its own line, to stdout by default or else to stderr."""
    print(*(sanitize_lines(str(result)) for result in results), sep="\n", file=sys.stderr if to_stderr else sys.stdout)


def sanitize_lines(text: str) -> str:
    return "\n".join(map(strip_control_characters, text.split("\n")))


def print_json(text: str) -> None:
    """Print JSON with DEL and the C1 control characters escaped; JSON encoders escape only C0."""
    print(re.sub(r"[\x7f-\x9f]", lambda code: f"\\u{ord(code[0]):04x}", text))


def print_record(record: Record) -> None:
    first_line, *other_lines = (record.answer or "").strip().splitlines() or [""]
    typer.echo(f"Answer      {typer.style(_format_text(first_line), bold=True)}")
    for line in other_lines:
        typer.secho(f"            {strip_control_characters(line)}", bold=True)
    if record.confidence is not None:
        source = "refused" if record.refused else record.meta.get("confidence_from")
        typer.echo(f"Confidence  {_format_confidence(record.confidence)} ({_format_text(source)})")
    if sources := list_evidence_sources(record):
        typer.echo(f"Checked     against the {' and the '.join(sources)}")
    if record.decision:
        typer.echo(f"Decision    {record.decision}")
    if find_weakest_claim(record.to_dict()):
        typer.echo("\nClaims")
        for claim in record.sentences or ():
            marker = "!" if claim["confidence"] < _LOW_CONFIDENCE_THRESHOLD else " "
            segments = [
                (strip_control_characters(text), is_unsupported) for text, is_unsupported in split_by_support(claim)
            ]
            styled = "".join(typer.style(text, underline=is_unsupported) for text, is_unsupported in segments)
            typer.echo(f"{marker} {_format_confidence(claim['confidence'])}  {styled or _format_text(None)}")
            if quotes := [f'"{text}"' for text, is_unsupported in segments if is_unsupported]:
                typer.echo(f"        unsupported: {', '.join(quotes)}")
            if claim.get("by_second", 1) < _LOW_CONFIDENCE_THRESHOLD:
                typer.secho("        the second model does not bear this out", dim=True)
            if evidence := format_citation(claim):
                typer.secho(f"        {strip_control_characters(evidence)}", dim=True)
    if record.kind != "long" and (meaning_frequencies := record.meanings()):
        typer.echo(f"\nMeanings among {len(record.samples or ())} samples")
        _print_frequencies(meaning_frequencies)
    if record.second_samples:
        _print_second_opinion(record)
    typer.echo("\nScores")
    for name, value in record.confidence_by.items():
        typer.echo(f"  {'   -' if value is None else f'{value:.2f}'}  {_format_text(name)}")


def _print_second_opinion(record: Record) -> None:
    support = record.confidence_by.get("second_support")
    verdict = (
        ""
        if support is None or record.refused
        else ": it disagrees"
        if support < _LOW_CONFIDENCE_THRESHOLD
        else ": it agrees"
    )
    typer.echo(f"\nSecond opinion, from {len(record.second_samples or ())} samples{verdict}")
    if record.kind != "long":
        _print_frequencies(summarize_clusters(record.second_samples, None))


def _print_frequencies(frequencies: list[tuple[str, float]]) -> None:
    for text, fraction in frequencies:
        typer.echo(f"  {fraction:4.0%}  {'█' * round(fraction * 10):<10}  {_format_text(text)}")


def _format_confidence(confidence: float) -> str:
    return typer.style(f"{confidence:.2f}", "green" if confidence >= 0.7 else "yellow" if confidence >= 0.4 else "red")


def _format_text(text: str | None) -> str:
    return strip_control_characters(text or "(empty)")
