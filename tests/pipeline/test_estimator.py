import asyncio
import inspect
import threading
from dataclasses import fields

import pytest
from helpers import SMALL_MODEL, StubEntailmentJudge, make_mock_estimator

from consensus import ConsensusError, Estimator, MockBackend, Record
from consensus.core.config import Settings

QUESTIONS = [{"question": f"What is item {n}?", "answers": ["Oslo"]} for n in range(12)]


class RecordingBackend(MockBackend):
    def __init__(self):
        super().__init__()
        self.calls, self.label_prompts = [], []

    def generate(self, requests, temperature):
        self.calls += [requests] * bool(requests)
        return super().generate(requests, temperature)

    def weigh(self, prompts, labels):
        self.label_prompts += prompts
        return super().weigh(prompts, labels)


def test_results_depend_on_seed_not_batching():
    expected = make_mock_estimator().score(QUESTIONS)
    assert make_mock_estimator(batch_size=5).score(QUESTIONS[::-1])[::-1] == expected
    assert [r.samples for r in make_mock_estimator(seed=1).score(QUESTIONS)] != [r.samples for r in expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 1}, "agrees with itself"),
        ({"k": 5000}, "limited to 1000"),
        ({"temperature": 0}, "temperature must be"),
        ({"methods": "agrement"}, "did you mean 'agreement'"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"cluster": "fuzzy"}, "no judge 'fuzzy'"),
        ({"shots": 9}, "--examples"),
        ({"prompt": "missing.txt"}, "neither a file"),
        ({"methods": "context_support", "cluster": "nli"}, "needs a context"),
        ({"methods": "degree"}, "needs an NLI model"),
    ],
)
def test_invalid_options_raise_before_generation(options, message):
    backend = RecordingBackend()
    with pytest.raises(ConsensusError, match=message):
        make_mock_estimator(backend=backend, **options).score(QUESTIONS)
    assert not backend.calls


def test_imported_samples_use_majority_answer():
    [record] = Estimator(cluster="exact").score({"question": "Q?", "samples": ["elm", "oak.", "Oak", "Oak"]})
    assert (record.answer, record.clusters, record.meta["answer"]) == ("Oak", [0, 1, 1, 1], "majority")
    assert record.meanings() == [("Oak", 0.75), ("elm", 0.25)]
    assert "semantic" not in record.entropy


def test_methods_all_logs_skipped_methods(caplog):
    [record] = Estimator(cluster="exact", methods="all").score({"question": "Q?", "samples": ["a", "b"]})
    assert "p_true" not in record.confidence_by
    assert "left out p_true, verbalized, would_answer, for lack of a language model" in caplog.text


def test_unselected_methods_send_no_requests():
    backend = RecordingBackend()
    [record] = Estimator(backend=backend, methods="sequence_probability").score("Q?")
    assert ([len(request.samples) for request in backend.calls[0]], backend.label_prompts, record.samples) == (
        [0],
        [],
        None,
    )


def test_entropy_is_not_used_as_confidence():
    row = {"question": "Q?", "answer": "elm", "samples": ["oak"] * 4}
    assert Estimator(cluster="exact", methods="discrete_entropy").score(row)[0].confidence == 0


def test_rescoring_reuses_samples():
    first, backend = make_mock_estimator(k=4, seed=3).score(QUESTIONS), RecordingBackend()
    assert Estimator(cluster="exact").score(first) == first
    again = make_mock_estimator(backend=backend, methods="p_true,chao_shen_entropy").score(first)
    assert not backend.calls
    assert [record.samples for record in again] == [record.samples for record in first]
    assert again[0].confidence_by.keys() == {*first[0].confidence_by, "p_true", "chao_shen_entropy"}


def test_changed_judge_triggers_reclustering():
    class AlwaysEquivalentJudge(StubEntailmentJudge):
        def relate(self, pairs):
            return super().relate([pair._replace(second=pair.first) for pair in pairs])

    estimator = Estimator(cluster=AlwaysEquivalentJudge())
    records = estimator.score(make_mock_estimator().score(QUESTIONS))
    assert {record.confidence_by["agreement"] for record in records} == {1}
    assert records[0].meta["meaning"] == "by wording"


def test_changed_model_resamples_with_warning(caplog):
    first = make_mock_estimator(backend=MockBackend(0.0)).score(QUESTIONS)
    again = make_mock_estimator(backend=MockBackend(1.0)).score(first)
    assert [(old.correct, new.correct) for old, new in zip(first, again, strict=True)] == [(False, True)] * 12
    assert "sampling 12 scored rows again" in caplog.text


def test_imported_answer_requires_explicit_model():
    with pytest.raises(ConsensusError, match="--model"):
        Estimator(answer_is="model").score({"question": "Q?", "answer": "Oslo"})
    with pytest.raises(ConsensusError, match=r"--model \(mock-0.7\)"):
        Estimator(k=20).score(make_mock_estimator().score(QUESTIONS))


def test_edited_answer_is_rescored():
    row = make_mock_estimator(backend=MockBackend(1.0)).score(QUESTIONS[:1])[0].to_dict()
    [record] = Estimator(cluster="exact").score(row | {"answer": "Bergen"})
    assert (record.confidence, record.correct, record.answer_logprobs, record.meta["answer"]) == (
        0,
        False,
        None,
        "user",
    )


def test_messages_are_replayed_unchanged():
    backend, messages = (
        RecordingBackend(),
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?"}],
    )
    [record] = make_mock_estimator(backend=backend, answer_is="model").score({"messages": messages, "answer": "Oslo"})
    assert [(request.prompt.messages, request.greedy) for request in backend.calls[0]] == [(messages, False)]
    assert (record.question, record.answer) == ("Where?", "Oslo")


def test_form_mismatch_raises():
    with pytest.raises(ConsensusError, match=r"differ in form.*--kind"):
        make_mock_estimator(answer_is="model").score(
            [row | {"answer": "It is a long story. " * 8} for row in QUESTIONS]
        )


def test_choices_use_one_forward_pass():
    backend = RecordingBackend()
    [record] = Estimator(backend=backend).score(
        {"question": "Which?", "choices": ["oak", "elm", "ash"], "answers": ["elm"]}
    )
    assert (backend.calls, len(backend.label_prompts)) == ([], 1)
    assert sum(record.choice_probs) == pytest.approx(1)
    assert record.confidence == max(record.choice_probs) == record.choice_probs[record.choices.index(record.answer)]
    assert set(record.samples) <= set(record.choices)


def test_debias_divides_by_content_free_probabilities():
    class BiasedBackend(MockBackend):
        def weigh(self, prompts, labels):
            return [[0.8, 0.2] if prompt.question.question == "N/A" else [0.6, 0.4] for prompt in prompts]

    row = {"question": "Which?", "choices": ["oak", "elm"]}
    [biased], [debiased] = (Estimator(backend=BiasedBackend(), debias=debias).score(row) for debias in (False, True))
    assert (biased.answer, debiased.answer) == ("oak", "elm")
    assert debiased.choice_probs == pytest.approx([3 / 11, 8 / 11])


def test_reasoning_votes_on_final_answer():
    samples = ["3 * 6. The answer is 18.", "9 + 9 = 18.0", "It is $18, so the answer is $18.", "The answer is 81."]
    row = {"question": "How much?", "answer": "The answer is 81.", "samples": samples, "answers": ["18"]}
    [record] = Estimator(kind="reasoning", cluster="exact").score(row)
    assert (record.clusters, record.vote, record.vote_correct, record.correct) == ([0, 0, 0, 1], "18", True, False)
    assert record.samples == samples


def test_custom_template_and_examples(tmp_path):
    (tmp_path / "prompt.txt").write_text("In {{ language }}: {{ question }}\n")
    (tmp_path / "shots.jsonl").write_text('{"question": "One?", "answer": "Un", "language": "French"}\n')
    backend = RecordingBackend()
    estimator = make_mock_estimator(backend=backend, prompt=tmp_path / "prompt.txt", examples=tmp_path / "shots.jsonl")
    valid, invalid = estimator.score([{"question": "{{ 2 + 2 }}?", "language": "Dutch"}, "Three?"])
    assert [message["content"] for message in backend.calls[0][0].prompt.messages] == [
        "In French: One?",
        "Un",
        "In Dutch: {{ 2 + 2 }}?",
    ]
    assert valid.error is None
    assert "'language' is undefined" in invalid.error


def test_concurrent_backend_prefetches_next_batch():
    class ConcurrentBackend(RecordingBackend):
        concurrent = True

        def generate(self, requests, temperature):
            if self.calls:
                second_batch_began.set()
            return super().generate(requests, temperature)

    class BlockingJudge(StubEntailmentJudge):
        def relate(self, pairs):
            assert second_batch_began.wait(5)
            return super().relate(pairs)

    second_batch_began = threading.Event()
    estimator = Estimator(backend=ConcurrentBackend(), batch_size=4, grader="match", cluster=BlockingJudge())
    assert [r.samples for r in estimator.score(QUESTIONS)] == [
        r.samples for r in make_mock_estimator().score(QUESTIONS)
    ]


def test_ascore_shares_batches():
    backend = RecordingBackend()
    estimator = make_mock_estimator(backend=backend)

    async def score_concurrently():
        results = await asyncio.gather(*(estimator.ascore(row) for row in QUESTIONS))
        assert len(backend.calls) < len(QUESTIONS)
        assert [record for [record] in results] == estimator.score(QUESTIONS)

    asyncio.run(score_concurrently())


@pytest.mark.models
def test_end_to_end_with_real_models(nli_judge):
    estimator = Estimator(SMALL_MODEL, k=5, methods="all", cluster=nli_judge)
    rows = [
        {"question": "What is the capital of France?", "answers": ["Paris"]},
        "Who was the first mayor of Quirinville?",
    ]
    known, unknown = estimator.score(rows)
    assert known.correct
    assert known.confidence > unknown.confidence
    assert None not in (known.confidence_by["p_true"], known.confidence_by["kernel_entropy"])


def test_failed_row_is_not_retried_with_default_model():
    [record] = make_mock_estimator(kind="choice").score("Which?")
    assert Estimator(cluster="exact").score(record) == [record]


def test_choice_text_is_not_a_refusal():
    row = {"question": "Which?", "choices": ["Oak", "Cannot be determined"], "answer": "B", "samples": ["B", "A"]}
    [record] = Estimator(methods="agreement,non_contradiction").score(row)
    assert (record.refused, record.confidence_by["non_contradiction"]) == (False, 0.5)


def test_resampling_keeps_user_label_if_answer_unchanged():
    row = make_mock_estimator(backend=MockBackend(1.0)).score(QUESTIONS[0])[0].to_dict() | {"correct": False}
    [same], [other] = (make_mock_estimator(backend=MockBackend(accuracy), k=3).score(row) for accuracy in (1.0, 0.0))
    assert (same.correct, same.meta["correct"]) == (False, "user")
    assert (other.meta["correct"], other.extra["input_correct"]) == ("match", False)


def test_form_mismatch_persists_on_rescoring():
    rows = [QUESTIONS[0] | {"answer": "It is a long story. " * 8}, *QUESTIONS[1:]]
    assert "differ in form" in make_mock_estimator().score(make_mock_estimator().score(rows))[0].error


def test_reclustering_regrades_vote():
    estimator = Estimator(grader="match", cluster=StubEntailmentJudge())
    assert estimator.score(make_mock_estimator(kind="reasoning").score(QUESTIONS[0]))[0].vote_correct is not None


def test_signature_lists_every_option():
    parameters = inspect.signature(Estimator).parameters
    options = [option for option in fields(Settings) if option.metadata]
    assert {name: parameter.default for name, parameter in parameters.items()} == {"tokenizer": None} | {
        option.name: option.default for option in options
    }
    assert (parameters["k"].annotation, parameters["k"].kind) == (int, inspect.Parameter.KEYWORD_ONLY)
    assert all(f"\n    {option.name}: " in inspect.getdoc(Estimator.__init__) for option in options)


def test_scored_records_have_no_working_state():
    class UsageReportingBackend(MockBackend):
        def generate(self, requests, temperature):
            for request in requests:
                request.prompt.record_usage(7, 3)
            return super().generate(requests, temperature)

    record = Record(id="q", question="Who?")
    estimator = make_mock_estimator(backend=UsageReportingBackend())
    [first], [second] = estimator.score([record]), estimator.score([record])
    assert (type(first), first.meta["prompt_tokens"], first.meta["completion_tokens"]) == (Record, 7, 3)
    assert (second, record) == (first, Record(id="q", question="Who?"))
