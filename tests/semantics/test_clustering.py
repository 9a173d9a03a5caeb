import zlib

from hypothesis import given
from hypothesis import strategies as st

from consensus.core.errors import RowError
from consensus.core.relations import DIFFERENT, SAME, Pair
from consensus.semantics.batching import run_batched
from consensus.semantics.clustering import cluster_texts


class ArbitraryJudge:
    """Entailment that is neither symmetric nor transitive."""

    def __init__(self):
        self.calls = []

    def relate(self, pairs):
        self.calls.append(pairs)
        return [
            RowError("bad") if "bad" in pair else SAME if zlib.crc32(repr(tuple(pair)).encode()) % 5 < 3 else DIFFERENT
            for pair in pairs
        ]


def cluster_by_first_match(judge, question, texts):
    representatives, labels = [], []
    for text in texts:
        pairs = (
            [Pair(question, representative, text), Pair(question, text, representative)]
            for representative in representatives
        )
        equivalent_mask = [
            all(relation.entails for relation in judge.relate(pair_directions)) for pair_directions in pairs
        ]
        labels.append(equivalent_mask.index(True) if any(equivalent_mask) else len(representatives))
        representatives += [text] * (not any(equivalent_mask))
    return labels


@given(st.lists(st.lists(st.text("abc", max_size=3), max_size=8, unique=True), max_size=6))
def test_batched_clustering_matches_reference(questions_factory):
    judge = ArbitraryJudge()
    batched = run_batched(judge.relate, [cluster_texts(str(n), texts) for n, texts in enumerate(questions_factory)])
    assert len(judge.calls) <= 2 * max(map(len, questions_factory), default=0) + 1
    assert batched == [
        cluster_by_first_match(ArbitraryJudge(), str(n), texts) for n, texts in enumerate(questions_factory)
    ]


def test_reverse_pair_requires_forward_entailment():
    judge = ArbitraryJudge()
    run_batched(judge.relate, [cluster_texts("q", list("abcdefgh"))])
    forward, backward = judge.calls[:2]
    assert backward == [pair.swap_order() for pair in forward if ArbitraryJudge().relate([pair]) == [SAME]]


def test_premise_is_answer_or_shorter_text():
    judge = ArbitraryJudge()
    run_batched(judge.relate, [cluster_texts("q", ["bbb", "a", "cccc", "answer"], "answer")])
    assert [pair[1:] for pair in judge.calls[0]] == [("a", "bbb"), ("bbb", "cccc"), ("answer", "bbb")]


def test_error_is_isolated_to_one_row():
    failed, succeeded = run_batched(
        ArbitraryJudge().relate, [cluster_texts("q", ["a", "bad"]), cluster_texts("q", ["a"])]
    )
    assert isinstance(failed, RowError)
    assert succeeded == [0]
