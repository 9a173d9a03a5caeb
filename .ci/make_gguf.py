"""Convert a SmolLM2 model to GGUF for llama.cpp. Usage: make_gguf.py MODEL OUT.gguf"""

import json
import sys

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def interleave_rope_halves(weight: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Permute a projection from the half-split RoPE layout of transformers to the interleaved one of llama.cpp."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def main(model_name: str, output_path: str) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_name), AutoTokenizer.from_pretrained(model_name)
    config, writer = model.config, gguf.GGUFWriter(output_path, "llama")
    hyperparameters = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
    }
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    special_tokens = tokenizer.added_tokens_decoder
    vocabulary = {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": [
            gguf.TokenType.CONTROL if n in special_tokens else gguf.TokenType.NORMAL for n in range(len(tokens))
        ],
        "token_merges": [
            " ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        ],
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }
    for field, value in (hyperparameters | vocabulary).items():
        getattr(writer, f"add_{field}")(value)
    tensor_name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for parameter_name, weight in model.named_parameters():
        rotated = (
            interleave_rope_halves(weight, config.head_dim)
            if "q_proj" in parameter_name or "k_proj" in parameter_name
            else weight
        )
        stored = rotated.detach().float()  # The generic CPU build is much slower in half precision.
        writer.add_tensor(tensor_name_map.get_name(parameter_name, try_suffixes=[".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
