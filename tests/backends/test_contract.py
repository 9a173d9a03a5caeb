"""The contract of every backend. Set CONSENSUS_TEST_SERVER to a base URL to test a real server too."""

import math
import os

import pytest
from fake_server import FakeServer
from helpers import SMALL_MODEL

from consensus.backends import select_backend
from consensus.core.config import Settings
from consensus.core.errors import RowError
from consensus.core.records import Record
from consensus.core.requests import Request
from consensus.data.templates import load_builtin_template

REAL_BACKENDS = [
    pytest.param(name, marks=pytest.mark.models) for name in ("transformers", "plain text", "vllm", "server")
]


@pytest.fixture(scope="module", params=["mock", "fake server", *REAL_BACKENDS])
def backend(request):
    options = {"backend": request.param, "model": SMALL_MODEL, "dtype": "float32"}
    if request.param == "plain text":
        options |= {"backend": "transformers", "chat": False}
    elif request.param == "vllm":
        pytest.importorskip("vllm")
        options |= {"engine": {"max_model_len": 512, "enforce_eager": True}}
    elif request.param == "server":
        url = os.environ.get("CONSENSUS_TEST_SERVER") or pytest.skip("CONSENSUS_TEST_SERVER is not set")
        options |= {"backend": "openai", "base_url": url, "concurrency": 1}
    with FakeServer() as server:
        if request.param == "fake server":
            options |= {"backend": "openai", "base_url": server.url}
        selected = select_backend(Settings.from_options(**options))
        selected.load()
        yield selected
        selected.close()


def build_prompt(question="Which city is the capital of France?", template="short", **fields):
    return (
        load_builtin_template(template)
        .render_prompt(Record(id="q", question=question, **fields))
        ._replace(max_tokens=8)
    )


def get_sample_texts(replies):
    return [sample.text for sample in replies.samples]


def test_generate_preserves_request_order(backend):
    requests = [
        Request(build_prompt(), True, range(3)),
        Request(build_prompt("Who wrote Emma?"), False, range(5)),
        Request(build_prompt()),
    ]
    replies = backend.generate(requests, 1.0)
    assert [(reply.greedy is not None, len(reply.samples)) for reply in replies] == [(True, 3), (False, 5), (True, 0)]
    assert replies[0].greedy.text == replies[2].greedy.text != ""


def test_tokens_match_text_and_exclude_eos(backend):
    [reply] = backend.generate([Request(build_prompt())], 1.0)
    assert "".join(reply.greedy.tokens).strip() == reply.greedy.text.strip()
    assert len(reply.greedy.tokens) == len(reply.greedy.logprobs)
    assert all(reply.greedy.tokens)
    assert all(-20 < logprob <= 0 for logprob in reply.greedy.logprobs)
    assert not reply.greedy.cut_off


def test_seed_determines_samples(backend):
    first, repeated, other = (
        get_sample_texts(backend.generate([Request(build_prompt("Name a city."), False, range(4), seed)], 1.5)[0])
        for seed in (7, 7, 1000)
    )
    assert first == repeated != other


def test_sample_subrange_matches_full_range(backend):
    full, part = (
        backend.generate([Request(build_prompt(), False, indices, 3)], 1.0)[0] for indices in (range(4), range(2, 4))
    )
    assert get_sample_texts(full)[2:] == get_sample_texts(part)


def test_logprobs_ignore_temperature(backend):
    [reply] = backend.generate([Request(build_prompt(), True, range(2))], 0.05)
    assert reply.samples[0].text == reply.greedy.text
    assert reply.samples[0].logprobs == pytest.approx(reply.greedy.logprobs, abs=0.1)
    assert sum(reply.samples[0].logprobs) < -1e-3


def test_weigh_returns_label_probabilities(backend):
    [weights] = backend.weigh([build_prompt(template="p_true", answer="Paris")], [("True", "true"), ("False", "false")])
    assert len(weights) == 2
    assert 0.2 < math.fsum(weights) <= 1.0001


def test_long_prompt_fails_only_its_row(backend):
    if backend.name == "mock":
        pytest.skip("the mock has no window")
    valid, too_long = backend.generate([Request(build_prompt()), Request(build_prompt("word " * 9000))], 1.0)
    assert valid.greedy.text
    assert isinstance(too_long, RowError)
    assert not too_long.retryable
