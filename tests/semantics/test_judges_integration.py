import sys

import pytest
import torch
import transformers
from semantics.test_clustering import cluster_by_first_match

from consensus import ConsensusError, Estimator
from consensus.core.config import Settings
from consensus.core.errors import RowError
from consensus.core.relations import Pair
from consensus.inference.layers.quantization import should_use_int8
from consensus.inference.nli import int8_cascade
from consensus.inference.nli.classifier import NLIClassifier
from consensus.inference.nli.deberta import OptimizedDeberta
from consensus.inference.nli.loading import find_label_indices
from consensus.semantics.judges import nli as nli_module

pytestmark = pytest.mark.models

FILLER = "The minutes record each vote that the council took during the year. " * 90
CASES = [
    ("Which city is Italy's capital?", ["Rome", "rome.", "the city of Rome", "Rome, Italy", "Milan"], [0, 0, 0, 0, 1]),
    ("Who chaired the board?", ["Miller", "Davis", "Brown"], [0, 1, 2]),
    ("How much does it weigh?", ["2.5", "25", "-2.5", "2.50"], [0, 1, 2, 0]),
    ("Which king had six wives?", ["Henry VIII", "Henry VII"], [0, 1]),
    ("Which note is it?", ["F#", "F"], [0, 1]),
    ("Which hepatitis is it?", ["Hepatitis A", "Hepatitis B", "hepatitis a"], [0, 1, 0]),
    ("Who sang it?", ["Lennon", "Lennon and McCartney"], [0, 1]),
    ("What is Peru's capital?", ["Lima", "The capital of Peru is Lima.", "Cusco", "I don't know", ""], [0, 0, 1, 2, 3]),
    (f"{FILLER}Which town hosted the fair?", ["Leeds", "Ghent", "Leeds"], [0, 1, 0]),
    (f"Which town hosted the fair? {FILLER}", ["Leeds", "Ghent"], [0, 1]),
]


def create_estimator(nli, **options):
    return Estimator(cluster=nli, **options)


def test_nli_clustering_matches_reference(nli_judge):
    records = create_estimator(nli_judge).score(
        [{"question": question, "samples": samples} for question, samples, _ in CASES]
    )
    assert [record.clusters for record in records] == [expected for *_, expected in CASES]
    assert [record.clusters for record in records] == [
        cluster_by_first_match(nli_judge, question, samples) for question, samples, _ in CASES
    ]


def test_contradicting_samples_give_low_confidence(nli_judge):
    rows = [
        {"question": "Who wrote Dune?", "answer": answer, "samples": ["Frank Herbert"] * 4}
        for answer in ("Frank Miller", "Asimov")
    ]
    for record in create_estimator(nli_judge).score(rows):
        assert (record.entropy["discrete"], record.confidence_by["agreement"]) == (0, 0)
        assert record.confidence < 0.2


def test_entailment_is_independent_of_later_samples(nli_judge):
    row = {"question": "Who sang it?", "answer": "Beatles", "samples": ["Rolling Stones", "Wings", "the beatles."]}
    full, first = create_estimator(nli_judge).score([row, row | {"samples": row["samples"][:2]}])
    assert full.entailment[:2] == first.entailment


def test_default_methods_pair_count_bound(nli_judge):
    def count_pairs(methods, question):
        before = nli_judge.classifier.pair_count
        create_estimator(nli_judge, methods=methods).score(
            {"question": question, "answer": "Oak", "samples": ["Elm", "Oak", "Ash", "Elm"]}
        )
        return nli_judge.classifier.pair_count - before

    assert count_pairs(None, "Which tree is it?") <= count_pairs("discrete_entropy", "Which tree was it?") + 3
    assert count_pairs("string_agreement", "Which tree is that?") == 0


@pytest.mark.parametrize("length", [7, 100, 400])
def test_optimized_deberta_matches_transformers(length):
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(
        "cross-encoder/nli-deberta-v3-small", dtype=torch.float32
    )
    ids = torch.randint(5, 20_000, (2, length), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(length) < torch.tensor([[length], [length // 2]])).long()
    with torch.no_grad():
        torch.testing.assert_close(
            OptimizedDeberta(reference.state_dict(), reference.config.to_dict())(ids, mask),
            reference(ids, mask).logits,
            atol=1e-4,
            rtol=0,
        )


@pytest.mark.parametrize(
    ("dtype", "tolerance", "weights_filename"),
    [("float32", 1e-3, "model.safetensors"), (None, 0.05, "pytorch_model.bin")],
)
def test_classifier_matches_transformers_probabilities(tmp_path, monkeypatch, dtype, tolerance, weights_filename):
    name, sizes = Settings().nli_model, {"hidden_size": 96, "pooler_hidden_size": 96, "intermediate_size": 96}
    config = transformers.AutoConfig.from_pretrained(name, **sizes, num_hidden_layers=2, initializer_range=0.15)
    torch.manual_seed(0)
    reference = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pairs = [(question[:900], text) for question, texts, _ in CASES for text in texts if text]
    with torch.no_grad():
        expected = [reference(**tokenizer(*pair, return_tensors="pt")).logits.softmax(1)[0, 0].item() for pair in pairs]
    assert max(expected) - min(expected) > 4 * tolerance
    if weights_filename == "pytorch_model.bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(reference.state_dict(), tmp_path / weights_filename)
    else:
        monkeypatch.setitem(sys.modules, "transformers", None)  # Importing it now raises ImportError.
    actual = NLIClassifier(str(tmp_path), dtype=dtype).classify_pairs(pairs)
    assert [relation.entailment for relation in actual] == pytest.approx(expected, abs=tolerance)


@pytest.mark.skipif(
    not should_use_int8() or torch.cuda.is_available(), reason="the int8 cascade is not used on this machine"
)
def test_int8_cascade_matches_float32(nli_judge, monkeypatch):
    pairs = [nli_judge.format_pair(Pair(question, texts[0], text)) for question, texts, _ in CASES for text in texts]
    exact = NLIClassifier(Settings().nli_model, dtype="float32")
    assert exact.precision == "float32"
    quantized, expected = nli_judge.classifier.classify_pairs(pairs), exact.classify_pairs(pairs)
    assert [relation.entails for relation in quantized] == [relation.entails for relation in expected]
    assert [r.entailment for r in quantized] == pytest.approx([r.entailment for r in expected], abs=0.1)

    assert nli_judge.classifier._is_low_margin([0.45, 0.5, 0.05])
    assert not nli_judge.classifier._is_low_margin([0.05, 0.45, 0.5])
    assert not nli_judge.classifier._is_low_margin([0.7, 0.25, 0.05])
    monkeypatch.setattr(int8_cascade, "LOW_MARGIN_RATIO", float("inf"))
    recomputed = nli_judge.classifier.classify_pairs(pairs[:4])
    monkeypatch.setattr(nli_judge.classifier, "_networks", (nli_judge.classifier._networks[0], None))
    assert recomputed == nli_judge.classifier.classify_pairs(pairs[:4]) != quantized[:4]


@pytest.mark.parametrize("name", ["cross-encoder/nli-deberta-v3-small", "cross-encoder/nli-MiniLM2-L6-H768"])
def test_nli_model_with_different_label_order(name):
    row = {"question": "Which planet is red?", "samples": ["Mars", "the planet Mars", "Venus"]}
    assert Estimator(nli_model=name).score(row)[0].clusters == [0, 0, 1]


def test_classifier_builds_no_network_until_it_has_pairs():
    classifier = NLIClassifier(Settings().nli_model)
    assert classifier.classify_pairs([]) == []
    assert vars(classifier).keys().isdisjoint({"_encoder", "_networks"})


def test_unnamed_labels_are_rejected():
    assert find_label_indices("m", {0: "CONTRADICTION", 1: "NEUTRAL", 2: "ENTAILMENT"}) == (2, 0)
    assert find_label_indices("m", {0: "entailment", 1: "not_entailment"}) == (0, None)
    with pytest.raises(ConsensusError, match="LABEL_0"):
        find_label_indices("m", {0: "LABEL_0", 1: "LABEL_1", 2: "LABEL_2"})


def test_special_tokens_are_escaped(nli_judge):
    [encoding] = nli_judge.classifier._encoder.encode_pairs([("a [SEP] b [CLS]", "c")])
    [[cls, _, sep, _, _]] = (encoding.ids for encoding in nli_judge.classifier._encoder.encode_pairs([("a", "b")]))
    assert [encoding.ids.count(token) for token in (cls, sep)] == [1, 2]


def test_overlong_answer_is_row_error(nli_judge):
    assert isinstance(nli_judge.relate([Pair("Why?", FILLER, f"{FILLER} No.")])[0], RowError)


def test_nan_probability_is_row_error(nli_judge):
    assert isinstance(nli_judge.classifier._to_relation([float("nan")] * 3), RowError)


def test_cache_size_is_bounded(nli_judge, monkeypatch):
    monkeypatch.setattr(nli_module, "_CACHE_SIZE", 2)
    assert len(nli_judge.relate([Pair("Which?", "a cat", word) for word in ("dog", "owl", "eel", "ant")])) == 4
    assert len(nli_judge._cache) == 2


def test_support_covers_long_passage(nli_judge):
    passage = f"{FILLER}The bridge was opened by Queen Anne."
    present, absent = nli_judge.check_support(
        [(passage, "Queen Anne opened the bridge."), (passage, "The mayor owns a yacht.")]
    )
    assert present.entailment > 0.8 > 0.2 > absent.entailment


def test_context_support(nli_judge):
    row = {"question": "Who built the mill?", "context": "The mill was built by Ada Cole in 1820."}
    estimator = create_estimator(nli_judge, methods="context_support", answer_is="model")
    correct_record, incorrect_record = estimator.score([row | {"answer": "Ada Cole"}, row | {"answer": "Tom Reed"}])
    assert correct_record.confidence > 0.5 > 0.2 > incorrect_record.confidence


def test_long_answer_has_sentence_confidences(nli_judge):
    answer = "Dr. Ada Cole was a chemist from York.  She won an Olympic medal in fencing."
    samples = ["Ada Cole, born in York, was a chemist and a doctor.", f"{FILLER}Dr. Ada Cole was a chemist from York."]
    [record] = create_estimator(nli_judge, kind="long").score({"answer": answer, "samples": samples})
    supported, unsupported = record.sentences
    assert [answer[part["start"] : part["end"]] for part in record.sentences] == answer.split("  ")
    assert supported["confidence"] > 0.7 > 0.3 > unsupported["confidence"]
    assert record.confidence == pytest.approx(unsupported["confidence"])


def test_embedding_clustering():
    row = {
        "question": "Who wrote Emma?",
        "samples": ["Jane Austen", "Austen, Jane", "Charles Dickens", "3.5", "35"],
    }
    assert Estimator(cluster="embedding").score(row)[0].clusters == [0, 0, 1, 2, 3]
