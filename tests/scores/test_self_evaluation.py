import math
import re
from pathlib import Path

import pytest
from fake_server import FakeServer
from helpers import MOCK_OPTIONS, assert_cli_error, make_mock_estimator, read_jsonl

from consensus import ConsensusError, Estimator, calibrate
from consensus.pipeline.model_pool import ModelPool

ROW = {"question": "Who wrote Emma?", "answer": "Austen", "samples": [*"abcdefg"]}


def score_verbalized(reply, **options):
    requests = []

    def generate_reply(messages, temperature, seed):
        requests.append(messages)
        return reply

    [record] = Estimator(backend=generate_reply, methods="verbalized", cluster="exact", **options).score(ROW)
    return record, requests[0]


def test_verbalized_prompt_has_no_example_probability():
    _, messages = score_verbalized("0.4")
    assert [message["role"] for message in messages] == ["user", "assistant", "user"]
    assert messages[1]["content"] == "Guess: Austen"
    assert re.findall(r"[\d.]*\d", str(messages)) == ["0.0", "1.0"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Probability: 0.35", 0.35),
        ("0.0", 0),
        ("85%\n\nAusten wrote six novels.", 0.85),
        ("Probability: <the probability between 0.0 and 1.0 that your guess is", None),
        ("The probability between 0.0 and 1.0 that my guess is correct is", None),
        ("Guess: 1815", None),
        ("<think>Probability: 0.1</think> 0.9", 0.9),
        ("<think>Probability: 0.1, unless", None),
    ],
)
def test_verbalized_parses_probability_and_keeps_reply(reply, expected):
    record, _ = score_verbalized(reply)
    assert (record.confidence_by["verbalized"], record.verbalized_reply) == (expected, reply)


def test_verbalized_reply_is_cleared_with_its_score():
    row, estimator = score_verbalized("0.4")[0].to_dict(), Estimator(methods="agreement", cluster="exact")
    assert estimator.score(row)[0].verbalized_reply == "0.4"
    assert estimator.score(row | {"answer": "Dickens"})[0].verbalized_reply is None


def test_custom_verbalized_prompt(tmp_path):
    (path := tmp_path / "mine.txt").write_text("{{ question }} You said {{ answer }}. How sure are you?")
    record, messages = score_verbalized("70%", prompt_for={"verbalized": path})
    assert messages == [{"role": "user", "content": "Who wrote Emma? You said Austen. How sure are you?"}]
    assert record.confidence == 0.7


def test_custom_prompt_changes_score_version(tmp_path, questions_factory):
    (path := tmp_path / "mine.txt").write_text("{{ question }} {{ answer }} True or False?")
    default_records = make_mock_estimator(methods="p_true").score(read_jsonl(questions_factory(40)))
    custom_estimator = make_mock_estimator(methods="p_true", prompt_for={"p_true": path})
    assert (
        custom_estimator.score(default_records)[0].meta["versions"]["p_true"]
        != default_records[0].meta["versions"]["p_true"]
    )
    with pytest.raises(ConsensusError, match="version of p_true"):
        custom_estimator.varied(policy=calibrate(default_records, method="p_true", coverage=0.5)).score("Who?")


@pytest.mark.parametrize(
    ("pair", "word"), [("p_tru=mine.txt", "'p_true'"), ("p_true=none.txt", "none.txt"), ("p_true=mine.txt", "answer")]
)
def test_invalid_prompt_is_rejected(run_cli, pair, word):
    Path("mine.txt").write_text("{{ question }}")
    assert_cli_error(run_cli("ask Who? --prompt-for", pair, MOCK_OPTIONS), word)


def test_published_p_true_is_opt_in():
    with FakeServer() as server:
        estimator = Estimator("m", base_url=server.url, cluster="exact", methods="p_true_brainstormed")
        estimator.score(ROW)
        assert server.bodies[-1]["messages"] == [
            {
                "role": "user",
                "content": "Question: Who wrote Emma?\nHere are some brainstormed ideas: a\nb\nc\nd\ne\n"
                "Possible Answer: Austen\nIs the possible answer:\n (A) True\n (B) False\n"
                "The possible answer is: (",
            }
        ]
    assert (
        not {"p_true_kadavath", "cocoa_msp"} & make_mock_estimator(methods="all").score("Who?")[0].confidence_by.keys()
    )


def test_cocoa_reference_values(monkeypatch):
    similarity = {("a", "a"): 1.0, ("a", "b"): 0.2, ("b", "a"): 0.4}
    monkeypatch.setattr(ModelPool, "compute_similarities", lambda _, pairs: [similarity[pair] for pair in pairs])
    row = {"question": "Who?", "answer": "a", "answer_logprobs": [-1, -3], "samples": ["a", "b", "b", "b"]}
    [record] = Estimator(methods="cocoa_msp,cocoa_ppl", cluster="exact").score(row)
    assert record.confidence_by == pytest.approx({"cocoa_msp": math.exp(-4 * 0.525), "cocoa_ppl": math.exp(-2 * 0.525)})
