"""The `score`, `ask` and `grade` commands. Imports are deferred to keep start-up fast."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from consensus.cli.options import add_settings_options
from consensus.cli.output import print_json, print_lines, print_record
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError
from consensus.core.records import encode

if TYPE_CHECKING:
    from consensus.jobs.summary import JobSummary

EXIT_ROWS_FAILED = 1
_GRADER_SETTINGS = ("grader", "judge_model", "nli_model", "model", "backend", "base_url", "device", "dtype", "engine")

InputArgument = Annotated[
    str,
    typer.Argument(metavar="IN", help="An input file or directory, hf://datasets/OWNER/NAME, or - for standard input."),
]
OutputOption = Annotated[Path | None, typer.Option("--output", "-o", help="A .jsonl, .parquet or .csv file.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Restart the job and replace the output.")]


@add_settings_options()
def score(
    source: InputArgument,
    options: dict[str, Any],
    output: OutputOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first N rows.")] = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Only a random sample of N rows.")] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Only every Nth row, from row I (0 to N-1).")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Number of Ray actors.")] = None,
    ray_address: Annotated[str | None, typer.Option(help="A running Ray cluster. Default: start a local one.")] = None,
    review: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write a queue of rows to label.")] = None,
    audit: Annotated[int, typer.Option(min=0, help="Random answered rows to add to --review.")] = 100,
    overwrite: OverwriteOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the columns, a prompt and the cost.")] = False,
) -> None:
    """Write one record per input row, in input order. Rerunning the command resumes the job."""
    from consensus.jobs.runner import RowSelection, run_job
    from consensus.pipeline.tasks import create_scoring_task

    task, selection = create_scoring_task(options), RowSelection(sample, limit, _parse_shard(shard))
    if dry_run:
        from consensus.jobs.dry_run import describe_job

        print_lines(describe_job(task, source, selection))
        return
    from consensus.jobs.ray_executor import RayExecutor
    from consensus.jobs.review_queue import ReviewQueue

    is_distributed = (workers or ray_address) and task.needs_question
    ray_executor = RayExecutor(options, workers or 1, ray_address) if is_distributed else None
    queue = review and ReviewQueue(review, _require_output(output), task.settings, audit)
    summary = run_job(task, source, _require_output(output), selection, overwrite, ray_executor)
    if queue:
        print_lines(queue.write_csv(), to_stderr=True)
    _report_summary(summary)


@add_settings_options(exclude=("answer_is", "column", "encoding", "split", "batch_size", "grader"))
def ask(
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    options: dict[str, Any],
    answer: Annotated[
        str | None, typer.Option(help="An answer to score: this model's, or any model's with --context.")
    ] = None,
    context: Annotated[list[str] | None, typer.Option(help="A retrieved passage. Repeatable.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="A multiple-choice option. Repeatable.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole record.")] = False,
) -> None:
    """Show the answer, its confidence, its low-confidence claims, and the frequency of each sampled meaning."""
    from consensus.pipeline.estimator import Estimator

    row = {"question": question, "answer": answer, "context": context, "choices": choice}
    [record] = Estimator(**options, answer_is="model").score([row])
    if record.error:
        raise ConsensusError(record.error)
    if as_json:
        print_json(encode(record.to_dict()).decode())
    else:
        print_record(record)


@add_settings_options(include=(*_GRADER_SETTINGS, "kind", "prompt_for", "column", "encoding", "split"))
def grade(
    source: InputArgument, options: dict[str, Any], output: OutputOption = None, overwrite: OverwriteOption = False
) -> None:
    """Set correct by comparing answer with answers. Existing user labels are preserved."""
    from consensus.jobs.grading_task import GradingTask
    from consensus.jobs.runner import RowSelection, run_job

    _report_summary(
        run_job(
            GradingTask(Settings.from_options(**options)), source, _require_output(output), RowSelection(), overwrite
        )
    )


def _require_output(output: Path | None) -> Path:
    if output is None:
        raise ConsensusError("--output is required, such as -o scored.jsonl")
    return output


def _parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ConsensusError(f"--shard must be I/N with I from 0 to N-1, got {text!r}")
    return int(match[1]), int(match[2])


def _report_summary(summary: JobSummary) -> None:
    print_lines(*summary.format_lines(), to_stderr=True)
    if summary.counts["failed"]:
        raise typer.Exit(EXIT_ROWS_FAILED)
