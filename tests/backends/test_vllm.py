"""The conversion, on outputs recorded from vLLM 0.32 with SmolLM2-135M-Instruct. test_contract.py runs the engine."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import SMALL_MODEL
from transformers import AutoTokenizer

from consensus import ConsensusError, Estimator
from consensus.backends.vllm import VLLMBackend, to_replies
from consensus.backends.vllm_options import build_engine_options
from consensus.core.config import Settings
from consensus.core.errors import RowError
from consensus.core.requests import Prompt, Request
from consensus.inference.tokenizer import TokenizerWrapper

RECORDED = json.loads(Path(__file__).with_name("vllm_outputs.json").read_text())


def convert_output(recorded, **changes):
    tables = [
        {token: SimpleNamespace(logprob=value)}
        for token, value in zip(recorded["token_ids"], recorded["logprobs"], strict=True)
    ]
    completion = SimpleNamespace(
        **recorded | {"logprobs": tables, "cumulative_logprob": sum(recorded["logprobs"])} | changes
    )
    wrapper = TokenizerWrapper(AutoTokenizer.from_pretrained(SMALL_MODEL), recorded["chat"], 512)
    return to_replies(wrapper, Request(Prompt([], 8)), [SimpleNamespace(outputs=[completion])])


@pytest.mark.models
@pytest.mark.parametrize(("stop_reason", "dropped"), [("end token", 1), ("stop string", 1), ("length", 0)])
def test_conversion_drops_stop_tokens(stop_reason, dropped):
    recorded = RECORDED[stop_reason]
    reply = convert_output(recorded).greedy
    assert reply.text == recorded["text"]
    assert list(reply.logprobs) == recorded["logprobs"][: len(recorded["logprobs"]) - dropped]
    assert reply.cut_off == (stop_reason == "length")


@pytest.mark.models
def test_aborted_reply_is_retryable():
    error = convert_output(RECORDED["end token"], finish_reason="abort")
    assert isinstance(error, RowError)
    assert error.retryable


def test_options_reserve_nli_memory_and_accept_overrides():
    options = build_engine_options(Settings.from_options(engine={"tensor_parallel_size": 2}, dtype="float16"))
    assert options["gpu_memory_utilization"] <= 0.85
    assert (options["tensor_parallel_size"], options["dtype"], options["logprobs_mode"]) == (
        2,
        "float16",
        "raw_logprobs",
    )
    assert (
        build_engine_options(Settings.from_options(engine={"gpu_memory_utilization": 0.5}))["gpu_memory_utilization"]
        == 0.5
    )


def test_head_is_float32_unless_quantized():
    settings = Settings.from_options(engine={"hf_overrides": {"rope_theta": 1}})
    assert build_engine_options(settings, config={"a": 1})["hf_overrides"] == {"head_dtype": "float32", "rope_theta": 1}
    assert build_engine_options(settings, config={"quantization_config": {}})["hf_overrides"] == {"rope_theta": 1}


def test_two_engines_split_gpu_memory():
    settings = Settings.from_options(model="big", grader="judge", judge_model="other", engine={"revision": "v2"})
    first, second = build_engine_options(settings), build_engine_options(settings.copy_for_model("other"))
    assert first["gpu_memory_utilization"] == second["gpu_memory_utilization"] == 0.4
    assert (first["max_model_len"], first["tokenizer_revision"]) == (-1, "v2")


def test_second_model_inherits_only_deployment_options():
    engine = {"tensor_parallel_size": 2, "revision": "v2", "quantization": "fp8"}
    settings = Settings.from_options(model="big", second_model="small", engine=engine).copy_for_second_model()
    assert engine.keys() & build_engine_options(settings).keys() == {"tensor_parallel_size"}
    assert (VLLMBackend(settings).gpu_count, VLLMBackend(settings).settings.engine) == (2, {"tensor_parallel_size": 2})


def test_remote_model_leaves_the_gpu_to_the_second_model():
    settings = Settings.from_options(model="big", base_url="http://127.0.0.1:1", cluster="llm", second_model="small")
    assert build_engine_options(settings.copy_for_second_model())["gpu_memory_utilization"] == 0.8


@pytest.mark.parametrize(
    ("device", "engine", "expected"),
    [
        ("cuda", {}, None),
        ("cuda:1", {}, [1]),
        ("cuda:2", {"tensor_parallel_size": 2}, [2, 3]),
        ("cuda:1", {"device_ids": [0]}, [0]),
    ],
)
def test_device_selects_the_engines_gpus(device, engine, expected):
    assert build_engine_options(Settings.from_options(device=device, engine=engine)).get("device_ids") == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"num_attention_heads": 32}, (16, None)),
        ({"text_config": {"num_attention_heads": 32, "linear_num_key_heads": 16}}, (None, 16)),
        ({"num_attention_heads": 128, "kv_lora_rank": 512}, (None, None)),
        ({"state_size": 16}, (None, None)),
    ],
    ids=["dense", "hybrid", "latent attention", "no attention"],
)
def test_prefix_cache_granularity_follows_the_architecture(config, expected):
    options = build_engine_options(Settings(), config=config)
    assert (options.get("block_size"), options.get("prefix_match_unit")) == expected


@pytest.mark.models
def test_reply_ends_at_a_stop_character_in_any_token():
    wrapper = TokenizerWrapper(tokenizer := AutoTokenizer.from_pretrained(SMALL_MODEL), False, 512)
    assert tokenizer.encode("\n")[0] in wrapper.find_stop_tokens("\n")
    assert wrapper.find_stop_tokens("\nQuestion:") == []
    ids = tokenizer.encode(" Oslo\n   and more")
    reply = wrapper.build_generation(ids, [-1.0] * len(ids), "\n", cut_off=True)
    assert (reply.text, "".join(reply.tokens), reply.cut_off) == (" Oslo", " Oslo", False)


def test_high_temperature_is_rejected_before_loading():
    with pytest.raises(ConsensusError, match="at most 2"):
        Estimator(backend="vllm", temperature=2.5)
