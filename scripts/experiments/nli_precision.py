"""Compare reduced-precision NLI with float32, and its throughput with the machine's peak matmul rate.

    python -m scripts.experiments.nli_precision DATA [--rows 300]

A precision qualifies as the default if it keeps 98% of the merges, adds under 2%, and changes AUROC by under 0.003.
"""

import argparse
from pathlib import Path

import torch

from consensus import Estimator, evaluate
from consensus.core.records import Record
from consensus.core.relations import Pair
from consensus.inference.device import has_cpu_bfloat16
from consensus.inference.layers.quantization import _Int8Matmul
from consensus.text.matching.equivalence import compute_answer_key
from scripts.common import Row, measure_seconds, print_table, read_jsonl, select_split

# The fraction of --rows to take from each dataset.
DATASET_FRACTIONS = {"triviaqa_mistral-7b-instruct_k10": 1, "nq_llama2-7b-chat_k10": 0.6, "nq_gpt-3.5_k10": 0.3}
PRECISIONS = {"float32": "float32", "default": None} | ({"bfloat16": "bfloat16"} if has_cpu_bfloat16() else {})


def find_merged_pairs(records: list[Record]) -> set[tuple[str, str, str]]:
    """Return the pairs of distinct normalized texts that share a cluster."""
    return {
        (record.id, compute_answer_key(first), compute_answer_key(second))
        for record in records
        for first, first_cluster in zip(record.samples, record.clusters, strict=True)
        for second, second_cluster in zip(record.samples, record.clusters, strict=True)
        if first_cluster == second_cluster and compute_answer_key(first) < compute_answer_key(second)
    }


def compare_with_float32(records: list[Record], exact: list[Record]) -> list[object]:
    actual, expected = (evaluate(side, resamples=0).methods for side in (records, exact))
    auroc_differences = [
        f"{actual[name]['auroc'] - expected[name]['auroc']:+.4f}" for name in ("discrete_entropy", "confidence")
    ]
    return [
        len(find_merged_pairs(exact)),
        len(find_merged_pairs(exact) - find_merged_pairs(records)),
        len(find_merged_pairs(records) - find_merged_pairs(exact)),
        *auroc_differences,
    ]


def measure_throughput(estimator: Estimator, rows: list[Row]) -> list[float]:
    """Return pairs per second and GOP/s, counting only the encoder's linear layers, without padding."""
    nli = estimator.model_pool.entailment_judge
    pairs = [nli.format_pair(Pair(row["question"], row["answer"], text)) for row in rows for text in row["samples"][:3]]
    tokens = sum(
        len(nli.classifier.get_token_offsets(a)) + len(nli.classifier.get_token_offsets(b)) + 3 for a, b in pairs
    )
    elapsed = measure_seconds(lambda: nli.classifier.classify_pairs(pairs))
    return [len(pairs) / elapsed, tokens * 12 * 768 * 768 * 2 * (11 + 2 / 12) / elapsed / 1e9]


def measure_matmul_rates() -> dict[str, float]:
    """Return the GOP/s of one large matmul at each precision."""
    left, right = torch.randn(2, 2048, 2048)
    half_left, half_right, quantized = left.bfloat16(), right.bfloat16(), (left * 30).to(torch.uint8)
    product = _Int8Matmul(right.clone(), right[0], quantized)
    products = {
        "float32": lambda: left @ right,
        "bfloat16": lambda: half_left @ half_right,
        "default": lambda: product.multiply(quantized, torch.float32),
    }
    return {
        name: 2 * 2048**3 / min(measure_seconds(matmul) for _ in range(10)) / 1e9
        for name, matmul in products.items()
        if name in PRECISIONS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=300)
    arguments = parser.parse_args()
    estimators = {name: Estimator(dtype=dtype, grader="match") for name, dtype in PRECISIONS.items()}
    sets = {
        name: select_split(read_jsonl(arguments.data / "recorded" / f"{name}.jsonl"), "report")[
            -int(arguments.rows * fraction) :
        ]
        for name, fraction in DATASET_FRACTIONS.items()
    }
    table = []
    for name, rows in sets.items():
        scored = {precision: estimator.score(rows, progress=False) for precision, estimator in estimators.items()}
        exact = scored.pop("float32")
        table += [
            [name, len(rows), precision, *compare_with_float32(records, exact)] for precision, records in scored.items()
        ]
    print_table(["set", "rows", "precision", "merges", "lost", "added", "AUROC, entropy", "AUROC, default"], table)
    table = []
    for name, peak in measure_matmul_rates().items():
        pairs, useful = measure_throughput(estimators[name], next(iter(sets.values()))[:150])
        table.append([name, round(pairs), round(useful), round(peak), f"{useful / peak:.0%}"])
    print_table(["precision", "pairs a second", "useful GOP/s", "one large product", "share"], table)


if __name__ == "__main__":
    main()
