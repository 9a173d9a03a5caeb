"""Worker that runs UQLM and LM-Polygraph over a JSON Lines protocol on stdio. It needs a separate environment:

    python -m venv peers && peers/bin/pip install uqlm==0.6.7 lm-polygraph==0.7.0 langchain-huggingface \\
        'transformers<5' msgspec

Each timing function returns elapsed seconds, excluding model loading.
"""

import asyncio
import contextlib
import json
import sys
import time
import warnings
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

Row = dict[str, Any]
vars(torch.jit).setdefault("script", lambda function: function)  # transformers 4 uses it, and torch has dropped it.
read_clock = time.perf_counter


def select_clock(name: str) -> None:
    global read_clock
    read_clock = getattr(time, name)


@cache
def load_nli_model(name: str, dtype: str) -> Any:
    """Load the NLI model with UQLM's label order and LM-Polygraph's label names."""
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=getattr(torch, dtype)).eval()
    labels = ["contradiction", "neutral", "entailment"]
    order = [model.config.label2id[label] for label in labels]
    model.config.label2id = {label.upper(): position for position, label in enumerate(labels)}
    model.classifier.register_forward_hook(lambda _module, _inputs, logits: logits[:, order].float())
    return model


@cache
def load_language_model(name: str, dtype: str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).eval()
    return model, AutoTokenizer.from_pretrained(name, padding_side="left")


@cache
def _load_uqlm_nli(name: str) -> Any:
    from uqlm.nli.nli import NLI

    return NLI(nli_model_name=name, device="cpu")


def configure_uqlm_nli(name: str, dtype: str, batch_size: int = 32) -> Any:
    nli = _load_uqlm_nli(name)
    nli.model, nli.batch_size, nli.probabilities = load_nli_model(name, dtype), batch_size, {}
    return nli


@cache
def load_consensus_classifier(name: str) -> Any:
    sys.path.append(next(str(root) for root in Path(__file__).parents if (root / "pyproject.toml").exists()))
    from consensus.inference.nli.classifier import NLIClassifier

    return NLIClassifier(name)


def predict_with_consensus(nli: Any, name: str, pairs: list[tuple[str, str]]) -> Any:
    """Predict with consensus's classifier, so that both libraries get the same probabilities, in half the time."""
    rows = [
        type(nli).predict_batch(nli, [pair])[0]  # UQLM truncates pairs that the classifier rejects.
        if isinstance(relation, Exception)
        else [relation.contradiction, 1 - relation.contradiction - relation.entailment, relation.entailment]
        for pair, relation in zip(pairs, load_consensus_classifier(name).classify_pairs(pairs), strict=True)
    ]
    return np.array(rows).reshape(-1, 3)


def compute_uqlm_scores(rows: list[Row], nli_model: str) -> dict[str, list[float]]:
    """Return UQLM's scores for these samples and models. BERTScore requires another model and is omitted."""
    from uqlm import SemanticEntropy
    from uqlm.black_box import ConsistencyScorer, CosineScorer, MatchScorer

    nli = configure_uqlm_nli(nli_model, "float32")
    nli.predict_batch = partial(predict_with_consensus, nli, nli_model)
    answers, samples = [row["answer"] for row in rows], [row["samples"] for row in rows]
    entropy = SemanticEntropy(nli=nli, use_best=False).score(
        [r["question"] for r in rows], answers, samples, None, None, False
    )
    consistency = ConsistencyScorer(nli=nli).evaluate(answers, samples)
    scores = {
        "semantic_negentropy": entropy.data["discrete_confidence_scores"],
        "noncontradiction": consistency["noncontradiction"],
        "entailment": consistency["entailment"],
        "exact_match": MatchScorer().evaluate(answers, samples),
        "cosine_sim": CosineScorer().evaluate(answers, samples),
    }
    if all(row.get("answer_logprobs") for row in rows):
        likelihood = np.exp([np.mean(row["answer_logprobs"]) for row in rows])
        scores["normalized_probability"] = likelihood
        scores["min_probability"] = np.exp([min(row["answer_logprobs"]) for row in rows])
        scores["consistency_and_confidence"] = likelihood * scores["cosine_sim"]
    return {name: np.clip(values, 0, 1).astype(float).tolist() for name, values in scores.items()}


def time_uqlm_clustering(rows: list[Row], nli_model: str, dtype: str, batch_size: int) -> float:
    from uqlm import SemanticEntropy

    scorer = SemanticEntropy(nli=configure_uqlm_nli(nli_model, dtype, batch_size))
    # UQLM clusters the answer with the samples. Pass the first sample as the answer, so that both cluster k texts.
    first_samples, other_samples = [row["samples"][0] for row in rows], [row["samples"][1:] for row in rows]
    start_time = read_clock()
    scorer.score([row["question"] for row in rows], first_samples, other_samples, show_progress_bars=False)
    return read_clock() - start_time


def time_uqlm_pipeline(
    rows: list[Row], model: str, nli_model: str, dtype: str, batch_size: int, k: int, max_tokens: int
) -> float:
    """Time UQLM. It sends one LangChain request per sample, so `batch_size` does not affect sampling."""
    from langchain_core.messages import convert_to_messages
    from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline
    from transformers import pipeline
    from uqlm import SemanticEntropy

    class LocalChat(ChatHuggingFace):
        async def _agenerate(self, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> Any:
            return self._generate(messages, stop)  # LangChain has no async path for a local model.

    network, tokenizer = load_language_model(model, dtype)
    options = {"max_new_tokens": max_tokens, "do_sample": True, "top_k": 0, "return_full_text": False}
    generator = HuggingFacePipeline(
        pipeline=pipeline("text-generation", network, tokenizer=tokenizer, **options), model_id=model
    )
    scorer = SemanticEntropy(
        llm=LocalChat(llm=generator, tokenizer=tokenizer, temperature=1.0), nli=configure_uqlm_nli(nli_model, dtype)
    )
    prompts = [convert_to_messages(row["messages"]) for row in rows]

    async def generate_and_score() -> None:
        answers = await scorer.generate_original_responses(prompts)
        samples = await scorer.generate_candidate_responses(prompts, num_responses=k)
        scorer.score([row["question"] for row in rows], answers, samples, show_progress_bars=False)

    start_time = read_clock()
    asyncio.run(generate_and_score())
    return read_clock() - start_time


def compute_polygraph_entropy(statistics: dict[str, Any], nli: Any) -> None:
    from lm_polygraph.estimators import SemanticEntropy
    from lm_polygraph.stat_calculators import SemanticClassesCalculator, SemanticMatrixCalculator

    for calculator in (SemanticMatrixCalculator(nli), SemanticClassesCalculator()):
        statistics |= calculator(statistics, [], None)
    SemanticEntropy(class_probability_estimation="sum" if "sample_log_probs" in statistics else "frequency")(statistics)


def build_polygraph_nli(name: str, dtype: str, batch_size: int) -> Any:
    """Build LM-Polygraph's NLI wrapper directly, since its loader accepts only DeBERTa v1."""
    import lm_polygraph.estimators  # noqa: F401  (a slow import, excluded from timing)

    tokenizer = cache(AutoTokenizer.from_pretrained)(name)
    return SimpleNamespace(
        deberta=load_nli_model(name, dtype), deberta_tokenizer=tokenizer, batch_size=batch_size, device="cpu"
    )


def time_polygraph_clustering(rows: list[Row], nli_model: str, dtype: str, batch_size: int) -> float:
    nli = build_polygraph_nli(nli_model, dtype, batch_size)
    start_time = read_clock()
    compute_polygraph_entropy({"sample_texts": [row["samples"] for row in rows]}, nli)
    return read_clock() - start_time


def time_polygraph_pipeline(
    rows: list[Row], model: str, nli_model: str, dtype: str, batch_size: int, k: int, max_tokens: int
) -> float:
    from lm_polygraph.stat_calculators import GreedyProbsCalculator, SamplingGenerationCalculator
    from lm_polygraph.utils.generation_parameters import GenerationParameters
    from lm_polygraph.utils.model import WhiteboxModel

    network, tokenizer = load_language_model(model, dtype)
    # Its statistics go through NumPy, which has no bfloat16.
    hook = network.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits.float())
    whitebox = WhiteboxModel(
        network, tokenizer, model, generation_parameters=GenerationParameters(top_k=0), instruct=True
    )
    nli = build_polygraph_nli(nli_model, dtype, 10 if batch_size == 1 else 100)
    greedy = GreedyProbsCalculator(output_attentions=False, output_hidden_states=False)
    start_time = read_clock()
    for start in range(0, len(rows), batch_size):
        chats, statistics = [row["messages"] for row in rows[start : start + batch_size]], {}
        for calculator in (greedy, SamplingGenerationCalculator(k)):
            statistics |= calculator(statistics, chats, whitebox, max_tokens)
        compute_polygraph_entropy(statistics, nli)
    hook.remove()
    return read_clock() - start_time


def main() -> None:
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        function, arguments = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            result = globals()[function](**arguments)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
