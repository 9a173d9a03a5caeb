"""Scheduling and the engine's lifecycle, on a stub of vLLM. test_contract.py runs the real engine."""

import asyncio
import gc
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_vllm import install_fake_vllm
from helpers import StubEntailmentJudge, assert_cli_error, read_jsonl, write_jsonl

from consensus import ConsensusError, Estimator
from consensus.core.requests import Prompt, Request, Rounds
from consensus.pipeline.overlap import GROUP_SIZE
from consensus.server.scoring_service import EstimatorScoringService, ServerLimits

QUESTIONS = [f"What is item {n}?" for n in range(40)]


@pytest.fixture
def engines(monkeypatch):
    started = install_fake_vllm(monkeypatch)
    monkeypatch.setattr(gc, "collect", lambda: None)  # It takes seconds in the full test suite.
    yield started
    for llm in started:
        llm.llm_engine.slow_requests_released.set()


def make_estimator(**options):
    return Estimator(**{"model": "big", "backend": "vllm", "cluster": "exact", "k": 3} | options)


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_results_do_not_depend_on_scheduling(engines, monkeypatch):
    monkeypatch.setattr("consensus.pipeline.overlap._MAX_UNYIELDED_ROWS", 20)
    estimator = make_estimator(batch_size=9, methods="agreement,p_true")
    expected = [record for question in QUESTIONS for record in estimator.score(question)]
    assert {tuple(record.samples) for record in expected} > {("Oslo", "Oslo", "Rome")}
    assert estimator.score(QUESTIONS) == asyncio.run(estimator.ascore(QUESTIONS)) == expected


def test_slow_row_blocks_neither_later_batches_nor_their_clustering(engines):
    class ReleasingJudge(StubEntailmentJudge):
        def relate(self, pairs):
            if any(pair.question not in questions[:16] for pair in pairs):
                engines[0].llm_engine.slow_requests_released.set()
            return super().relate(pairs)

    questions = ["What is SLOW?", *QUESTIONS]
    records = make_estimator(cluster=ReleasingJudge(), batch_size=16).score(questions)
    assert [record.question for record in records if record.clusters] == questions


def test_later_round_joins_the_running_batch_and_overtakes_new_rows(engines):
    backend = make_estimator().model_pool.backend
    engine = engines[0].llm_engine
    slow, fast = (Request(Prompt([{"role": "user", "content": text}], 8), True, range(4)) for text in ("SLOW", "a"))
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(backend.generate, [slow], 1.0)
        wait_until(lambda: len(engine.queue) == 2)
        [replies] = backend.generate_in_rounds([fast], 1.0, Rounds([2], lambda paused: paused))
        assert not pending.done()
        engine.slow_requests_released.set()
    assert replies == pending.result()[0]
    assert [(getattr(r.params, "seed", None), r.priority) for r in engine.added[2:]] == [(None, 1), (0, 1), (2, 0)]


def test_rejected_request_fails_only_its_row(engines):
    valid, invalid = make_estimator().score(["What is valid?", "What is INVALID?"])
    assert (valid.error, invalid.error) == (None, "vLLM rejected the request: token id is out of vocabulary")


def test_error_while_scoring_aborts_the_rows_in_the_engine(engines):
    class FailingJudge(StubEntailmentJudge):
        def relate(self, pairs):
            wait_until(lambda: len(engines[0].llm_engine.added) == 2 * (len(QUESTIONS) + 1))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_estimator(cluster=FailingJudge()).score([*QUESTIONS, "What is SLOW?"])
    wait_until(lambda: not engines[0].llm_engine.queue)
    assert engines[0].llm_engine.aborted_ids


def test_service_answers_beside_a_slow_request_and_aborts_it_on_timeout(engines):
    service = EstimatorScoringService(make_estimator(), ServerLimits())
    engine = engines[0].llm_engine

    async def send_requests():
        slow = asyncio.create_task(service.score_rows(["What is SLOW?"], {}))
        await asyncio.to_thread(wait_until, lambda: engine.queue)
        [record] = await service.score_rows(["What is fast?"], {})
        assert (record.answer, slow.done()) == ("Oslo", False)
        slow.cancel()

    asyncio.run(send_requests())
    wait_until(lambda: len(engine.aborted_ids) == 2)


@pytest.mark.parametrize(("word", "reason"), [("CRASH", "EngineCore encountered"), ("KILL", "its process exited")])
def test_dead_engine_fails_calls_and_health_until_closed(engines, word, reason):
    estimator = make_estimator()
    service = EstimatorScoringService(estimator, ServerLimits())
    service.check_health()
    for call in (lambda: estimator.score([*QUESTIONS, word]), service.check_health, lambda: estimator.score("Who?")):
        with pytest.raises(ConsensusError, match=f"the vLLM engine has stopped: {reason}"):
            call()
    estimator.close()
    assert (estimator.score("Who?")[0].answer, len(engines)) == ("Oslo", 2)


def test_resumed_job_isolates_a_row_that_crashes_the_engine(engines, run_cli):
    write_jsonl("in.jsonl", [{"question": question} for question in (*QUESTIONS[:GROUP_SIZE], "CRASH", "Who?")])
    command = "score in.jsonl -o out.jsonl --model big --backend vllm --cluster exact"
    for _ in range(3):
        assert_cli_error(run_cli(command), "the vLLM engine has stopped")
    assert run_cli(command).status == 1
    assert [row["question"] for row in read_jsonl("out.jsonl") if row.get("error")] == ["CRASH"]


def test_llm_judge_shares_the_answering_engine(engines):
    with make_estimator(cluster="llm") as estimator:
        estimator.load_models(estimator.validate_inputs(estimator.score("Who?")))
        [llm] = engines
        assert llm.options["gpu_memory_utilization"] == 0.8
    assert llm.llm_engine.is_shut_down


def test_engines_split_the_users_memory_and_inherit_parallelism(engines):
    options = {"gpu_memory_utilization": 0.9, "tensor_parallel_size": 2}
    estimator = make_estimator(
        engine=options, second_model="second", cluster="llm", grader="judge", judge_model="judge"
    )
    with estimator:
        estimator.score({"question": "Who?", "answers": ["Oslo"]})
    assert sorted(llm.model for llm in engines) == ["big", "judge", "second"]
    for llm in engines:
        assert (llm.options["gpu_memory_utilization"], llm.options["tensor_parallel_size"]) == (pytest.approx(0.3), 2)
        assert llm.llm_engine.is_shut_down


def test_engine_runs_until_its_last_estimator_is_closed(engines):
    with make_estimator() as first:
        with make_estimator(k=5) as second:
            assert first.score("Who?")[0].answer == second.score("Who?")[0].answer
        [llm] = engines
        assert first.score("Where?")[0].answer == "Oslo"
    assert llm.llm_engine.is_shut_down


def test_idle_engine_is_garbage_collected(engines, monkeypatch):
    monkeypatch.setattr("consensus.backends.vllm_engine._engines", weakref.WeakValueDictionary())
    estimator = make_estimator()
    estimator.score("Who?")
    reference = weakref.ref(estimator.model_pool.backend._engine)
    wait_until(lambda: reference()._thread is None)
    del estimator
    gc.collect()
    wait_until(lambda: reference() is None)


def test_start_up_retries_without_the_defaults_that_vllm_rejects(monkeypatch):
    def check_options(options):
        if "block_size" in options:
            raise ValueError("No valid attention backend found. Reasons: [block_size not supported]")
        if options.get("max_num_seqs", 1024) > 617:
            raise ValueError("max_num_seqs (1024) exceeds available Mamba cache blocks (617). Each decode sequence")

    engines = install_fake_vllm(monkeypatch, check_options)
    make_estimator().score("Who?")
    assert engines[0].options["max_num_seqs"] == 617
    for name, message in (("max_num_seqs", "exceeds available Mamba"), ("block_size", "No valid attention backend")):
        with pytest.raises(ConsensusError, match=f"cannot load the model 'big': .*{message}"):
            make_estimator(engine={name: 1024}).score("Who?")


def test_environment_defaults_apply_only_while_loading(monkeypatch):
    def fail_with_environment(_):
        raise RuntimeError(f"{os.environ['VLLM_NO_USAGE_STATS']} {os.environ['VLLM_LOGGING_LEVEL']}")

    install_fake_vllm(monkeypatch, fail_with_environment)
    monkeypatch.delenv("VLLM_NO_USAGE_STATS", raising=False)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "DEBUG")
    with pytest.raises(ConsensusError, match="1 DEBUG"):
        make_estimator().score("Who?")
    assert (os.environ.get("VLLM_NO_USAGE_STATS"), os.environ["VLLM_LOGGING_LEVEL"]) == (None, "DEBUG")
