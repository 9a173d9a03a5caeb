"""Benchmark typical workloads: RAG answers, long answers, long prompts, other architectures, and `ask`.

    python -m scripts.benchmarks.workloads DATA [--only rag long prompts models ask]

The NLI baseline is the default model in float32 with one pair per call, extrapolated from a subset of the pairs.
The architectures have random weights, at about the default model's size, and replies of about five tokens.
"""

import argparse
import random
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from consensus import Estimator
from consensus.core.config import Settings
from consensus.inference.device import select_device, select_dtype
from consensus.inference.engine.cached_runner import CachedRunner
from consensus.inference.engine.llm_engine import LLMEngine
from scripts.benchmarks.baselines import DEFAULTS, build_requests
from scripts.benchmarks.methods import load_rows
from scripts.common import Row, measure_seconds, print_table, read_jsonl

BASELINE_PAIR_COUNT, RAG_ROW_COUNT = 24, 3
MODERNBERT_LARGE = {"hidden_size": 1024, "intermediate_size": 2624, "num_hidden_layers": 28, "num_attention_heads": 16}
SIZES = {"vocab_size": 49152, "hidden_size": 1024, "intermediate_size": 2560, "num_hidden_layers": 16}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0}
ARCHITECTURES = {
    "gemma3_text": {"head_dim": 128, "sliding_window": 128},
    "deepseek_v3": {"num_key_value_heads": 8, "kv_lora_rank": 256, "q_lora_rank": 384, "first_k_dense_replace": 16},
    "qwen3_5_text": {"head_dim": 128, "linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "llama4_text": {"moe_layers": [], "intermediate_size_mlp": 2560},
}
IMPORTS = "from transformers import AutoTokenizer, DebertaV2ForSequenceClassification, LlamaForCausalLM"


def time_baseline_nli(pairs: Sequence[tuple[str, str]], **options: Any) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULTS.nli_model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DEFAULTS.nli_model, dtype=torch.float32)
    subset = pairs[:: len(pairs) // BASELINE_PAIR_COUNT]
    with torch.no_grad():
        elapsed = measure_seconds(
            lambda: [model(**tokenizer(*pair, **options, return_tensors="pt")) for pair in subset]
        )
    return elapsed * len(pairs) / len(subset)


def format_comparison(name: str, count: int, consensus_seconds: float, baseline_seconds: float) -> list[object]:
    return [
        name,
        count,
        consensus_seconds / count,
        baseline_seconds / count,
        f"{baseline_seconds / consensus_seconds:.1f}x",
    ]


def benchmark_rag(data: Path) -> list[list[object]]:
    """The baseline is ModernBERT-large's architecture with random weights, the cost of LettuceDetect-large."""
    estimator, table = Estimator(), []
    tokenizer = transformers.AutoTokenizer.from_pretrained("answerdotai/ModernBERT-base")
    baseline = transformers.ModernBertForTokenClassification(transformers.ModernBertConfig(**MODERNBERT_LARGE)).eval()

    @torch.no_grad()
    def classify_tokens(rows: list[Row]) -> None:
        for row in rows:
            baseline(**tokenizer(f"{row['question']} {row['context']}", row["answer"], return_tensors="pt"))

    for name in ("ragtruth_qa", "ragtruth_summary", "ragtruth_data2txt"):
        warm_up, *rows = random.Random(0).sample(read_jsonl(data / "grounded" / f"{name}.jsonl"), RAG_ROW_COUNT + 1)
        estimator.score([warm_up])
        seconds = measure_seconds(partial(estimator.score, rows, progress=False))
        baseline_seconds = measure_seconds(partial(classify_tokens, rows))
        table.append(format_comparison(f"{name}, against ModernBERT-large", len(rows), seconds, baseline_seconds))
    return table


def benchmark_long_answers(data: Path) -> list[list[object]]:
    estimator, (warm_up, *rows) = Estimator(kind="long"), read_jsonl(data / "recorded" / "wikibio.jsonl")[-13:]
    estimator.score([warm_up])
    consensus_seconds = measure_seconds(lambda: estimator.score(rows, progress=False))
    pairs = [(sentence, sample) for row in rows for sentence in row["sentences"] for sample in row["samples"]]
    return [
        format_comparison(
            "WikiBio, against SelfCheckGPT's NLI",
            len(rows),
            consensus_seconds,
            time_baseline_nli(pairs, truncation=True),
        )
    ]


def benchmark_long_prompts(data: Path) -> list[list[object]]:
    """Compare batched with row-by-row scoring. Only the few-shot examples are in the prefix cache."""
    estimator, (other, *rows) = Estimator(), load_rows(data, "long contexts")[9:13]
    other = other | {"context": other["context"][:200]}
    sampler, passes = estimator.model_pool.backend.engine, []
    read_prompts = sampler._runner._prefill_chunks

    def time_prefill(*arguments: Any) -> Any:
        spans = [
            (int(bank.cached_lengths.sum()), int(bank.prompt_lengths.sum())) for bank in sampler._runner._cache_groups
        ]
        logits = []
        passes.append((spans, measure_seconds(lambda: logits.append(read_prompts(*arguments)))))
        return logits[0]

    estimator.score([other])
    sequential_seconds = sum(measure_seconds(partial(estimator.score, [row])) for row in rows)
    sampler._runner._prefix_cache.clear()
    estimator.model_pool.entailment_judge.clear_cache()
    estimator.score([other])
    sampler._runner._prefill_chunks = time_prefill
    batched_seconds = measure_seconds(lambda: estimator.score(rows))

    config, dtype = sampler.network.config, sampler.network.dtype
    width, shared = config.hidden_size, config.num_key_value_heads * config.head_dim
    linear = 2 * width * (2 * width + 2 * shared + 3 * config.intermediate_size)
    spans = [span for pass_spans, _ in passes for span in pass_spans]
    operation_count = config.num_hidden_layers * sum(linear * (b - a) + 2 * width * (b * b - a * a) for a, b in spans)
    matrix = torch.randn(2048, 2048, dtype=dtype)
    peak = 2 * 2048**3 / min(measure_seconds(lambda: matrix @ matrix) for _ in range(10))
    utilization = operation_count / sum(elapsed for _, elapsed in passes) / peak
    tokens = sum(b - a for a, b in spans) // len(rows)
    print(f"Prompts of {tokens} tokens are read at {utilization:.0%} of {peak / 1e9:.0f} billion operations a second.")
    return [format_comparison("twelve passages, against one alone", len(rows), batched_seconds, sequential_seconds)]


def benchmark_architecture(data: Path, family: str) -> list[object]:
    device, config = select_device(), transformers.AutoConfig.for_model(family, **SIZES | ARCHITECTURES[family])
    with device:
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=select_dtype(device)).eval()
    sampler = LLMEngine(
        Settings.from_options(model=network, tokenizer=transformers.AutoTokenizer.from_pretrained(DEFAULTS.model))
    )
    sampler._eos_ids = set(range(2, config.vocab_size, 5))
    requests, baseline_count = build_requests(read_jsonl(data / "questions" / "nq_open.jsonl")[:32]), 4
    consensus_seconds = measure_seconds(lambda: sampler.generate(requests, 1.0))
    sampler._runner = CachedRunner(network)
    baseline_seconds = measure_seconds(
        lambda: [sampler.generate([request], 1.0) for request in requests[:baseline_count]]
    )
    return format_comparison(
        f"{family}, against a question at a time",
        len(requests),
        consensus_seconds,
        baseline_seconds / baseline_count * len(requests),
    )


def benchmark_ask(_: Path) -> list[list[object]]:
    consensus_seconds, baseline_seconds = (
        measure_seconds(partial(subprocess.run, [sys.executable, *arguments], capture_output=True, check=True), 3)
        for arguments in (["-m", "consensus", "ask", "Who painted Guernica?"], ["-c", IMPORTS])
    )
    return [format_comparison("ask, against importing transformers' classes", 1, consensus_seconds, baseline_seconds)]


WORKLOADS = {
    "rag": benchmark_rag,
    "long": benchmark_long_answers,
    "prompts": benchmark_long_prompts,
    "models": lambda data: [benchmark_architecture(data, family) for family in ARCHITECTURES],
    "ask": benchmark_ask,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    arguments = parser.parse_args()
    for name in arguments.only:
        print_table(["work", "rows", "our seconds a row", "theirs", "we are"], WORKLOADS[name](arguments.data))


if __name__ == "__main__":
    main()
