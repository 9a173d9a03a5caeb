import errno
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import MOCK_OPTIONS, assert_cli_error, read_jsonl

from consensus import MockBackend
from consensus.core.config import Settings
from consensus.jobs.journal import Journal, RowState
from consensus.jobs.manifest import build_model_manifest
from consensus.pipeline.model_pool import ModelPool, ResourceRequirements

COMMAND = f"score questions.jsonl -o out.jsonl {MOCK_OPTIONS}"
# Runs the CLI in a subprocess that sends itself SIGKILL on a question containing argv[1].
CRASHING_SCRIPT = """
import os, sys
from consensus import MockBackend
from consensus.cli import main

generate = MockBackend.generate
MockBackend.generate = lambda self, requests, temperature: (
    os.kill(os.getpid(), 9) if any(sys.argv[1] in r.prompt.question.question for r in requests)
    else generate(self, requests, temperature)
)
sys.exit(main(sys.argv[2:]))
"""


def run_until_crash(crash_trigger, *options):
    return subprocess.run(
        [sys.executable, "-c", CRASHING_SCRIPT, crash_trigger, *COMMAND.split(), *options], capture_output=True
    ).returncode


@pytest.fixture
def expected_output(run_cli, questions_factory):
    questions_factory(50)
    run_cli(f"score questions.jsonl -o expected.jsonl {MOCK_OPTIONS}")
    return Path("expected.jsonl").read_bytes()


def test_resume_reprocesses_only_in_flight_batch(run_cli, expected_output):
    assert run_until_crash("item 25?", "--batch-size", "10") == -9
    assert not Path("out.jsonl").exists()
    assert "20 from an earlier run" in run_cli(COMMAND, "--batch-size 7").err
    assert Path("out.jsonl").read_bytes() == expected_output


def test_crashing_row_is_marked_failed(run_cli, expected_output):
    assert [run_until_crash("item 25?", "--batch-size", "10") for _ in range(4)] == [-9, -9, -9, 1]
    differing = [a for a, b in zip(read_jsonl("out.jsonl"), read_jsonl("expected.jsonl"), strict=True) if a != b]
    assert [(row["id"], row["error"]) for row in differing] == [
        ("q25", "line 26: the process died each time it worked on this row")
    ]


@pytest.mark.parametrize(
    ("fault", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left on device"), 2)]
)
def test_interrupt_or_full_disk_preserves_results(run_cli, expected_output, monkeypatch, fault, status):
    def fail_fsync(_, calls=iter(range(99))):  # noqa: B008
        if next(calls) >= 4:
            raise fault

    with monkeypatch.context() as patched:
        patched.setattr("os.fsync", fail_fsync)
        assert run_cli(COMMAND, "--batch-size 10").status == status
    assert "20 from an earlier run" in run_cli(COMMAND).err
    assert Path("out.jsonl").read_bytes() == expected_output


def test_limit_can_grow_and_completed_job_loads_no_model(run_cli, expected_output, monkeypatch):
    run_cli(COMMAND, "--limit 20")
    assert len(read_jsonl("out.jsonl")) == 20
    run_cli(COMMAND)
    monkeypatch.setattr(MockBackend, "load", None)
    monkeypatch.delattr(MockBackend, "generate")
    assert run_cli(COMMAND).status == 0
    assert Path("out.jsonl").read_bytes() == expected_output


def test_shards_and_samples_match_full_run(run_cli, expected_output):
    for index in range(3):
        run_cli(f"score questions.jsonl -o part{index}.jsonl --shard {index}/3 {MOCK_OPTIONS}")
    assert [read_jsonl(f"part{index}.jsonl") for index in range(3)] == [
        read_jsonl("expected.jsonl")[i::3] for i in range(3)
    ]
    run_cli(COMMAND, "--sample 10")
    sample = read_jsonl("out.jsonl")
    assert sample == [row for row in read_jsonl("expected.jsonl") if row in sample] != read_jsonl("expected.jsonl")[:10]
    assert len(sample) == 10


def test_duplicate_questions_get_unique_ids(run_cli):
    Path("questions.jsonl").write_text('{"question": "Same?"}\n' * 5)
    run_cli(COMMAND, "--batch-size 2")
    assert len({row["id"] for row in read_jsonl("out.jsonl")}) == 5


def test_resume_rejects_incompatible_runs(run_cli, questions_factory, expected_output):
    run_cli(COMMAND, "--limit 5")
    before = Path("out.jsonl").read_bytes()
    assert_cli_error(run_cli(COMMAND, "-k 4 --seed 1"), "k was 10 and is now 4", "seed was 0")
    assert_cli_error(run_cli(COMMAND, "--limit 5 --backend transformers"), "model was 'mock-0.7'")
    assert_cli_error(run_cli(COMMAND, "--shard 1/2"), "shard")
    assert_cli_error(run_cli(COMMAND, "--overwrite --methods degree"), "NLI")
    with Journal(Path("out.jsonl")):
        assert_cli_error(run_cli(COMMAND), "another process")
    questions_factory(50, start=1)
    assert_cli_error(run_cli(COMMAND), "input has changed")
    assert_cli_error(run_cli(f"score questions.jsonl -o ./questions.jsonl --overwrite {MOCK_OPTIONS}"), "is the input")
    assert Path("out.jsonl").read_bytes() == before
    assert run_cli(COMMAND, "--overwrite").status == 0
    assert read_jsonl("out.jsonl")[0]["id"] == "q1"


def test_resume_rejects_changed_prompt_file(run_cli, expected_output):
    Path("prompt.txt").write_text("Q: {{ question }}")
    run_cli(COMMAND, "--prompt prompt.txt --limit 5")
    Path("prompt.txt").write_text("Question: {{ question }}")
    assert_cli_error(run_cli(COMMAND, "--prompt prompt.txt"), "prompt was")


@pytest.mark.parametrize("has_prior_run", [False, True])
def test_unrecognized_output_is_not_overwritten(run_cli, expected_output, has_prior_run):
    if has_prior_run:
        run_cli(COMMAND)
    Path("out.jsonl").write_text("precious")
    assert_cli_error(run_cli(COMMAND), "--overwrite")
    assert Path("out.jsonl").read_text() == "precious"


def test_invalid_rows_become_error_records(run_cli):
    Path("questions.jsonl").write_text(
        '{"question": "One?"}\n\n{"question": \n{"note": "no question"}\n[1]\n{"question": "Two?"}\n'
    )
    result = run_cli(COMMAND)
    rows = read_jsonl("out.jsonl")
    assert (result.status, [row["meta"].get("line") for row in rows]) == (1, [None, 3, 4, 5, None])
    assert "3 rows failed" in result.err
    assert rows[2]["note"] == "no question"


def test_journal_returns_latest_attempt(tmp_path):
    with Journal(tmp_path / "out.jsonl") as journal:
        journal.commit_results([(5, RowState.DONE, b"f"), (0, RowState.RETRY, b"a"), (2, RowState.RETRY, b"c")])
        journal.commit_results([(1, RowState.DONE, b"b")])
        journal.commit_results([(2, RowState.DONE, b"C"), (0, RowState.FAILED, b"A")])
        assert [(row, line) for row, _, line in journal.iter_results()] == [
            (0, b"A\n"),
            (1, b"b\n"),
            (2, b"C\n"),
            (5, b"f\n"),
        ]


def test_manifest_includes_grader_revision(monkeypatch):
    monkeypatch.setattr("consensus.inference.device.resolve_revision", lambda *_: "abc")
    assert build_model_manifest(ModelPool(Settings()), None, ResourceRequirements(needs_grader=True)) == {
        "the revision of nli_model": "abc"
    }
    assert build_model_manifest(ModelPool(Settings()), None, ResourceRequirements()) == {}


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda b: b[:-30], lambda b: b"", lambda b: bytes(len(b)), lambda b: b.replace(b"10 1 {", b"910 1 {")],
)
def test_corrupt_shard_is_reprocessed(run_cli, expected_output, corrupt_bytes, has_checksum):
    run_cli(COMMAND, "--batch-size 10")
    shard = sorted(Path("out.jsonl.journal").glob("*.rows"))[1]
    shard = shard if has_checksum else shard.rename(shard.with_stem(shard.stem[:-9]))
    shard.write_bytes(corrupt_bytes(shard.read_bytes()))
    result = run_cli(COMMAND)
    assert ("is corrupt" in result.err, "40 from an earlier run" in result.err) == (True, True)
    assert Path("out.jsonl").read_bytes() == expected_output


def test_shard_checksum_detects_changed_digit(run_cli, expected_output):
    run_cli(COMMAND)
    [shard] = Path("out.jsonl.journal").glob("*.rows")
    shard.write_bytes(shard.read_bytes().replace(b'"confidence":0.', b'"confidence":1.', 1))
    run_cli(COMMAND)
    assert Path("out.jsonl").read_bytes() == expected_output


@pytest.mark.parametrize("content", [b"\0\0", b"[]", b'{"a": 1}'])
def test_corrupt_journal_metadata_is_handled(run_cli, expected_output, content):
    run_cli(COMMAND, "--limit 20")
    Path("out.jsonl.journal/strikes.json").write_bytes(content)
    assert "20 from an earlier run" in run_cli(COMMAND).err
    for name in ("input.npy", "run.json"):
        Path("out.jsonl.journal", name).write_bytes(content)
        assert_cli_error(run_cli(COMMAND), name, "corrupt")


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
@pytest.mark.parametrize("mode", [0o600, 0o440, 0o666])
def test_resume_preserves_file_modes(run_cli, questions_factory, name, mode):
    command = f"score {questions_factory(20)} -o {name} {MOCK_OPTIONS}"
    run_cli(command, "--limit 5")
    Path(name).chmod(mode)
    assert "Wrote 20 rows" in run_cli(command).err
    assert [stat.S_IMODE(Path(path).stat().st_mode) for path in (name, f"{name}.journal")] == [mode, 0o700]
