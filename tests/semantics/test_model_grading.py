"""Model-based graders, with stubs that return fixed verdicts."""

import pytest

from consensus import Backend, Estimator, Generation, Judge, Relation, Replies

ROW = {"question": "Which tree?", "samples": ["a", "b"], "answers": ["Quercus"]}


class StubGraderBackend(Backend):
    def generate(self, requests, temperature):
        replies = {"oak": "Yes.", "elm": "no", "ash": "Perhaps"}
        return [Replies(Generation(replies[request.prompt.question.answer]), []) for request in requests]

    def weigh(self, prompts, labels):
        assert [label[0] for label in labels] == ["Yes", "No"]
        weights = {"oak": [0.3, 0.2], "elm": [0.2, 0.3], "ash": [0, 0]}
        return [weights[prompt.question.answer] for prompt in prompts]


class StubSynonymJudge(Judge):
    tells_entailment = True

    def relate(self, pairs):
        probabilities = [
            {("oak", "Quercus"): 0.55, ("elm", "Quercus"): 0.45, ("Quercus", "elm"): 1}.get(
                (a.split()[-1], b.split()[-1]), 0
            )
            for _, a, b in pairs
        ]
        return [Relation(probability, 0, probability > 0.5) for probability in probabilities]


@pytest.mark.parametrize("has_logprobs", [True, False])
def test_llm_verdict_sets_label(has_logprobs):
    backend = StubGraderBackend()
    backend.has_logprobs = has_logprobs
    rows = [ROW | {"answer": answer} for answer in ("oak", "elm", "ash")]
    correct_record, incorrect_record, unclear = Estimator(backend=backend, cluster="exact", grader="judge").score(rows)
    assert (correct_record.correct, incorrect_record.correct, unclear.correct) == (True, False, None)
    assert "neither yes nor no" in unclear.error


def test_entailment_direction_is_answer_to_gold():
    records = Estimator(cluster=StubSynonymJudge).score([ROW | {"answer": answer} for answer in ("oak", "elm")])
    assert [record.correct for record in records] == [True, False]


def test_entailment_checks_first_two_golds():
    rows = [ROW | {"answer": "oak", "answers": [*["Ulmus"] * count, "Quercus"]} for count in (1, 2)]
    assert [record.correct for record in Estimator(cluster=StubSynonymJudge).score(rows)] == [True, False]
