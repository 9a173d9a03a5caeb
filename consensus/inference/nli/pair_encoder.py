"""Tokenizes pairs of texts, and pads them into batches."""

from collections.abc import Sequence

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor

from consensus.inference.special_tokens import compile_special_token_pattern


class PairEncoder:
    def __init__(self, tokenizer: Tokenizer, pad_token_id: int, device: torch.device) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer, self._pad_token_id, self._device = tokenizer, pad_token_id, device
        self._special_token_pattern = compile_special_token_pattern(tokenizer.get_added_tokens_decoder())

    def get_token_offsets(self, text: str) -> list[int]:
        return [start for start, _ in self._tokenizer.encode(text, add_special_tokens=False).offsets]

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[Encoding]:
        return self._tokenizer.encode_batch_fast(
            [(self._escape_special_tokens(first), self._escape_special_tokens(second)) for first, second in pairs]
        )

    def collate(self, encodings: Sequence[Encoding], has_segments: bool) -> dict[str, Tensor]:
        lengths = np.array([len(encoding) for encoding in encodings])
        mask = np.arange(lengths.max()) < lengths[:, None]
        arrays = {"attention_mask": mask.astype(np.int64), "input_ids": np.full(mask.shape, self._pad_token_id)}
        arrays["input_ids"][mask] = [token for encoding in encodings for token in encoding.ids]
        if has_segments:
            arrays["token_type_ids"] = np.zeros(mask.shape, np.int64)
            arrays["token_type_ids"][mask] = [segment for encoding in encodings for segment in encoding.type_ids]
        return {name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()}

    def _escape_special_tokens(self, text: str) -> str:
        # DeBERTa-v3's vocabulary itself holds [SEP], so no tokenizer option keeps it as text; a space does.
        return self._special_token_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)
