"""Score batches with instant models, for `scripts.benchmarks.overhead`.

Each input line is a JSON array of rows, and each output line is the CPU time that they took, without and with the
detector's tokenizer. The module runs as a file, so that `PYTHONPATH` can select the checkout that it measures.
"""

import json
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from consensus import Estimator, Relation

_RELATIONS = [Relation(0.95, 0.01, True), Relation(0.3, 0.1, False), *[Relation(0.01, 0.9, False)] * 2]


class InstantClassifier:
    """Replaces the NLI model and its tokenizer. The second name of each member is that of release f296362."""

    precision = "instant"
    context_window = window = 512
    allows_approximation = takes_shortcuts = True

    def __init__(self, *arguments: Any) -> None:
        pass

    def classify_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[Relation]:
        return [_RELATIONS[(len(premise) + len(hypothesis)) % len(_RELATIONS)] for premise, hypothesis in pairs]

    def get_token_offsets(self, text: str) -> Sequence[int]:
        return range(0, len(text), 4)

    classify, token_starts = classify_pairs, get_token_offsets


def replace_detector_network() -> list[float]:
    """Make the detector flag one token id in a hundred. Return a list that receives the tokenizer's CPU times."""
    from tokenizers import Tokenizer

    from consensus.inference.detector.network import DetectorNetwork

    tokenizer_seconds, encode = [], Tokenizer.encode

    def compute_logits(self: Any, features: Any, answer_rows: Any) -> Any:
        return (features[0].flatten()[answer_rows, None].expand(-1, 2) % 100 == 99) * 20.0 - 10

    def encode_timed(*arguments: Any, **options: Any) -> Any:
        start_time = time.process_time()
        encoding = encode(*arguments, **options)
        tokenizer_seconds.append(time.process_time() - start_time)
        return encoding

    DetectorNetwork.forward = compute_logits  # type: ignore[method-assign]
    Tokenizer.encode = encode_timed  # type: ignore[method-assign]
    return tokenizer_seconds


def main() -> None:
    modules: dict[str, Any] = sys.modules
    modules["consensus.inference.nli.classifier"] = SimpleNamespace(
        NLIClassifier=InstantClassifier, Classifier=InstantClassifier
    )
    tokenizer_seconds = replace_detector_network() if find_spec("consensus.inference.detector") else []
    estimator = Estimator(answer_is="model", dtype="float32")
    for line in sys.stdin:
        rows = json.loads(line)
        tokenizer_seconds.clear()
        start_time = time.process_time()
        records = estimator.score(rows, progress=False)
        seconds = time.process_time() - start_time
        for record in (record for record in records if record.error):
            raise SystemExit(record.error)
        print(seconds - sum(tokenizer_seconds), seconds, flush=True)


if __name__ == "__main__":
    main()
