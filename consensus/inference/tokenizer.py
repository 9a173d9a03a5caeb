"""Prompt encoding and reply decoding, for backends with a local tokenizer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from jinja2 import TemplateError

from consensus.core.errors import ConsensusError, RowError
from consensus.core.records import Generation, Message
from consensus.core.requests import Labels, Prompt, Replies
from consensus.inference.special_tokens import compile_special_token_pattern
from consensus.text.reasoning_tags import get_reasoning_end_tag, is_reasoning_tag

_SPLIT_MARKER = "\ufdd0"  # A Unicode noncharacter, which does not occur in valid input.
_ZERO_WIDTH_SPACE = "\u200b"
_FINAL_CHANNEL_OPENERS = {"<|start|>assistant": "<|channel|>final<|message|>", "<|message_model|>": "<|content_text|>"}
"""Keyed by the generation prompt's suffix, for formats in which the model selects a channel: harmony, Inkling."""
_PROMPT_SUFFIX_TOKENS = 16

CHAT_TEMPLATE_KWARGS = {"add_generation_prompt": True, "enable_thinking": False}

type ChatRenderer = Callable[[Sequence[Message]], list[int]]
"""Returns a conversation's token ids, with the generation prompt. Raises `RowError` for messages that it rejects."""


def _has_chat_format(tokenizer: Any) -> bool:
    """A tokenizer without a Jinja template may render conversations in code, as DeepSeek V3.2's does in vLLM."""
    if getattr(tokenizer, "chat_template", None):
        return True
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False, **CHAT_TEMPLATE_KWARGS)
    except ValueError:
        return False
    return True


class TokenizerWrapper:
    def __init__(
        self, tokenizer: Any, chat: bool | None, context_window: int, renderer: ChatRenderer | None = None
    ) -> None:
        supports_chat = chat is not False and (renderer is not None or _has_chat_format(tokenizer))
        if chat and not supports_chat:
            raise ConsensusError("chat=True requires a chat template, and this model has none; omit --chat")
        self.chat = supports_chat
        self._tokenizer, self._renderer = tokenizer, renderer
        self._context_window, self._encoding_lock = context_window, threading.Lock()
        self._special_token_pattern = compile_special_token_pattern(tokenizer.added_tokens_decoder)
        # Reasoning tags may be special tokens, but are kept so that reasoning can be separated from the answer.
        added = tokenizer.added_tokens_decoder.items()
        self._skipped_ids = {
            token for token, added_token in added if added_token.special and not is_reasoning_tag(added_token.content)
        }
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_text = self._decode_ids(self._anchor)
        self.decode_token = cache(self._decode_token)
        self.find_stop_tokens = cache(self._find_stop_tokens)

    def encode_prompt(self, prompt: Prompt) -> list[int] | RowError:
        """Return the token ids of `prompt`. Special tokens in a message are split, so they are encoded as text."""
        return self._encode_prompts([prompt])[0]

    def _encode_prompts(self, prompts: Sequence[Prompt]) -> list[list[int] | RowError]:
        rendered = [self._render_prompt(prompt) for prompt in prompts]
        texts = [text for text in rendered if isinstance(text, str)]
        text_ids = iter(self._encode_texts(texts) if texts else ())
        encoded = [next(text_ids) if isinstance(result, str) else result for result in rendered]
        return [
            ids if isinstance(ids, RowError) else self._check_length(ids, prompt)
            for ids, prompt in zip(encoded, prompts, strict=True)
        ]

    def _render_prompt(self, prompt: Prompt) -> str | list[int] | RowError:
        """Return the prompt's text, or its token ids if the renderer tokenizes it."""
        try:
            if self.chat and self._renderer:
                return self._encode_with_renderer(self._renderer, prompt)
            messages = self._escape_messages(prompt, _SPLIT_MARKER)
            if not self.chat:
                return prompt._replace(messages=messages).to_text()
            text: str = self._tokenizer.apply_chat_template(messages, tokenize=False, **CHAT_TEMPLATE_KWARGS)
        except (TemplateError, RowError) as error:
            return RowError(f"the model's chat template rejects these messages: {error}")
        return text + _build_reply_prefix(text, prompt)

    def _check_length(self, ids: list[int], prompt: Prompt) -> list[int] | RowError:
        if len(ids) + prompt.max_tokens > self._context_window:
            return RowError(
                f"the prompt is too long: {len(ids)} tokens plus max_tokens={prompt.max_tokens} "
                f"exceed the model's context window of {self._context_window}"
            )
        return ids

    def map_encoded_prompts[T](
        self, prompts: Sequence[Prompt], function: Callable[[dict[int, list[int]]], dict[int, T]]
    ) -> list[T | RowError]:
        """Apply `function` to the encoded prompts, keyed by index. A prompt that fails to encode gets a `RowError`."""
        with self._encoding_lock:  # Interleaved threads would all finish late, with the engine idle until then.
            encoded = self._encode_prompts(prompts)
        valid_ids = {index: ids for index, ids in enumerate(encoded) if not isinstance(ids, RowError)}
        results = function(valid_ids) if valid_ids else {}
        for index, result in results.items():
            replies = [result.greedy, *result.samples] if isinstance(result, Replies) else []
            prompts[index].record_usage(
                len(valid_ids[index]), sum(len(reply.tokens or ()) + (not reply.cut_off) for reply in replies if reply)
            )
        return [ids if isinstance(ids, RowError) else results[index] for index, ids in enumerate(encoded)]

    def encode_reply(self, text: str) -> list[int]:
        """Encode `text` as a continuation of a prompt, without an EOS token."""
        parts = self._split_special_tokens(text if self.chat else f" {text}")
        return [
            token
            for part in parts.split(_SPLIT_MARKER)
            for token in self._tokenizer.encode(part, add_special_tokens=False)
        ]

    def get_stop_string(self, prompt: Prompt) -> str | None:
        return None if self.chat else prompt.stop

    def build_generation(
        self, ids: Sequence[int], logprobs: Sequence[float], stop: str | None, cut_off: bool
    ) -> Generation:
        """Decode the generated `ids`, dropping the EOS token or the tokens that hold only the `stop` string."""
        tokens = [self.decode_token(token) for token in ids]
        joined = "".join(tokens)
        if stop and stop in joined:
            excess, cut_off = len(joined) - joined.index(stop), False
            while tokens and len(tokens[-1]) <= excess:
                excess -= len(tokens.pop())
        elif not cut_off:
            tokens.pop()
        text = self._decode_ids(ids[: len(tokens)])
        if stop:
            text = text.partition(stop)[0]
        return Generation(text, tuple(tokens), tuple(logprobs[: len(tokens)]), cut_off)

    def encode_labels(self, labels: Labels) -> list[list[int]]:
        """Return the token ids of each label's spellings, with and without a leading space."""
        return [sorted(set(self._encode_spellings(spellings))) for spellings in labels]

    def _find_stop_tokens(self, stop: str) -> list[int]:
        """Return the common tokens that contain the character `stop`, or none if `stop` is longer.

        After a rarer one, generation continues, and `build_generation` drops the excess.
        """
        if len(stop) != 1:
            return []
        texts = [f"a{punctuation}{stop * count}" for punctuation in ("", *' .!?,:;)"*') for count in (1, 2)]
        tokens = {token for text in texts for token in self._tokenizer.encode(text, add_special_tokens=False)}
        return sorted(token for token in tokens if stop in self.decode_token(token))

    def _encode_spellings(self, spellings: Sequence[str]) -> Iterator[int]:
        for spelling in spellings:
            for text in (spelling, f" {spelling}"):
                for token in self._tokenizer.encode(text, add_special_tokens=False):
                    piece = self.decode_token(token).strip()
                    # T5 encodes "False" as three tokens and "True" as one, so a prefix of the first spelling counts.
                    if piece == spelling or (
                        spelling == spellings[0] and len(piece) > 2 and spelling.startswith(piece)
                    ):
                        yield token

    def _encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode `texts` in one call, which the tokenizer spreads over all cores."""
        split_texts = [text.split(_SPLIT_MARKER) for text in texts]
        encoded: list[list[int]] = self._tokenizer(
            [parts[0] for parts in split_texts], add_special_tokens=not self.chat, verbose=False
        )["input_ids"]
        for ids, parts in zip(encoded, split_texts, strict=True):
            # T5's tokenizer appends an EOS token, which must stay last.
            end = len(ids) - (not self.chat and ids[-1:] == [self._tokenizer.eos_token_id])
            ids[end:end] = [
                token for part in parts[1:] for token in self._tokenizer.encode(part, add_special_tokens=False)
            ]
        return encoded

    def _encode_with_renderer(self, renderer: ChatRenderer, prompt: Prompt) -> list[int]:
        """Encode with `renderer`. It tokenizes internally, so the separator that escapes a special token remains."""
        ids = renderer(self._escape_messages(prompt, _ZERO_WIDTH_SPACE))
        reply_prefix = _build_reply_prefix(self._tokenizer.decode(ids[-_PROMPT_SUFFIX_TOKENS:]), prompt)
        return [*ids, *self._tokenizer.encode(reply_prefix, add_special_tokens=False)]

    def _escape_messages(self, prompt: Prompt, separator: str) -> list[Message]:
        return [
            message | {"content": self._split_special_tokens(message["content"], separator)}
            for message in prompt.messages
        ]

    def _decode_token(self, token: int) -> str:
        # Decode after an anchor token, because SentencePiece strips the first token's leading space.
        return self._decode_ids([*self._anchor, token]).removeprefix(self._anchor_text)

    def _split_special_tokens(self, text: str, separator: str = _SPLIT_MARKER) -> str:
        return self._special_token_pattern.sub(lambda match: match[0][0] + separator + match[0][1:], text)

    def _decode_ids(self, ids: Sequence[int]) -> str:
        visible_ids = [token for token in ids if token not in self._skipped_ids]
        text: str = self._tokenizer.decode(visible_ids, clean_up_tokenization_spaces=False)
        return text


def _build_reply_prefix(rendered: str, prompt: Prompt) -> str:
    """Return what follows the generation prompt, so that the model answers without reasoning first."""
    openers = (opener for suffix, opener in _FINAL_CHANNEL_OPENERS.items() if rendered.endswith(suffix))
    # Some templates always open a reasoning block. Close it, or the reasoning would be parsed as the answer.
    return next(openers, get_reasoning_end_tag(rendered)) + (prompt.cue if prompt.prefill else "")
