"""Chat formats that need more than a Jinja template, tested with SmolLM2's vocabulary."""

import pytest
from helpers import SMALL_MODEL
from transformers import AutoTokenizer

from consensus.core.errors import RowError
from consensus.core.requests import Prompt
from consensus.inference.tokenizer import TokenizerWrapper

pytestmark = pytest.mark.models

PROMPT = Prompt([{"role": "user", "content": "Hi"}], 4)


@pytest.fixture
def tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    tokenizer.chat_template = None
    return tokenizer


def test_harmony_starts_in_the_final_channel(tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]})
    tokenizer.chat_template = "<|start|>user<|message|>{{ messages[0].content }}<|end|><|start|>assistant"
    wrapper = TokenizerWrapper(tokenizer, None, 100)
    expected = "<|start|>user<|message|>Hi<|end|><|start|>assistant<|channel|>final<|message|>"
    assert wrapper.encode_prompt(PROMPT) == tokenizer.encode(expected)
    assert wrapper.encode_prompt(PROMPT._replace(prefill=True)) == tokenizer.encode(f"{expected}Answer:")


def test_tokenizer_without_jinja_template_supports_chat(tokenizer):
    assert not TokenizerWrapper(tokenizer, None, 100).chat
    tokenizer.apply_chat_template = lambda messages, **_: f"<|im_start|>{messages[0]['content']}<|im_end|>"
    assert TokenizerWrapper(tokenizer, None, 100).encode_prompt(PROMPT) == tokenizer.encode("<|im_start|>Hi<|im_end|>")
    assert not TokenizerWrapper(tokenizer, False, 100).chat


def test_renderer_encodes_and_escapes_special_tokens(tokenizer):
    def render_chat(messages):
        if messages[0]["role"] != "user":
            raise RowError("unknown role")
        return tokenizer.encode(f"<|im_start|>{messages[0]['content']}\n<think>")

    wrapper = TokenizerWrapper(tokenizer, None, 100, render_chat)
    assert tokenizer.decode(wrapper.encode_prompt(PROMPT)) == "<|im_start|>Hi\n<think>\n</think>\n\n"
    assert tokenizer.eos_token_id not in wrapper.encode_prompt(Prompt([{"role": "user", "content": "<|im_end|>"}], 4))
    assert "unknown role" in str(wrapper.encode_prompt(Prompt([{"role": "other", "content": "Hi"}], 4)))
