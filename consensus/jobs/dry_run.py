"""Previews a job's column mapping, prompt and cost without loading a model or writing files."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from consensus.core.errors import RowError, format_count
from consensus.jobs.dataset import IndexedRecord
from consensus.jobs.executor import Task
from consensus.jobs.runner import RowSelection, open_dataset
from consensus.pipeline.estimator import Estimator
from consensus.pipeline.planner import Planner
from consensus.scores.evidence import Requirement

_CHARACTERS_PER_TOKEN = 4


def describe_job(task: Task, path: str | Path, selection: RowSelection) -> str:
    dataset = open_dataset(path, task)
    selected_mask = selection.build_mask(len(dataset), task.settings.seed)
    task.validate_inputs(dataset.scan_records(selected_mask))
    fields = dataset.layout.field_by_header
    lines = ["Columns:", *(f"  {header} -> {fields.get(header, '(passed through)')}" for header in dataset.headers)]
    if isinstance(task, Estimator):
        lines += _estimate_cost(task.planner, task.settings.k, dataset.read_records(selected_mask))
    return "\n".join(lines)


def _estimate_cost(planner: Planner, k: int, rows: Iterable[IndexedRecord]) -> list[str]:
    first_prompt, first_error, counts = None, None, Counter[str]()
    for _, (_, line), input_record in rows:
        record = planner.invalidate_stale_fields(input_record)
        needs_generation = not record.error and planner.needs_generation(record)
        prompt = planner.generation_stage.get_template(record).render_prompt(record) if needs_generation else None
        counts["rows"] += 1
        if record.error or isinstance(prompt, RowError):
            first_error = first_error or f"line {line}: {record.error or prompt}"
            counts["unusable"] += 1
            continue
        plan = planner.scoring_stage.plan_scores(
            record, planner.scoring_stage.get_available_inputs(record, needs_generation)
        )
        counts["requests"] += sum(Requirement.MODEL in method.requirements for method in plan.model_methods)
        if prompt:
            needs_greedy, needs_samples = record.answer is None, planner.scoring_stage.selection.needs_samples
            first_prompt = first_prompt or prompt
            counts.update(sampled=1, requests=needs_greedy + needs_samples, characters=len(prompt.to_text()))
            counts["reply tokens"] += (needs_greedy + k * needs_samples) * prompt.max_tokens
    lines = (
        ["", "The first prompt:", *(f"  [{m['role']}] {m['content']}" for m in first_prompt.messages)]
        if first_prompt
        else []
    )
    row_count, request_count = format_count(counts["rows"]), format_count(counts["requests"], "request")
    if counts["sampled"]:
        lines += [
            "",
            f"{row_count}, of which {counts['sampled']:,} need sampling, in {request_count}.",
            f"Sampling reads about {counts['characters'] // _CHARACTERS_PER_TOKEN:,} prompt tokens, counting each "
            f"prompt once, and writes at most {counts['reply tokens']:,}.",
        ]
    else:
        lines += ["", f"{row_count}, with {request_count} to a language model."]
    return lines + [f"{counts['unusable']:,} rows cannot be used. The first: {first_error}"] * bool(first_error)
