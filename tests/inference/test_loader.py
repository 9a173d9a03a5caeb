import weakref
from unittest.mock import Mock

import pytest
import torch
import transformers
from helpers import SMALL_MODEL, StubEntailmentJudge
from huggingface_hub.utils import are_progress_bars_disabled

from consensus import ConsensusError, Estimator
from consensus.core.config import Settings
from consensus.core.records import Record
from consensus.core.requests import Request
from consensus.data.templates import load_builtin_template
from consensus.inference.engine.llm_engine import LLMEngine
from consensus.inference.tokenizer import TokenizerWrapper

pytestmark = pytest.mark.models

T5 = "google/flan-t5-small"
OPTIONS = {"cluster": "exact", "k": 3, "max_tokens": 6, "dtype": "float32", "device": "cpu"}
QUESTIONS = ["What is the capital of France?", "Which </s> planet is largest, of all those that go round the Sun?"]


def test_loaded_model_matches_named_model_and_is_unmodified():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32).train()
    attention = model.config._attn_implementation
    estimator = Estimator(model, **OPTIONS)
    by_instance, by_name = estimator.score(QUESTIONS), Estimator(SMALL_MODEL, **OPTIONS).score(QUESTIONS)
    assert [(r.samples, r.confidence) for r in by_instance] == [(r.samples, r.confidence) for r in by_name]
    assert (by_instance[0].sampled_by, by_instance[0].meta["precision"]) == (SMALL_MODEL, {"sampling": "float32"})
    assert (model.training, model.config._attn_implementation) == (True, attention)
    assert estimator.model_pool.backend.engine.network.lm_head.weight is model.lm_head.weight
    with torch.no_grad():
        model.model.norm.weight += 0.1
    assert (
        Estimator(model, **OPTIONS).model_pool.selected_backend.revision != by_instance[0].meta["sampling"]["revision"]
    )


def test_close_frees_the_models_until_the_next_use():
    with Estimator(SMALL_MODEL, **OPTIONS | {"cluster": StubEntailmentJudge}) as estimator:
        varied, [expected] = estimator.varied(k=2), estimator.score(QUESTIONS[0])
        models = [weakref.ref(estimator.model_pool.backend.engine.network), weakref.ref(estimator.model_pool.judge)]
    assert [model() for model in models] == [None, None]
    assert varied.score(QUESTIONS[0])[0].samples == expected.samples[:2]


def test_llm_judge_shares_the_answering_model(monkeypatch):
    engine_class = Mock()
    monkeypatch.setattr("consensus.inference.engine.llm_engine.LLMEngine", engine_class)
    with Estimator(SMALL_MODEL, backend="transformers", cluster="llm") as estimator:
        assert estimator.model_pool.judge.backend is estimator.model_pool.backend
    assert engine_class.call_count == 1


def test_loading_is_silent_and_restores_logging_settings(capfd):
    def get_settings():
        return transformers.logging.get_verbosity(), are_progress_bars_disabled()

    expected = get_settings()
    LLMEngine(Settings.from_options(model=SMALL_MODEL, device="cpu", dtype="float32"))
    assert (capfd.readouterr().err, get_settings()) == ("", expected)
    assert transformers.logging.set_tqdm_hook(None) is None


def test_non_generative_model_is_rejected():
    with pytest.raises(ConsensusError, match="got Linear"):
        Estimator(torch.nn.Linear(1, 1), cluster="exact").score("Who?")
    with pytest.raises(ConsensusError, match="already loaded"):
        Estimator(SMALL_MODEL, tokenizer=object())


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_seq2seq_matches_reference_on_random_weights(device, monkeypatch):
    torch.manual_seed(0)
    reference = (
        transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.from_pretrained(T5)).to(device).eval()
    )
    engine, generated_ids = LLMEngine(Settings.from_options(model=reference)), []
    wrapper, build_generation = (
        TokenizerWrapper(engine.tokenizer, None, engine.context_window),
        TokenizerWrapper.build_generation,
    )
    monkeypatch.setattr(
        TokenizerWrapper,
        "build_generation",
        lambda self, ids, *rest: generated_ids.append(ids) or build_generation(self, ids, *rest),
    )
    prompts = [
        load_builtin_template("short").render_prompt(Record(id="", question=text))._replace(max_tokens=5)
        for text in QUESTIONS
    ]
    replies = engine.generate([Request(prompt, True, range(3), 7) for prompt in prompts], 3.0)
    by_tokens = {tuple(map(wrapper.decode_token, ids)): ids for ids in generated_ids}
    for prompt, prompt_replies in zip(prompts, replies, strict=True):
        encoded = wrapper.encode_prompt(prompt)
        assert encoded.index(reference.config.eos_token_id) == len(encoded) - 1
        for reply in (prompt_replies.greedy, *prompt_replies.samples):
            ids = by_tokens[reply.tokens]
            logits = reference(
                torch.tensor([encoded], device=device), labels=torch.tensor([ids], device=device)
            ).logits[0]
            assert reply.logprobs == pytest.approx(logits.log_softmax(1)[range(len(ids)), ids].tolist(), abs=2e-3)


def test_flan_t5_generates_and_scores_labels():
    estimator = Estimator(T5, **OPTIONS, methods="all")
    free_form, multiple_choice = estimator.score(
        [
            {"question": "What colour is the door?", "context": "The door is green."},
            {"question": "Which is an animal?", "choices": ["a table", "a dog"]},
        ]
    )
    assert (free_form.answer.lower(), len(multiple_choice.choice_probs)) == ("green", 2)
    wrapper = TokenizerWrapper(transformers.AutoTokenizer.from_pretrained(T5), None, 512)
    assert [wrapper.decode_token(ids[0]).strip() for ids in wrapper.encode_labels([["True"], ["False"]])] == [
        "True",
        "Fal",
    ]
