from consensus import Estimator, Relation
from consensus.semantics.judges.farquhar import FarquharJudge


class FirstLetterJudge(FarquharJudge):
    def load(self):
        self.classified_pairs = []

    def classify_statements(self, statements):
        self.classified_pairs += statements
        return [Relation(float(a[5] == b[5]), 0.0, a[5] == b[5]) for a, b in statements]


def test_farquhar_clusters_raw_samples_without_rules():
    judge = FirstLetterJudge("stand-in")
    row = {"question": "Who?", "answer": "paris", "samples": ["12", "Paris", "13", "paris.", "Paris"]}
    [record] = Estimator(cluster=judge, methods="agreement").score(row)
    assert (record.clusters, record.answer_cluster) == ([0, 1, 0, 2, 1], 2)
    assert {("Who? 12", "Who? 13"), ("Who? 13", "Who? 12")} <= set(judge.classified_pairs)
