"""The grounding detector, on a tiny DeBERTa with random weights."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_cli_error, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import DebertaV2Config, DebertaV2ForSequenceClassification, PreTrainedTokenizerFast

from consensus import ConsensusError, Estimator, train
from consensus.core.records import Record
from consensus.inference.detector import training
from consensus.inference.detector.encoding import MAX_ANSWER_TOKENS, GroundingInput, WindowEncoder
from consensus.inference.detector.features import NumberOrigin, classify_numbers, compute_match_lengths
from consensus.inference.detector.model import TokenLogits, load_detector
from consensus.semantics.claims.detection import detect_support
from consensus.semantics.claims.grounding import ClaimSupport
from consensus.semantics.claims.value_formats import align_value_formats
from consensus.text.extraction.claims import extract_claims
from consensus.training import grounding

SPECIAL_TOKENS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]"]
WORDS = ["The", "fee", "is", "euros", "Filler", "text", "Header", ".", *map(str, range(100))]


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base_model")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIAL_TOKENS + WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(directory)
    labels = {"entailment": 0, "neutral": 1, "contradiction": 2}
    config = DebertaV2Config(
        vocab_size=200,
        hidden_size=32,
        pooler_hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        relative_attention=True,
        position_biased_input=False,
        position_buckets=256,
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        pos_att_type=["p2c", "c2p"],
        label2id=labels,
        id2label=dict(enumerate(labels)),
    )
    torch.manual_seed(0)
    DebertaV2ForSequenceClassification(config).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def encoder(base_model):
    return WindowEncoder(f"{base_model}/tokenizer.json")


def build_rows(count):
    rng, rows = random.Random(0), []
    for index in range(count):
        fee, wrong_fee = rng.sample(range(10, 100), 2)
        row = {"question": "Fee?", "context": f"The fee is {fee} euros."}
        rows.append(row | {"answer": f"The fee is {wrong_fee if index % 2 else fee} euros."})
        rows[-1]["spans"] = [[11, 13]] if index % 2 else []
    return rows


def decode_tokens(window):
    return [(SPECIAL_TOKENS + WORDS)[token] for token in window.features[0]]


def test_untrained_network_matches_transformers_beyond_512_tokens(base_model):
    encoder, network = load_detector(base_model, 4, None, torch.device("cpu"), torch.float32)
    contexts = [" ".join(random.Random(0).choices(WORDS, k=length)) for length in (700, 9)]
    batch = network.collate([encoder.encode(GroundingInput("", [text], "The fee is 3"))[0] for text in contexts])
    outputs, ids = [], batch.features[0]
    network.layers[-1].register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    network(*batch)
    reference = DebertaV2ForSequenceClassification.from_pretrained(base_model).deberta(ids, (ids != 0).long())[0]
    torch.testing.assert_close(outputs[0], reference.flatten(0, 1)[batch.answer_rows], atol=1e-4, rtol=0)


def test_merging_adapter_preserves_logits(base_model):
    encoder, network = load_detector(base_model, 4, None, torch.device("cpu"), torch.float32)
    for parameter in network.get_adapter().values():
        parameter.data.normal_(0, 0.1)
    batch = network.collate(encoder.encode(GroundingInput("", ["The fee is 2"], "The fee is 3")))
    unmerged = network(*batch)
    network.merge_adapter()
    torch.testing.assert_close(network(*batch), unmerged, atol=1e-4, rtol=0)


@given(st.lists(st.sampled_from([*WORDS[:12], "\n", "[SEP]"]), min_size=1, max_size=40), st.integers(1, 40))
def test_windows_cover_each_answer_token_once(encoder, words, repeat_count):
    answer = " ".join(words * repeat_count)
    windows = encoder.encode(GroundingInput("Fee?", ["The [SEP] fee"], answer))
    assert "".join(answer[start:end] for window in windows for start, end in window.offsets) == "".join(answer.split())
    assert all(len(window.offsets) <= MAX_ANSWER_TOKENS for window in windows)
    assert all(decode_tokens(window).count("[SEP]") == 2 for window in windows)


def test_long_context_keeps_relevant_chunk_and_its_header(encoder):
    filler = "Filler text. " * 200
    passages = [filler] * 5 + [f"Header\n{filler} The fee is 42 euros. {filler}"] + [filler] * 5
    [window] = encoder.encode(GroundingInput("", passages, "The fee is 43 euros."), context_tokens=150)
    assert {"Header", "42"} <= set(decode_tokens(window))
    assert window.features.shape[1] <= 150 + 9


def test_match_lengths_are_longest_shared_ngrams():
    left, correct_record = compute_match_lengths(np.array([1, 2, 3, 9, 5]), np.array([5, 7, 1, 2, 3]))
    assert (left.tolist(), correct_record.tolist()) == ([3, 3, 3, 0, 1], [1, 0, 3, 3, 3])


@pytest.mark.parametrize(
    ("answer", "origin"),
    [
        ("1200.00", NumberOrigin.STATED),
        ("14,99", NumberOrigin.STATED),
        ("14.99 each, so 44.97", NumberOrigin.DERIVED_IN_ANSWER),
        ("1,214.99", NumberOrigin.DERIVED_FROM_CONTEXT),
        ("14.99 each, so 45.97", NumberOrigin.UNKNOWN),
    ],
)
def test_number_origin(answer, origin):
    assert list(classify_numbers("It costs 1,200 plus 14.99.", "And 3 of them?", answer))[-1][2] == origin


class KeywordDetector:
    """Flags the words in capitals."""

    def predict(self, items):
        results = []
        for item in items:
            words = item.answer.split(" ")
            ends = np.cumsum([len(word) + 1 for word in words]) - 1
            offsets = np.column_stack([ends - [len(word) for word in words], ends])
            logits = np.array([3.0 if word.isupper() else -3.0 for word in words])
            results.append(TokenLogits(offsets, logits, logits))
        return results


def test_flagged_tokens_become_spans_and_unlisted_claims():
    answer = "<think>SKIPPED</think> The fee is low. It is DUE TODAY in cash. Can you call ACME now?"
    record = Record(id="1", question="Fee?", context="The fee is low.", answer=answer)
    assert len(extract_claims(answer)) == 2
    [supports] = detect_support(KeywordDetector(), [record], [extract_claims(answer)])
    assert [[answer[start:end] for start, end in s.spans] for s in supports] == [[], ["DUE TODAY"], ["ACME"]]
    assert [support.probability > 0.5 for support in supports] == [True, False, False]


@pytest.mark.parametrize(
    ("passage", "answer", "expected"),
    [
        ("The parcel ships on 2031-03-04.", "The parcel ships on March 4, 2031.", "2031-03-04 (March 4, 2031)."),
        ("The parcel weighs 1500 g.", "The parcel weighs 1.5 kg.", "1500 g (1.5 kg)."),
        ("The parcel ships on 2031-03-04.", "The parcel ships on April 3, 2031.", "on 2031-03-04."),
        ("The parcel weighs 15 g.", "The parcel weighs 15 kg.", "weighs 15 g."),
    ],
)
def test_equal_values_get_format_of_answer(passage, answer, expected):
    support = ClaimSupport(extract_claims(answer)[0], 0.1, True, [[0, len(answer)]])
    assert align_value_formats((passage,), "", [support])[0].endswith(expected)


def test_trained_detector_marks_wrong_value(run_cli, base_model, monkeypatch):
    monkeypatch.setattr(grounding, "_LEARNING_RATE", 1e-2)
    write_jsonl("labeled.jsonl", build_rows(300))
    result = run_cli(f"train labeled.jsonl -o detector --kind grounding --epochs 20 --nli-model {base_model}")
    assert "--grounding-model detector" in result.out, result.err
    assert [path.name for path in Path("detector").iterdir()] == ["grounding.safetensors"]
    estimator = Estimator(nli_model=base_model, grounding_model="detector", answer_is="model")
    correct_record, incorrect_record = estimator.score(build_rows(302)[-2:])
    assert correct_record.confidence > 0.5 > incorrect_record.confidence
    assert [record.sentences[0]["spans"] for record in (correct_record, incorrect_record)] == [[], [[11, 13]]]
    assert "grounding" in correct_record.meta["meaning"]
    assert_cli_error(run_cli("train labeled.jsonl -o detector --kind grounding"), "--overwrite")


def test_interrupted_training_resumes(tmp_path, base_model, monkeypatch):
    compute_loss, steps = training._compute_loss, []

    def interrupt_at_step_15(*arguments):
        steps.append(None)
        if len(steps) == 15:
            raise KeyboardInterrupt
        return compute_loss(*arguments)

    monkeypatch.setattr(training, "_compute_loss", interrupt_at_step_15)
    options = {"kind": "grounding", "epochs": 20, "nli_model": base_model}
    with pytest.raises(KeyboardInterrupt):
        train(build_rows(60), tmp_path, **options)
    train(build_rows(60), tmp_path, **options)
    assert len(steps) == 15 + 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"spans": [[5, 99]]}, "row 1: spans must be"),
        ({"spans": json.dumps([{"start": 0, "end": 3}]), "correct": True}, "must have no spans"),
        ({"spans": None}, "expected at least 50 rows"),
    ],
)
def test_invalid_labels_are_rejected(tmp_path, change, message):
    with pytest.raises(ConsensusError, match=message):
        train([row | change for row in build_rows(60)], tmp_path, kind="grounding")


def test_missing_detector_is_rejected(tmp_path):
    with pytest.raises(ConsensusError, match="expected a detector"):
        Estimator(grounding_model=tmp_path)
