"""The `evaluate`, `calibrate` and `monitor` commands, which read scores and load no model."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from consensus.cli.options import parse_key_value_pairs
from consensus.cli.output import print_lines
from consensus.core.errors import ConsensusError

EXIT_CHECK_FAILED = 1

LabelsOption = Annotated[str | None, typer.Option(metavar="FILE", help="A file with id and correct, joined on id.")]
ColumnsOption = Annotated[
    list[str] | None, typer.Option(metavar="FIELD=HEADER", help="Such as confidence=prob or correct=ok.")
]
ScoresOption = Annotated[list[str] | None, typer.Option("--score", help="A column of custom scores, in any range.")]
LowerIsSurerOption = Annotated[
    list[str] | None, typer.Option(metavar="SCORE", help="A score where lower is more confident.")
]
EncodingOption = Annotated[str | None, typer.Option(help="Text encoding, such as cp1252. Default: detected.")]
SplitOption = Annotated[str | None, typer.Option(help="The split of a data set or directory, such as test or all.")]
GroupByOption = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="Group by category, numeric quantile or date.")
]
PeriodOption = Annotated[
    Literal["day", "week", "month"] | None, typer.Option(help="Date bucket. Default: by date range.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SeedOption = Annotated[int, typer.Option(min=0, help="Random seed for resampling and splits.")]


def evaluate(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Records, a table of confidences, or logits.")],
    by: GroupByOption = None,
    period: PeriodOption = None,
    bins: Annotated[int, typer.Option(help="Bins for ECE and the reliability diagram.")] = 10,
    risk: Annotated[float, typer.Option(help="The risk at which coverage is reported.")] = 0.1,
    coverage: Annotated[float, typer.Option(help="The coverage at which risk is reported.")] = 0.8,
    max_rejection: Annotated[float, typer.Option(help="Maximum rejection rate for the PRR.")] = 1.0,
    quality: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A column of answer quality scores, or token_f1.")
    ] = None,
    resamples: Annotated[int, typer.Option(help="Bootstrap resamples; 0 for no intervals.")] = 1000,
    labels: LabelsOption = None,
    column: ColumnsOption = None,
    encoding: EncodingOption = None,
    split: SplitOption = None,
    scores: ScoresOption = None,
    lower_is_surer: LowerIsSurerOption = None,
    seed: SeedOption = 0,
    sentences: Annotated[
        bool | None, typer.Option(help="Evaluate long answers per sentence. Default: if sentences have labels.")
    ] = None,
    by_k: Annotated[bool, typer.Option("--by-k", help="Report metrics for smaller sample counts.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Print every metric.")] = False,
    as_json: JsonOption = False,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a table as .csv, .md or .tex. Seeds are averaged.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="A metric for --table, such as calibrated_ece. Repeatable. Default: auroc.")
    ] = None,
    curve: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write the risk-coverage curves.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a self-contained report.")] = None,
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the figures as PDF, SVG and PNG.")] = None,
    fail_under: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC=VALUE", help="Exit with status 1 if the metric is lower, such as auroc=0.8."),
    ] = None,
    fail_over: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC=VALUE", help="Exit with status 1 if the metric is higher, such as ece=0.05."),
    ] = None,
) -> None:
    """Compute discrimination and calibration metrics for every score in the files."""
    options = _to_api_arguments(
        locals(), "files", "full", "as_json", "table", "metric", "curve", "report", "figures", "fail_under", "fail_over"
    )
    from consensus import api
    from consensus.evaluation.export import TABLE_SUFFIXES, validate_suffix
    from consensus.evaluation.gate import MetricLimit
    from consensus.evaluation.results import validate_metric_name

    limits = [MetricLimit.parse(text, is_minimum=True) for text in fail_under or ()]
    limits += [MetricLimit.parse(text, is_minimum=False) for text in fail_over or ()]
    metrics = [validate_metric_name(name) for name in metric or ()]
    if metrics and not table:
        raise ConsensusError("--metric requires --table, whose columns it selects; use --full to print every metric")
    for output, suffixes in ((report, (".html", ".htm")), (table, TABLE_SUFFIXES), (curve, (".csv",))):
        if output:
            validate_suffix(output, suffixes)
            if output.exists() and any(
                Path(input_path).exists() and output.samefile(input_path)
                for input_path in [*files, labels]
                if input_path
            ):
                raise ConsensusError(f"output path {output} is an input file; use a different path")
    evaluation = api.evaluate(*files, **options)
    print_lines(json.dumps(evaluation.to_dict(), indent=1) if as_json else evaluation.table(full))
    if table:
        evaluation.save_table(table, *metrics)
    if curve:
        evaluation.save_curve(curve)
    if report or figures:
        from consensus.report import save_figures, write_report

        if report:
            write_report(evaluation, report)
        if figures:
            save_figures(evaluation, figures)
    if violations := [f"failed: {violation}" for limit in limits for violation in limit.find_violations(evaluation)]:
        print_lines(*violations, to_stderr=True)
        raise typer.Exit(EXIT_CHECK_FAILED)


def calibrate(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Labeled records, confidences, or logits.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="POLICY", help="The policy to write, as JSON.")],
    method: Annotated[str | None, typer.Option(help="The score to use. Default: the source of confidence.")] = None,
    calibrator: Annotated[
        str | None, typer.Option(help="temperature, platt, isotonic or combination. Default: by cross-validation.")
    ] = None,
    objective: Annotated[Literal["log_loss", "ece"], typer.Option(help="Loss for temperature scaling.")] = "log_loss",
    max_risk: Annotated[
        list[str] | None,
        typer.Option(metavar="[GROUP=]R", help="Guaranteed maximum error rate among answers. Repeatable."),
    ] = None,
    delta: Annotated[float, typer.Option(help="The probability that the guarantee fails.")] = 0.05,
    error_cost: Annotated[float | None, typer.Option(help="The cost of a wrong answer.")] = None,
    deferral_cost: Annotated[float | None, typer.Option(help="The cost of abstaining.")] = None,
    coverage: Annotated[float | None, typer.Option(help="Answer this fraction of the questions.")] = None,
    threshold: Annotated[float | None, typer.Option(help="Answer at or above this raw score.")] = None,
    agree: Annotated[str | None, typer.Option(metavar="M/K", help="Answer when M of K samples agree.")] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Fit one threshold per group.")] = None,
    early_stop: Annotated[bool, typer.Option("--early-stop", help="Stop sampling once the decision is clear.")] = False,
    bins: Annotated[int, typer.Option(help="Bins for the reported ECE.")] = 15,
    labels: LabelsOption = None,
    column: ColumnsOption = None,
    encoding: EncodingOption = None,
    split: SplitOption = None,
    scores: ScoresOption = None,
    lower_is_surer: LowerIsSurerOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Fit a calibrated confidence and an abstention threshold, and write them as a policy."""
    options = _to_api_arguments(locals(), "file", "output", "as_json")
    options["max_risk"] = _parse_risk_limits(max_risk)
    from consensus import api
    from consensus.policy.policy import Policy

    if output.exists():
        try:
            Policy.load(output)
        except ConsensusError:
            raise ConsensusError(f"--output {output} exists and is not a policy; use a different path") from None
    policy = api.calibrate(file, **options)
    policy.save(output)
    print_lines(json.dumps(policy.to_dict(), indent=1) if as_json else policy)


def monitor(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Scored rows; labels are optional.")],
    policy: Annotated[Path, typer.Option(help="The policy to check the rows against.")],
    by: GroupByOption = None,
    period: PeriodOption = None,
    alpha: Annotated[float, typer.Option(help="False alarm rate over all groups and periods.")] = 0.05,
    labels: LabelsOption = None,
    column: ColumnsOption = None,
    encoding: EncodingOption = None,
    split: SplitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check coverage, realized risk and drift against a policy. Exits with status 1 on an alarm."""
    options = _to_api_arguments(locals(), "file", "as_json")
    from consensus import api

    monitoring_result = api.monitor(file, **options)
    print_lines(json.dumps(monitoring_result.to_dict(), indent=1) if as_json else monitoring_result)
    if monitoring_result.alarms:
        raise typer.Exit(EXIT_CHECK_FAILED)


def _parse_risk_limits(texts: list[str] | None) -> dict[str, float] | None:
    from consensus.data.cells import parse_float
    from consensus.policy.config import DEFAULT_GROUP_KEY

    parts = (text.rpartition("=") for text in texts or ())
    return {group or DEFAULT_GROUP_KEY: parse_float(limit, "max_risk") for group, _, limit in parts} or None


def _to_api_arguments(arguments: dict[str, Any], *excluded_names: str) -> dict[str, Any]:
    """Return `arguments` except `names`, as keyword arguments for the API function of the same name."""
    return {name: value for name, value in arguments.items() if name not in excluded_names} | {
        "column": parse_key_value_pairs(arguments["column"])
    }
