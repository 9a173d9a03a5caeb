"""The pipelines that the GPU benchmark compares. Each computes agreement and discrete semantic entropy."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import batched, combinations
from typing import Any, NamedTuple

import torch
import transformers

from consensus import Estimator
from consensus.core.records import Record
from consensus.data.templates import load_builtin_template
from scripts.benchmarks.gpu_workloads import MAX_SEQUENCE_LENGTH, WORKLOADS, Workload
from scripts.common import Row

SAMPLE_COUNT = 10
_NLI_BATCH_SIZE = 512
_GENERATE_BATCH_TOKENS = 65536
"""Limits the KV cache of a `generate` call to 8 GB for Llama-3-8B."""


class ScoredRow(NamedTuple):
    samples: Sequence[str]
    agreement: float | None
    entropy: float | None


class ConsensusPipeline:
    def __init__(self, backend: str, model: str, nli_model: str, engine_options: dict[str, Any]) -> None:
        estimator = Estimator(
            model,
            backend=backend,
            nli_model=nli_model,
            k=SAMPLE_COUNT,
            methods=["agreement", "discrete_entropy"],
            engine=engine_options if backend == "vllm" else None,
        )
        self._estimators = {workload: estimator.varied(kind=workload.kind) for workload in WORKLOADS.values()}

    def score_rows(self, rows: list[Row], workload: Workload) -> list[ScoredRow]:
        records = self._estimators[workload].score(rows, progress=False)
        for record in records:
            if record.error:
                raise RuntimeError(f"row {record.id} failed: {record.error}")
        return [
            ScoredRow(
                record.sample_replies or record.samples,
                record.confidence_by["agreement"],
                (record.entropy or {}).get("discrete"),
            )
            for record in records
        ]


class StockPipeline:
    """What a capable user would write with stock libraries.

    It samples all rows in one call, without log-probabilities. It deduplicates each row's answers, classifies the pairs
    of all rows in length-sorted half-precision batches, and reverses only the pairs that entail.
    """

    def __init__(self, model: str, nli_model: str) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
        self._nli_tokenizer = transformers.AutoTokenizer.from_pretrained(nli_model)
        self._nli_model = transformers.AutoModelForSequenceClassification.from_pretrained(
            nli_model, dtype=torch.float16 if self._device == "cuda" else torch.float32
        ).to(self._device)

    def generate_replies(self, prompts: list[list[int]], max_tokens: int) -> list[list[str]]:
        """Return each prompt's greedy reply, followed by its samples."""
        raise NotImplementedError

    def score_rows(self, rows: list[Row], workload: Workload) -> list[ScoredRow]:
        template = load_builtin_template(workload.prompt)
        chats = [template.render_prompt(Record(id="", **row)).messages for row in rows]
        prompts = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        replies = self.generate_replies(prompts, template.max_tokens)
        # A reasoning reply without a final answer gives an empty string, as it does in consensus.
        answers = [
            [
                f"{row['question']} {(text.partition('The answer is')[2] if workload.kind == 'reasoning' else text)}"
                for text in row_replies
            ]
            for row, row_replies in zip(rows, replies, strict=True)
        ]
        forward = self._select_entailed([pair for texts in answers for pair in combinations(dict.fromkeys(texts), 2)])
        equivalent = set(self._select_entailed([(second, first) for first, second in forward]))
        scored = []
        for texts, row_replies in zip(answers, replies, strict=True):
            answer_cluster, *clusters = _assign_clusters(texts, equivalent)
            fractions = [count / SAMPLE_COUNT for count in Counter(clusters).values()]
            entropy = -sum(fraction * math.log(fraction) for fraction in fractions)
            scored.append(ScoredRow(row_replies[1:], clusters.count(answer_cluster) / SAMPLE_COUNT, entropy))
        return scored

    @torch.inference_mode()
    def _select_entailed(self, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
        if not pairs:
            return []
        pairs = sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))
        # The labels stay on the device until the end, so that tokenization overlaps with the forward passes.
        labels = [
            self._nli_model(**self._encode_pairs(batch)).logits.argmax(1)
            for batch in batched(pairs, _NLI_BATCH_SIZE, strict=False)
        ]
        names = [self._nli_model.config.id2label[label] for label in torch.cat(labels).tolist()]
        return [pair for pair, name in zip(pairs, names, strict=True) if name.lower() == "entailment"]

    def _encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> dict[str, torch.Tensor]:
        arrays = self._nli_tokenizer(list(pairs), padding=True, return_tensors="np")
        return {name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()}


class BareVLLMPipeline(StockPipeline):
    def __init__(self, model: str, nli_model: str, engine_options: dict[str, Any]) -> None:
        import vllm

        defaults = {"gpu_memory_utilization": 0.8, "max_model_len": MAX_SEQUENCE_LENGTH}
        self._engine = vllm.LLM(model, **defaults | engine_options)
        super().__init__(model, nli_model)

    def generate_replies(self, prompts: list[list[int]], max_tokens: int) -> list[list[str]]:
        from vllm import SamplingParams

        params = [
            SamplingParams(max_tokens=max_tokens, temperature=0),
            SamplingParams(max_tokens=max_tokens, n=SAMPLE_COUNT),
        ]
        outputs = self._engine.generate(
            [{"prompt_token_ids": ids} for ids in prompts for _ in params], params * len(prompts), use_tqdm=False
        )
        return [
            [completion.text for output in row_outputs for completion in output.outputs]
            for row_outputs in batched(outputs, len(params), strict=True)
        ]


class GeneratePipeline(StockPipeline):
    def __init__(self, model: str, nli_model: str, engine_options: dict[str, Any]) -> None:
        super().__init__(model, nli_model)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model).to(self._device)

    def generate_replies(self, prompts: list[list[int]], max_tokens: int) -> list[list[str]]:
        batch_size = _GENERATE_BATCH_TOKENS // (SAMPLE_COUNT * (max(map(len, prompts)) + max_tokens))
        replies = []
        for batch in batched(prompts, batch_size, strict=False):
            inputs = self._tokenizer.pad({"input_ids": list(batch)}, return_tensors="pt").to(self._device)
            answers, samples = (
                self._tokenizer.batch_decode(
                    self._model.generate(**inputs, **options, max_new_tokens=max_tokens)[
                        :, inputs.input_ids.shape[1] :
                    ],
                    skip_special_tokens=True,
                )
                for options in ({}, {"do_sample": True, "top_k": 0, "num_return_sequences": SAMPLE_COUNT})
            )
            replies += [
                [answer, *row_samples]
                for answer, row_samples in zip(answers, batched(samples, SAMPLE_COUNT, strict=True), strict=True)
            ]
        return replies


def _assign_clusters(texts: list[str], equivalent: set[tuple[str, str]]) -> list[str]:
    """Return each text's first-match representative. `equivalent` holds (later text, earlier text) pairs."""
    representatives: dict[str, str] = {}
    for text in dict.fromkeys(texts):
        representatives[text] = next((first for first in representatives.values() if (text, first) in equivalent), text)
    return [representatives[text] for text in texts]


CONTENDERS: dict[str, Callable[[str, str, dict[str, Any]], ConsensusPipeline | StockPipeline]] = {
    "tree": lambda *arguments: ConsensusPipeline("transformers", *arguments),
    "vllm": lambda *arguments: ConsensusPipeline("vllm", *arguments),
    "bare-vllm": BareVLLMPipeline,
    "generate": GeneratePipeline,
}
