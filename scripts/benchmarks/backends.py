"""Measure the overhead over vLLM or a server, by replaying the same requests on the engine directly.

python -m scripts.benchmarks.backends DATA --model NAME [--base-url URL] [--engine '{"max_model_len": 512}']
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from consensus import Estimator
from scripts.common import measure_seconds, print_table, read_jsonl


def record_engine_calls(estimator: Estimator) -> tuple[list[Any], Any]:
    """Return a list that records the backend's engine calls, and a function that replays such a list."""
    backend, calls = estimator.model_pool.backend, []
    owner, name = (backend._engine, "run_requests") if backend.name == "vllm" else (backend._client, "post")
    send = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: calls.append((args, options)) or send(*args, **options))

    def replay_calls(recorded_calls: list[Any]) -> None:
        if backend.name == "vllm":
            requests = [request for (call_requests,), _ in recorded_calls for request in call_requests]
            prompts = [{"prompt_token_ids": request.token_ids} for request in requests]
            owner.llm.generate(prompts, [request.params for request in requests], use_tqdm=False)
            return
        with ThreadPoolExecutor(estimator.settings.concurrency) as pool:
            list(pool.map(lambda call: send(*call[0], **call[1]), recorded_calls))

    return calls, replay_calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--base-url")
    parser.add_argument("--engine", type=json.loads)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    backend = {"base_url": arguments.base_url} if arguments.base_url else {"backend": "vllm"}
    estimator = Estimator(
        arguments.model, engine=arguments.engine, methods="string_agreement", cluster="exact", **backend
    )
    rows = read_jsonl(arguments.data / "questions" / "triviaqa.jsonl")[: arguments.rows]
    calls, replay_calls = record_engine_calls(estimator)
    estimator.score(rows)  # Warm the prefix cache for both measurements.
    recorded_calls = calls.copy()
    times = [
        (measure_seconds(lambda: estimator.score(rows)), measure_seconds(lambda: replay_calls(recorded_calls)))
        for _ in range(arguments.repeats)
    ]
    consensus_seconds, engine_seconds = (median(column) for column in zip(*times, strict=True))
    print_table(
        ["back end", "rows", "ours, s", "bare, s", "added"],
        [
            [
                estimator.model_pool.backend.name,
                len(rows),
                consensus_seconds,
                engine_seconds,
                f"{consensus_seconds / engine_seconds - 1:+.1%}",
            ]
        ],
    )


if __name__ == "__main__":
    main()
