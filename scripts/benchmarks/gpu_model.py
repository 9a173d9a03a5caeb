"""Builds a Llama model with random weights whose samples have a trained model's sharpness and length.

Plain random weights give a flat distribution, so samples never share a prefix and never emit EOS. Here the embedding
and the first attention layer dominate the residual stream, which makes the logits a hash of the context at any depth.
The other layers cost what they cost in a trained model. Two dimensions of the residual stream control EOS.
"""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from consensus.inference.device import select_device, select_dtype
from scripts.benchmarks.gpu_workloads import LONG_REPLY_TRIGGER, MAX_SEQUENCE_LENGTH

_SHAPE_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"8b": (4096, 14336, 32, 32, 8), "1b": (2048, 8192, 16, 32, 8), "tiny": (256, 128, 2, 4, 2)}
"""Llama-3-8B, Llama-3.2-1B, and a model for checking the benchmark on a CPU."""
_LLAMA_VOCABULARY_SIZE = 128256
_MEAN_TOP_PROBABILITY = 0.85
"""Gives about 5 distinct samples of 10. Models of 1.7B to 7B parameters give 3 to 6.5 on TriviaQA and NQ-Open."""
_MEAN_REPLY_WORDS = 5
_EOS_WEIGHT = 1000
_EMBEDDING_STD = 100
_ATTENTION_SCORE_STD = 4
_EOS_DIMENSION, _TRIGGER_DIMENSION = 0, 1


@torch.no_grad()
def build_random_model(shape: str, tokenizer_name: str, directory: Path) -> None:
    """Save a model with one of `SHAPES` to `directory`. It generates only whole words and EOS."""
    tokenizer, device = transformers.AutoTokenizer.from_pretrained(tokenizer_name), select_device()
    config = transformers.LlamaConfig(
        **dict(zip(_SHAPE_FIELDS, SHAPES[shape], strict=True)),
        vocab_size=max(len(tokenizer), 0 if shape == "tiny" else _LLAMA_VOCABULARY_SIZE),
        max_position_embeddings=MAX_SEQUENCE_LENGTH,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # Every dimension then depends on position.
    )
    trigger_id = tokenizer.encode(LONG_REPLY_TRIGGER, add_special_tokens=False)[-1]
    word_ids = torch.tensor(
        sorted(
            token_id
            for token, token_id in tokenizer.get_vocab().items()
            if re.fullmatch("[Ġ▁][A-Za-z]{3,}", token) and token_id != trigger_id
        ),
        device=device,
    )
    torch.manual_seed(0)
    with device:
        dtype = torch.float32 if device.type == "cpu" else select_dtype(device)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    _initialize_context_hash(model)
    _initialize_output_head(model, word_ids)
    _initialize_eos_control(model, word_ids[::_MEAN_REPLY_WORDS], trigger_id)
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)


def _initialize_context_hash(model: Any) -> None:
    attention, fan_in_std = model.model.layers[0].self_attn, model.config.hidden_size**-0.5
    model.model.embed_tokens.weight.normal_(0, _EMBEDDING_STD)
    attention.q_proj.weight.normal_(0, _ATTENTION_SCORE_STD * fan_in_std)
    attention.k_proj.weight.normal_(0, fan_in_std)
    attention.v_proj.weight.normal_(0, fan_in_std)
    attention.o_proj.weight.normal_(0, 3 * _EMBEDDING_STD * fan_in_std)


def _initialize_eos_control(model: Any, final_word_ids: Tensor, trigger_id: int) -> None:
    """Make EOS follow each of `final_word_ids` and no other token, unless the context contains `trigger_id`."""
    embeddings, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
    control_dimensions, head_size = [_EOS_DIMENSION, _TRIGGER_DIMENSION], model.config.head_dim
    embeddings[:, control_dimensions] = model.lm_head.weight[:, control_dimensions] = 0
    embeddings[final_word_ids, _EOS_DIMENSION] = embeddings[trigger_id, _TRIGGER_DIMENSION] = _EMBEDDING_STD
    model.lm_head.weight[model.config.eos_token_id, _EOS_DIMENSION] = _EOS_WEIGHT
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[control_dimensions] = layer.mlp.down_proj.weight[control_dimensions] = 0
    # The first head attends uniformly, so its first output is at least 1 if the trigger is present, and otherwise 0.
    attention.q_proj.weight[:head_size] = attention.v_proj.weight[0] = attention.o_proj.weight[:, ::head_size] = 0
    attention.v_proj.weight[0, _TRIGGER_DIMENSION] = MAX_SEQUENCE_LENGTH
    attention.o_proj.weight[_EOS_DIMENSION, 0] = -_EMBEDDING_STD


def _initialize_output_head(model: Any, word_ids: Tensor) -> None:
    """Give only `word_ids` nonzero weights, scaled by bisection to reach `_MEAN_TOP_PROBABILITY`."""
    head = model.lm_head.weight
    contexts = word_ids[torch.randint(len(word_ids), (4, 192))]
    states = model.model(contexts).last_hidden_state[:, 128:].flatten(0, 1).float()
    word_weights = torch.randn(len(word_ids), head.shape[1], device=head.device) * head.shape[1] ** -0.5
    logits, low, high = states @ word_weights.T, 0.0, 64.0
    while high - low > 0.05:
        scale = (low + high) / 2
        is_too_flat = (logits * scale).softmax(1).amax(1).mean() < _MEAN_TOP_PROBABILITY
        low, high = (scale, high) if is_too_flat else (low, scale)
    head.zero_()
    head[word_ids] = (word_weights * low).to(head.dtype)
