"""Batched NLI classification, with an int8 first pass on CPUs that gain from it."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from tokenizers import Encoding
from torch import nn

from consensus.core.errors import NAN_OUTPUT_MESSAGE, RowError
from consensus.core.relations import Relation
from consensus.inference.batching import batch_by_length
from consensus.inference.device import convert_loading_errors, format_dtype, select_device, select_dtype
from consensus.inference.layers.linear import optimize_linear_layers
from consensus.inference.layers.quantization import should_use_int8
from consensus.inference.nli import int8_cascade
from consensus.inference.nli.deberta import OptimizedDeberta
from consensus.inference.nli.loading import find_label_indices, load_nli_model
from consensus.inference.nli.pair_encoder import PairEncoder
from consensus.inference.oom import retry_on_oom

Probabilities = list[float]


class NLIClassifier:
    """Builds its tokenizer and networks on first use, since rows that the grounding detector checks need neither."""

    def __init__(self, name: str, device: str | None = None, dtype: str | None = None) -> None:
        self._name, self._device = name, select_device(device)
        torch_dtype = select_dtype(self._device, dtype)
        self._model = model = load_nli_model(name, self._device, torch_dtype)
        self._entailment_index, self._contradiction_index = find_label_indices(name, model.config["id2label"])
        self.context_window = model.context_window
        self._has_segments = model.config.get("type_vocab_size", 0) > 1
        self._batch_tokens = 1024 if self._device.type == "cpu" else 32768
        self.allows_approximation = dtype is None and name in int8_cascade.VALIDATED_MODELS
        self._uses_int8 = self.allows_approximation and self._device.type == "cpu" and should_use_int8()
        self.precision = format_dtype(torch_dtype) + (" and int8" if self._uses_int8 else "")
        self.pair_count = 0

    @cached_property
    def _encoder(self) -> PairEncoder:
        with convert_loading_errors(self._name):
            return PairEncoder(self._model.load_tokenizer(), self._model.config.get("pad_token_id") or 0, self._device)

    @cached_property
    def _networks(self) -> tuple[nn.Module, nn.Module | None]:
        """The network, and its int8 copy if that is used."""
        with convert_loading_errors(self._name):
            network = self._model.stock_network or OptimizedDeberta(self._model.weights, self._model.config)
            quantized_network = None
            if self._uses_int8:
                encodings = self._encoder.encode_pairs(int8_cascade.CALIBRATION_PAIRS)
                quantized_network = int8_cascade.quantize_model(network, self._encoder.collate(encodings, True))
            optimize_linear_layers(network)
        return network, quantized_network

    def warm_up(self) -> None:
        _ = self._encoder, self._networks

    def classify_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[Relation | RowError]:
        """Classify each (premise, hypothesis). A pair longer than the context window gets an error."""
        if not pairs:
            return []
        network, quantized_network = self._networks
        encodings = self._encoder.encode_pairs(pairs)
        valid_encodings = {
            index: encoding for index, encoding in enumerate(encodings) if len(encoding) <= self.context_window
        }
        probabilities = self._compute_probabilities(quantized_network or network, valid_encodings)
        if quantized_network:
            probabilities |= self._compute_probabilities(
                network, {i: valid_encodings[i] for i, row in probabilities.items() if self._is_low_margin(row)}
            )
        self.pair_count += len(pairs)
        too_long = RowError(
            f"two answers are too long to compare in the NLI model's {self.context_window} tokens; use --kind long"
        )
        return [self._to_relation(probabilities.get(index, too_long)) for index in range(len(pairs))]

    def get_token_offsets(self, text: str) -> list[int]:
        """Return the character offset of each token of `text`."""
        return self._encoder.get_token_offsets(text)

    @torch.inference_mode()
    def _compute_probabilities(
        self, network: nn.Module, encodings: Mapping[int, Encoding]
    ) -> dict[int, Probabilities | RowError]:
        def run_batch(batch: Sequence[int]) -> list[Probabilities]:
            output = network(**self._encoder.collate([encodings[index] for index in batch], self._has_segments))
            rows: list[Probabilities] = getattr(output, "logits", output).softmax(1, dtype=torch.float32).tolist()
            return rows

        batches = batch_by_length({index: len(encoding) for index, encoding in encodings.items()}, self._batch_tokens)
        return {
            index: row for batch in batches for index, row in zip(batch, retry_on_oom(run_batch, batch), strict=True)
        }

    def _is_low_margin(self, probabilities: Probabilities | RowError) -> bool:
        if isinstance(probabilities, RowError):
            return False
        runner_up, best = sorted(probabilities)[-2:]
        return probabilities[self._entailment_index] >= runner_up and best < runner_up * int8_cascade.LOW_MARGIN_RATIO

    def _to_relation(self, probabilities: Probabilities | RowError) -> Relation | RowError:
        if isinstance(probabilities, RowError):
            return probabilities
        entailment = probabilities[self._entailment_index]
        if math.isnan(entailment):
            return RowError(NAN_OUTPUT_MESSAGE)
        contradiction = (
            1 - entailment if self._contradiction_index is None else probabilities[self._contradiction_index]
        )
        # Records store this value, and four significant digits exceed the model's precision.
        return Relation(float(f"{entailment:.4g}"), contradiction, entailment == max(probabilities))
