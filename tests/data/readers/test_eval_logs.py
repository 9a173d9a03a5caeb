"""The fixtures follow the log schemas of lm-evaluation-harness 0.4 and inspect_ai 0.3."""

import json
import zipfile
from pathlib import Path

import pytest
from helpers import assert_cli_error, read_jsonl, write_jsonl

TIMESTAMP = "2027-01-31T12-00-00.000001"


def make_lm_eval_sample(replies, filtered_reply, filter_name="first"):
    return {
        "doc_id": 0,
        "doc": {"question": "Longest river?"},
        "target": "Nile",
        "arguments": {"gen_args_0": {"arg_0": "Q: Longest river?\nA:", "arg_1": {"until": ["\n"]}}},
        "resps": [replies],
        "filtered_resps": [filtered_reply],
        "filter": filter_name,
        "metrics": ["exact_match"],
        "exact_match": float(filtered_reply == "Nile"),
    }


def score_file(run, source):
    assert run("score", source, "-o out.jsonl --cluster exact").status == 0
    return read_jsonl("out.jsonl")


def test_read_lm_eval_directory(run_cli):
    Path("logs").mkdir()
    replies = [" Amazon", " Nile", " Nile", " Congo"]
    write_jsonl(
        f"logs/samples_my_qa_{TIMESTAMP}.jsonl",
        [make_lm_eval_sample(replies, "Nile", "vote"), make_lm_eval_sample(replies, "Amazon")],
    )
    options = {
        f"gen_args_{n}": {"arg_0": "Q: Longest river?\nA:", "arg_1": f" {o}"} for n, o in enumerate(["Po", "Nile"])
    }
    choice = {"arguments": options, "resps": [[["-1.0", "False"]], [["-2.0", "False"]]], "target": "1"}
    choice |= {"filtered_resps": [["-1.0", "False"], ["-2.0", "False"]], "metrics": ["acc"], "acc": 0.0}
    write_jsonl(f"logs/samples_quiz_{TIMESTAMP}.jsonl", [make_lm_eval_sample([], "") | choice])
    Path(f"logs/results_{TIMESTAMP}.json").write_text(
        json.dumps({"results": {}, "configs": {}, "versions": {}}, indent=2)
    )
    generation_row, choice_row = score_file(run_cli, "logs")
    assert (generation_row["id"], generation_row["question"], generation_row["answer"], generation_row["correct"]) == (
        "my_qa:0",
        "Longest river?",
        "Nile",
        True,
    )
    assert generation_row["samples"] == ["Amazon", "Nile", "Congo"]
    assert (choice_row["answer"], choice_row["answers"], choice_row["correct"]) == ("Po", ["Nile"], False)
    assert choice_row["confidence"] == pytest.approx(0.731, abs=1e-3)


def test_single_reply_keeps_answer_and_replays_request(run_cli):
    write_jsonl("log.jsonl", [make_lm_eval_sample([" Nile"], "Nile")])
    assert_cli_error(run_cli("score log.jsonl -o out.jsonl"), "--model")
    run_cli("score log.jsonl -o out.jsonl --backend mock --cluster exact")
    (row,) = read_jsonl("out.jsonl")
    assert (row["answer"], row["messages"][0]["content"]) == ("Nile", "Q: Longest river?\nA:")


def make_inspect_sample(epoch_number, reply):
    message = {
        "role": "assistant",
        "content": [{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": reply}],
    }
    return {
        "id": 7,
        "epoch": epoch_number,
        "input": "Longest river?",
        "target": "Nile",
        "messages": [{"role": "user", "content": "Longest river?"}, message],
        "output": {"choices": [{"message": message}]},
        "scores": {"match": {"value": "C" if reply == "Nile" else "I"}},
        "metadata": {"topic": "rivers"},
    }


@pytest.mark.parametrize("name", ["log.json", "log.eval"])
def test_inspect_epochs_become_samples(run_cli, name):
    header = {"version": 2, "eval": {"task": "quiz"}, "plan": {}}
    samples = [
        make_inspect_sample(2, "Nile"),
        make_inspect_sample(1, "Congo"),
        make_inspect_sample(3, "Nile") | {"error": {"message": "!"}},
        make_inspect_sample(4, "Congo"),
    ]
    Path("log.json").write_text(json.dumps(header | {"samples": samples}, indent=2))
    with zipfile.ZipFile("log.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("header.json", json.dumps(header))
        for sample in samples:
            archive.writestr(f"samples/7_epoch_{sample['epoch']}.json", json.dumps(sample))
    (row,) = score_file(run_cli, name)
    assert (row["id"], row["answer"], row["samples"], row["correct"]) == ("quiz:7", "Congo", ["Nile", "Congo"], False)
    assert (row["answers"], row["metadata_topic"]) == (["Nile"], "rivers")


def test_greedy_repeats_and_epochs_are_not_samples(run_cli):
    Path("logs").mkdir()
    repeated = make_lm_eval_sample([" Nile"] * 3, "Nile")
    repeated["arguments"]["gen_args_0"]["arg_1"]["do_sample"] = False
    write_jsonl("logs/repeats.jsonl", [repeated])
    header = {"eval": {"task": "quiz"}, "plan": {"config": {"temperature": 0.0}}}
    Path("logs/epochs.json").write_text(
        json.dumps(header | {"samples": [make_inspect_sample(n, "Nile") for n in (1, 2, 3)]}, indent=2)
    )
    rows = score_file(run_cli, "logs --backend mock")
    assert [(row["answer"], row["meta"]["samples"]) for row in rows] == [("Nile", "model")] * 2
