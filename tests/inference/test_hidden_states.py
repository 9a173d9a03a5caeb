import math

import numpy as np
import pytest
import torch
import transformers
from helpers import SMALL_MODEL

from consensus import ConsensusError, Estimator
from consensus.core.records import Record
from consensus.core.requests import Request
from consensus.data.templates import load_builtin_template
from consensus.inference.tokenizer import TokenizerWrapper

pytestmark = pytest.mark.models

QUESTIONS = ["Who wrote Pride and Prejudice?", "What is the capital of France?"]


@pytest.fixture(scope="module")
def estimator():
    return Estimator(SMALL_MODEL, cluster="exact", k=3, dtype="float32", device="cpu", max_tokens=8)


def test_captured_states_match_reference(estimator):
    engine = estimator.model_pool.backend.engine
    wrapper = TokenizerWrapper(engine.tokenizer, None, engine.context_window)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        SMALL_MODEL, dtype=torch.float32, attn_implementation="eager"
    )
    prompts = [load_builtin_template("short").render_prompt(Record(id="", question=text)) for text in QUESTIONS]
    generated = engine.generate(
        [Request(prompt, True, range(2), captures_hidden_states=True) for prompt in prompts], 1.0
    )
    forced = engine.run_teacher_forcing(
        prompts, [["Someone else", replies.greedy.text] for replies in generated], [2.0]
    )
    for prompt, replies, (_, forced_states) in zip(prompts, generated, forced, strict=True):
        prompt_ids, reply = wrapper.encode_prompt(prompt), wrapper.encode_reply(replies.greedy.text)
        with torch.no_grad():
            expected = reference(torch.tensor([prompt_ids + reply]), output_hidden_states=True, output_attentions=True)
        states = torch.stack([expected.hidden_states[layer][0, len(prompt_ids) - 1 :] for layer in (15, 20, 24)], dim=1)
        logits = expected.logits[0, len(prompt_ids) - 1 : -1]
        for captured in (replies.greedy.inner, forced_states):
            assert captured.states == pytest.approx(np.stack([states[0], states[1:].mean(0), states[-1]]), abs=5e-3)
            assert captured.entropies == pytest.approx(
                torch.distributions.Categorical(logits=logits).entropy(), abs=1e-3
            )
            assert captured.logprobs == pytest.approx(replies.greedy.logprobs, abs=1e-3)
        assert forced_states.tempered[:, 0] == pytest.approx(
            (logits / 2).log_softmax(1)[range(len(reply)), reply], abs=1e-3
        )
        attention = engine.compute_attention_weights(prompt, replies.greedy.text)
        assert attention.shape == (30, 9, len(reply) - 1)
        if len(reply) > 1:
            assert attention[7, :, 0] == pytest.approx(
                expected.attentions[7][0, :, len(prompt_ids) + 1, len(prompt_ids)], abs=1e-4
            )
    assert [sample.text for sample in generated[0].samples] == [
        sample.text for sample in engine.generate([Request(prompts[0], True, range(2))], 1.0)[0].samples
    ]


def test_scores_match_for_new_and_stored_records(estimator):
    methods = "token_entropy,eigenscore,rauq,sar"
    white_box = estimator.varied(methods=methods)
    white_box.models.compute_similarities = lambda pairs: [0.9 if a == b else 0.3 for a, b in pairs]
    new_records, rescored_records = white_box.score(QUESTIONS), white_box.score(estimator.score(QUESTIONS))
    for first, second in zip(new_records, rescored_records, strict=True):
        for name in methods.split(","):
            assert 0 < first.confidence_by[name] <= 1
            assert math.isclose(first.confidence_by[name], second.confidence_by[name], rel_tol=0.02)


def test_backend_without_hidden_states_is_rejected():
    with pytest.raises(ConsensusError, match=r"transformers back ?end"):
        Estimator(backend="mock", cluster="exact", methods="token_entropy").score("Who?")
