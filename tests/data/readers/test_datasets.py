import sys
from pathlib import Path

import datasets
import pytest
from helpers import write_jsonl

from consensus import ConsensusError, evaluate
from consensus.core.config import Settings
from consensus.data.readers.inputs import open_input


def read_questions(path, split=None):
    return [row.cells["question"] for _, row in open_input(path, Settings(split=split))]


def make_dataset(*questions):
    return datasets.Dataset.from_dict({"question": list(questions)})


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_saved_dataset_requires_split_only_if_it_has_several():
    datasets.DatasetDict(train=make_dataset("A?", "B?"), test=make_dataset("C?")).save_to_disk("quiz")
    with pytest.raises(ConsensusError, match="quiz has the splits train, test; choose one with --split"):
        read_questions("quiz")
    with pytest.raises(ConsensusError, match="no split 'tset'; did you mean 'test'"):
        read_questions("quiz", "tset")
    assert read_questions("quiz", "test") == read_questions("quiz/test") == ["C?"]
    assert read_questions("quiz", "all") == read_questions("quiz", "train+test") == ["A?", "B?", "C?"]


def test_saved_dataset_is_read_across_batches_and_shards():
    questions = [f"Question {number}?" for number in range(2100)]
    make_dataset(*questions).save_to_disk("quiz", num_shards=3)
    assert read_questions("quiz") == questions


@pytest.mark.parametrize(("columns", "expected"), [({}, ["yes", None]), ({"choices": [["x", "y"]] * 2}, [1, -1])])
def test_class_label_becomes_its_name_unless_it_indexes_choices(columns, expected):
    dataset = datasets.Dataset.from_dict({"question": ["A?", "B?"], "answer": [1, -1]} | columns)
    dataset.cast_column("answer", datasets.ClassLabel(names=["no", "yes"])).save_to_disk("quiz")
    assert [row.cells["answer"] for _, row in open_input("quiz", Settings())] == expected


@pytest.mark.parametrize(
    ("url", "expected_arguments"),
    [
        ("hf://acme/quiz", (None, None, None)),
        ("hf://datasets/acme/quiz@v2/rc.nocontext/", ("rc.nocontext", "v2", None)),
        ("hf://datasets/acme/quiz/data/part.parquet", (None, None, "data/part.parquet")),
    ],
)
def test_hub_url_selects_configuration_revision_or_file(monkeypatch, url, expected_arguments):
    def load_dataset(path, name, revision, data_files, split):
        assert (path, (name, revision, data_files)) == ("hf://datasets/acme/quiz", expected_arguments)
        return make_dataset(f"From {split}?")

    monkeypatch.setattr(datasets, "get_dataset_split_names", lambda **_: ["train", "test"])
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_questions(url, "test") == ["From test?"]
    with pytest.raises(ConsensusError, match="has the splits train, test"):
        read_questions(url)


def test_errors_name_their_remedy(monkeypatch):
    with pytest.raises(ConsensusError, match="expected hf://datasets/OWNER/NAME"):
        read_questions("hf://datasets/quiz")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ConsensusError, match="install the datasets extra"):
        read_questions("hf://acme/quiz")


@pytest.mark.parametrize(
    ("first_name", "second_name", "split"),
    [
        ("train.jsonl", "validation.jsonl", "validation"),
        ("quiz_train.jsonl", "quiz-dev-v2.jsonl", "dev"),
        ("train/0.jsonl", "test/0.jsonl", "test"),
        ("split=train/0.jsonl", "split=test/0.jsonl", "test"),
        ("test_a-00000-of-00001.jsonl", "test_b-00000-of-00001.jsonl", "test_b"),
    ],
)
def test_directory_splits_are_not_merged_silently(first_name, second_name, split):
    for name, question in ((first_name, "First?"), (second_name, "Second?")):
        Path("quiz", name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(Path("quiz", name), [{"question": question}])
    with pytest.raises(ConsensusError, match="choose one with --split"):
        read_questions("quiz")
    assert read_questions("quiz", split) == ["Second?"]
    assert sorted(read_questions("quiz", "all")) == ["First?", "Second?"]


def test_directory_without_splits_is_merged():
    Path("logs").mkdir()
    for name in ("latest", "constraints"):
        write_jsonl(f"logs/{name}.jsonl", [{"question": name}])
    assert read_questions("logs") == ["constraints", "latest"]
    with pytest.raises(ConsensusError, match="logs has none; got 'test'"):
        read_questions("logs", "test")


def test_evaluate_reads_one_split():
    Path("scores").mkdir()
    write_jsonl("scores/train.jsonl", [{"confidence": "unreadable", "correct": 1}])
    write_jsonl("scores/test.jsonl", [{"confidence": 0.9, "correct": 1}, {"confidence": 0.2, "correct": 0}])
    actual, expected = (
        evaluate({"scores": path}, split="test", resamples=0) for path in ("scores", "scores/test.jsonl")
    )
    assert actual.table() == expected.table()
