"""Compare AUROC and cost across score families, on one model's answers to the same questions.

    python -m scripts.experiments.cost_quality DATA OUTPUT_DIR [--model NAME] [--rows 400]
        [--only STEP,STEP] [--plot FILE.png]

Each step's records and timing are cached in OUTPUT_DIR, so that steps can run separately. A score's cost includes the
steps that it depends on, timed on 32 questions and excluding model loading.
Learned scores are trained on 1,200 other TriviaQA questions.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from matplotlib.transforms import Bbox

from consensus import Estimator, evaluate, train
from consensus.core.config import DEFAULT_MODEL
from consensus.core.records import Record
from consensus.data.record_parser import parse_records
from scripts.common import Row, load_or_score, measure_seconds, print_table, read_jsonl
from scripts.experiments.ranking import compare_aurocs

TRAINING_ROW_COUNT = 1200
TIMED_ROWS = 32
WEAK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Step(NamedTuple):
    family: str
    methods: str
    depends_on: str | None = None
    second_model: str | None = None


STEPS = {
    "greedy": Step("tokens", "normalised_probability,sequence_probability"),
    "token_entropy": Step("inside", "token_entropy"),
    "rauq": Step("inside", "rauq", "greedy"),
    "eigenscore": Step("inside", "eigenscore", "samples"),
    "p_true": Step("asked", "p_true", "greedy"),
    "verbalized": Step("asked", "verbalized", "greedy"),
    "probe": Step("learned", "probe"),
    "tuned": Step("learned", "tuned", "greedy"),
    "temperature": Step("learned", "temperature", "greedy"),
    "samples": Step("samples", "string_agreement"),
    "support": Step("samples", "weighted_support", "samples"),
    "entropy": Step("samples", "discrete_entropy,semantic_entropy", "samples"),
    "graph": Step("graph", "degree,eigenvalue_sum,eccentricity,kernel_entropy", "samples"),
    "second": Step("second model", "joint_support", None, WEAK_MODEL),
}
LABEL_POSITIONS = [
    ((6, -2), "left"),
    ((-6, -2), "right"),
    ((0, 6), "center"),
    *(((0, -y), "center") for y in (11, 20, 29)),
]
"""Candidate (offset, alignment) pairs for a point's label, in order of preference."""
TRAINED_STEPS = ("probe", "tuned", "temperature")


class Experiment:
    def __init__(self, options: argparse.Namespace) -> None:
        self.output_directory, self.model = options.output_dir, options.model
        trivia = read_jsonl(options.data / "questions" / "triviaqa.jsonl")
        self.questions = {
            "train": trivia[:TRAINING_ROW_COUNT],
            "trivia": trivia[TRAINING_ROW_COUNT : TRAINING_ROW_COUNT + options.rows],
            "nq": read_jsonl(options.data / "questions" / "nq_open.jsonl")[: options.rows],
        }

    def get_rows(self, name: str, questions: str = "trivia") -> list[Row]:
        def score_rows() -> list[Record]:
            estimator, rows = self.prepare_step(name, questions)
            return estimator.score(rows)

        return load_or_score(self.output_directory / f"{questions}-{name}.jsonl", score_rows)

    def prepare_step(self, name: str, questions: str) -> tuple[Estimator, list[Row]]:
        """Return the step's loaded estimator and its input rows."""
        step = STEPS[name]
        rows = self.get_rows(step.depends_on, questions) if step.depends_on else self.questions[questions]
        methods = self.train_score(name) if name in TRAINED_STEPS else step.methods
        estimator = Estimator(self.model, methods=methods, grader="match", second_model=step.second_model)
        estimator.load_models(estimator.validate_inputs(parse_records(rows, estimator.settings)))
        return estimator, rows

    def train_score(self, kind: str) -> Path:
        if not (self.output_directory / kind / "score.json").exists():
            print(train(self.get_rows("greedy", "train"), self.output_directory / kind, kind=kind), flush=True)
        return self.output_directory / kind

    def measure_cost(self, name: str | None) -> float:
        if name is None:
            return 0
        if not (path := self.output_directory / f"{name}.seconds").exists():
            estimator, rows = self.prepare_step(name, "trivia")
            estimator.score(rows[-1:])
            path.write_text(
                str(measure_seconds(lambda: estimator.score(rows[:TIMED_ROWS], progress=False)) / TIMED_ROWS)
            )
        return float(path.read_text()) + self.measure_cost(STEPS[name].depends_on)


def compare_scores(
    experiment: Experiment, questions: str, names: list[str], base: tuple[str, str]
) -> list[list[object]]:
    """Compare each score with `base`, a (step, method) pair, on the valid rows whose answer all steps share."""
    runs = {name: experiment.get_rows(name, questions) for name in dict.fromkeys([base[0], *names])}
    shared_indices = [
        index
        for index, rows in enumerate(zip(*runs.values(), strict=True))
        if len({row["answer"] for row in rows}) == 1 and not any(row["refused"] or row["error"] for row in rows)
    ]
    rows, lines = [runs[base[0]][index] for index in shared_indices], []
    for name in names:
        for method in STEPS[name].methods.split(","):
            scores = [runs[name][index]["confidence_by"][method] or 0 for index in shared_indices]
            n, _, auroc, difference = compare_aurocs(rows, scores, [row["confidence_by"][base[1]] for row in rows])
            ece = evaluate(confidence=scores, correct=[row["correct"] for row in rows], resamples=0).methods[
                "confidence"
            ]["ece"]
            lines.append([STEPS[name].family, method, n, auroc, difference, ece, experiment.measure_cost(name)])
    print(f"{questions}: {sum(row['correct'] for row in rows)} of {len(rows)} answers are right")
    print_table(["family", "score", "n", "AUROC", f"less {base[1]}", "ECE", "seconds a question"], lines)
    return lines


def plot_results(lines: list[list], path: Path) -> None:
    figure = Figure((7, 4.6), layout="constrained")
    axes = figure.subplots()
    for family, marker in zip(dict.fromkeys(line[0] for line in lines), "osD^vPX", strict=False):
        family_lines = [line for line in lines if line[0] == family]
        axes.plot([line[-1] for line in family_lines], [line[3] for line in family_lines], marker, label=family)
    axes.set(xscale="log", xlabel="Seconds a question", ylabel="AUROC")
    axes.margins(x=0.25)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_locator=NullLocator())
    axes.legend(loc="lower right", fontsize=8)
    figure.draw_without_rendering()
    occupied_boxes = [Bbox.from_bounds(*axes.transData.transform((line[-1], line[3])) - 3, 6, 6) for line in lines]
    for line in lines:  # Use the first label position that overlaps nothing.
        label = axes.annotate(line[1], (line[-1], line[3]), (0, 0), textcoords="offset points", fontsize=7)
        for label.xyann, alignment in LABEL_POSITIONS:
            label.set_horizontalalignment(alignment)
            if not label.get_window_extent().count_overlaps(occupied_boxes):
                break
        occupied_boxes.append(label.get_window_extent())
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--only", help="Run only these steps, each as NAME or nq:NAME.")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    experiment = Experiment(options)
    if options.only:
        for questions, _, name in (step.rpartition(":") for step in options.only.split(",")):
            experiment.get_rows(name, questions or "trivia")
        return
    lines = compare_scores(experiment, "trivia", list(STEPS), ("entropy", "discrete_entropy"))
    compare_scores(experiment, "nq", ["greedy", "p_true", "probe", "tuned"], ("p_true", "p_true"))
    if options.plot:
        plot_results(lines, options.plot)


if __name__ == "__main__":
    main()
