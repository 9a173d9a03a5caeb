import inspect
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from helpers import SMALL_MODEL, assert_cli_error, make_mock_estimator, read_jsonl, write_jsonl

from consensus import ConsensusError, Estimator, calibrate, evaluate, train
from consensus.core.config import Settings
from consensus.core.records import replace
from consensus.inference import lora
from consensus.inference.engine.llm_engine import LLMEngine
from consensus.scores.supervised import TrainedScore
from consensus.stats.calibrators import assign_folds
from consensus.stats.linear_probe import fit_probe

pytestmark = pytest.mark.models

OPTIONS = {"cluster": "exact", "shots": 0, "max_tokens": 4, "dtype": "float32"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A randomly initialized model. The only signal in its hidden states is whether the question mentions apples."""
    directory = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {
        "num_hidden_layers": 3,
        "hidden_size": 48,
        "head_dim": 16,
        "intermediate_size": 48,
        "initializer_range": 0.2,
    }
    config = transformers.AutoConfig.from_pretrained(SMALL_MODEL, **sizes, num_attention_heads=3, num_key_value_heads=3)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(directory)
    return str(directory)


def make_rows(numbers):
    return [
        {"question": f"Item {n}: " + ("apples apples" if n % 2 else "bricks bricks"), "correct": n % 2} for n in numbers
    ]


@pytest.fixture(scope="module")
def records(model):
    return Estimator(model, **OPTIONS, methods="normalised_probability").score(make_rows(range(120)))


@pytest.fixture(scope="module")
def probe(records, tmp_path_factory):
    return train(records, tmp_path_factory.mktemp("scores") / "apples", dtype="float32")


def test_probe_learns_from_hidden_states_without_sampling(model, probe):
    assert probe.learned.held_out["apples"]["auroc"] > 0.9 > probe.learned.held_out["normalised_probability"]["auroc"]
    new_records = Estimator(model, **OPTIONS, methods=probe.output_directory).score(make_rows(range(200, 240)))
    assert (new_records[0].samples, new_records[0].meta["confidence_from"]) == (None, "apples")
    assert evaluate(new_records, resamples=0).methods["apples"]["auroc"] > 0.9


def test_stored_rows_are_scored_and_training_rows_excluded(model, records, probe):
    new = Estimator(model, **OPTIONS, methods="normalised_probability").score(make_rows(range(200, 260)))
    scored = Estimator(methods=probe.output_directory, cluster="exact", dtype="float32").score([*records, *new])
    assert evaluate(scored, resamples=0).methods["apples"]["n"] == 60
    policy = calibrate(scored, max_risk=0.3)
    assert (policy.inputs, policy.groups["all"].labelled) == (["apples"], 60)
    assert (
        Estimator(model, **OPTIONS, methods=probe.output_directory, policy=policy).score(make_rows([301]))[0].decision
    )


def test_score_rejects_other_model_prompt_or_weights(model, probe, tmp_path):
    with pytest.raises(ConsensusError, match="trained on answers by"):
        make_mock_estimator(methods=probe.output_directory).score("Who?")
    with pytest.raises(ConsensusError, match="trained under the prompt"):
        Estimator(model, **OPTIONS | {"shots": 1}, methods=probe.output_directory).score("Who?")
    copy = probe.output_directory.copy(tmp_path / "copy")
    (copy / "probe.safetensors").write_bytes(b"other")
    with pytest.raises(ConsensusError, match="not those that were trained"):
        Estimator(methods=copy)


def test_local_reader_trains_on_unlabeled_server_answers(run_cli, model, questions_factory):
    run_cli("score", questions_factory(60), "-o scored.jsonl --backend mock --cluster exact")
    write_jsonl("bare.jsonl", [row | {"correct": None} for row in read_jsonl("scored.jsonl")])
    assert_cli_error(run_cli("train bare.jsonl -o probe"), "--reader")
    assert_cli_error(run_cli("train bare.jsonl -o probe --kind tuned --reader", model), "no labels")
    result = run_cli("train bare.jsonl -o probe --reader", model)
    assert ("learns weighted_support" in result.err, "rank correlation" in result.out) == (True, True)
    assert_cli_error(run_cli("train bare.jsonl -o probe --reader", model), "--overwrite")
    assert_cli_error(run_cli("train bare.jsonl -o . --overwrite --reader", model), "new directory")
    assert "(probe)" in run_cli("ask Who? --methods probe --backend mock --cluster exact").out


def test_temperature_scales_full_vocabulary(model, records, tmp_path, monkeypatch):
    scaled = train(records, tmp_path / "scaled", kind="temperature", dtype="float32").learned
    assert scaled.temperature < 1
    assert scaled.held_out["scaled"]["ece"] < scaled.held_out["normalised_probability"]["ece"]

    read, prompts = LLMEngine.run_teacher_forcing, []
    monkeypatch.setattr(
        LLMEngine,
        "run_teacher_forcing",
        lambda self, prompt_batch, *rest: prompts.extend(prompt_batch) or read(self, prompt_batch, *rest),
    )
    scored = Estimator(methods=tmp_path / "scaled", cluster="exact", dtype="float32").score(records[:6])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").requires_grad_(False)
    for record, prompt in zip(scored, prompts, strict=True):
        asking = tokenizer.apply_chat_template(prompt.to_messages(), add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(record.answer, add_special_tokens=False)
        logits = network(torch.tensor([asking + answer])).logits[0, len(asking) - 1 : -1]
        logprobs = (logits / scaled.temperature).log_softmax(1)[range(len(answer)), answer]
        assert record.confidence == pytest.approx(logprobs.mean().exp().item(), rel=1e-3)


def test_base_model_copy_keeps_quantized_parameters(model):
    class QuantizedParameter(torch.nn.Parameter):
        """Like bitsandbytes' `Params4bit`, it is frozen, and its class holds the quantization state."""

    engine = LLMEngine(Settings.from_options(model=model, dtype="float32"))
    layer = engine.network.model.layers[0].mlp.up_proj
    layer.weight = QuantizedParameter(layer.weight.detach(), requires_grad=False)
    network = lora._copy_base_model(engine, None).requires_grad_(False)
    assert type(network.model.layers[0].mlp.up_proj.weight) is QuantizedParameter
    assert engine.network.model.norm.weight.requires_grad


def test_adapter_trains_resumes_and_preserves_answers(model, records, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "_LEARNING_RATE", 0.02)
    options = {"kind": "tuned", "epochs": 4, "dtype": "float32"}
    uninterrupted = train(records, tmp_path / "whole", **options).learned
    assert (uninterrupted.held_out["whole"]["auroc"] > 0.9, len(uninterrupted.trained_on)) == (True, 96)

    backward, steps = lora._accumulate_gradients, []

    def raise_interrupt(*arguments):
        steps.append(None)
        if len(steps) == 25:
            raise KeyboardInterrupt
        return backward(*arguments)

    monkeypatch.setattr(lora, "_accumulate_gradients", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(records, tmp_path / "cut", **options)
    assert train(records, tmp_path / "cut", **options).learned.weights == uninterrupted.weights
    assert len(steps) == 25 + 48 - 20
    assert {path.suffix for path in (tmp_path / "cut").iterdir()} == {".json", ".safetensors"}

    resumed = Estimator(model, **OPTIONS, methods=[tmp_path / "whole", "normalised_probability"]).score(
        make_rows(range(4))
    )
    for actual, before in zip(resumed, records, strict=False):
        assert (actual.answer, actual.answer_logprobs) == (
            before.answer,
            pytest.approx(before.answer_logprobs, abs=1e-4),
        )
    assert [record.confidence > 0.5 for record in resumed] == [False, True] * 2


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_failed_overwrite_preserves_previous_score(records, probe, tmp_path, monkeypatch):
    directory = probe.output_directory.copy(tmp_path / "apples")
    overlong = [replace(record, answer="apples " * 9000) for record in records[:1]] + list(records[1:])
    with pytest.raises(ConsensusError, match=records[0].id):
        train(overlong, directory, overwrite=True, dtype="float32")
    assert read_files(directory) == read_files(probe.output_directory)

    monkeypatch.setattr(lora, "_accumulate_gradients", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(records, directory, kind="tuned", overwrite=True, dtype="float32")
    assert read_files(directory) == read_files(probe.output_directory)

    train(records, directory, kind="temperature", overwrite=True, dtype="float32")
    assert ([path.name for path in directory.iterdir()], TrainedScore.from_directory(directory).kind) == (
        ["score.json"],
        "temperature",
    )


@pytest.mark.parametrize("file_name", ["probe.safetensors", "score.json"])
def test_interrupted_commit_installs_new_score(records, probe, tmp_path, monkeypatch, file_name):
    directory, rename = probe.output_directory.copy(tmp_path / "apples"), Path.replace

    def interrupt_once(source, target):
        if target == directory / file_name:
            monkeypatch.undo()
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train(records[:100], directory, overwrite=True, dtype="float32")
    assert len(TrainedScore.from_directory(directory).trained_on) == 100


def test_too_few_labels_are_rejected_despite_stale_temporary_file(run_cli, records):
    Path("probe").mkdir()
    Path("probe", ".score.json.draft").write_text("{")
    Path("few.jsonl").write_text("\n".join(json.dumps(record.to_dict()) for record in records[:20]))
    assert_cli_error(run_cli("train few.jsonl -o probe"), "50 answers")


def test_signature_lists_estimator_options():
    parameters = inspect.signature(train, eval_str=True).parameters
    assert parameters.keys() >= {"data", "output", "kind", *inspect.signature(Estimator).parameters}
    assert parameters["model"].kind is inspect.Parameter.KEYWORD_ONLY


def test_probe_on_noise_has_chance_held_out_auroc():
    generator = np.random.default_rng(0)
    features, labels = generator.normal(size=(300, 2000)).astype(np.float32), generator.random(300) < 0.5
    fitted_probe = fit_probe(features, labels * 1.0, assign_folds(np.arange(300), 0), informative_count=2)
    assert evaluate(confidence=fitted_probe.held_out, correct=labels, resamples=0).methods["confidence"]["auroc"] < 0.6
