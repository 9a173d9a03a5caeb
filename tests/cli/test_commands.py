import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import MOCK_OPTIONS, assert_cli_error

from consensus.core.config import Settings


def test_ask_prints_confidence_and_samples(run_cli):
    record = run_cli("ask", ["Who wrote Emma?"], MOCK_OPTIONS, "--json").json()
    stdout = run_cli("ask", ["Who wrote Emma?"], MOCK_OPTIONS).out
    assert f"Confidence  {record['confidence']:.2f}" in stdout
    assert all(sample in stdout for sample in record["samples"])


def test_ask_does_not_interpret_markup(run_cli):
    stdout = run_cli("ask Who? --answer", ["[red]Oak\x1b[2J"], MOCK_OPTIONS).out
    assert "[red]Oak" in stdout
    assert "\x1b" not in stdout


def test_dry_run_has_no_side_effects(run_cli, questions_factory):
    stdout = run_cli(
        "score", questions_factory(4), "-o out.jsonl --dry-run --model no/such-model --methods agreement,p_true"
    ).out
    assert all(
        part in stdout for part in ("answers -> answers", "topic -> (passed through)", "What is item 0?", "12 requests")
    )
    assert [path.name for path in Path().iterdir()] == ["questions.jsonl"]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("score missing.jsonl -o out.jsonl", ["no file"]),
        ("score questions.jsonl", ["-o"]),
        ("score questions.jsonl -o out.txt", [".jsonl"]),
        ("score questions.jsonl -o out.jsonl -k many", ["integer"]),
        ("score questions.jsonl -o out.jsonl --frobnicate", ["--frobnicate"]),
        ("score questions.jsonl -o out.jsonl --shard 3/3", ["0 to N-1"]),
        ("score questions.jsonl -o out.jsonl --column question", ["NAME=VALUE"]),
        ("score questions.jsonl -o out.jsonl --policy questions.jsonl", ["cannot read the policy"]),
        pytest.param(
            "score questions.jsonl -o out.jsonl --model ./no/such/folder", ["cannot load"], marks=pytest.mark.models
        ),
        pytest.param("score questions.jsonl -o out.jsonl --device abacus", ["abacus"], marks=pytest.mark.models),
    ],
)
def test_invalid_arguments_print_one_line_error(run_cli, questions_factory, arguments, expected_text):
    questions_factory(2)
    assert_cli_error(run_cli(arguments), *expected_text)
    assert [path.name for path in Path().iterdir()] == ["questions.jsonl"]


def test_model_free_commands_do_not_import_torch(run_cli, questions_factory):
    questions_factory(200)
    commands = [
        "--help",
        f"score questions.jsonl -o out.jsonl {MOCK_OPTIONS}",
        "evaluate out.jsonl",
        "calibrate out.jsonl -o policy.json --coverage 0.5",
        "score out.jsonl -o decided.jsonl --policy policy.json",
        "monitor decided.jsonl --policy policy.json",
    ]
    script = f"""
import sys
from consensus.cli import main
assert [main(command.split()) for command in {commands}] == [0] * 6
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("option", "library"), [("--backend vllm", "vllm"), (f"--workers 2 {MOCK_OPTIONS}", "ray")])
@pytest.mark.parametrize(("version", "expected_text"), [((3, 15, 0), "needs Python 3.14"), ((3, 14, 0), "install the")])
def test_missing_extra_prints_one_line_error(
    run_cli, questions_factory, monkeypatch, option, library, version, expected_text
):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.setattr("consensus.core.errors.sys", SimpleNamespace(version_info=version))
    assert_cli_error(run_cli("score", questions_factory(2), "-o out.jsonl", option), expected_text, library)


def test_version_matches_pyproject(run_cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    result = run_cli("--version")
    assert (result.status, result.out) == (0, f"consensus {project['version']}\n")


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_help_shows_whole_defaults_and_no_flag_types(run_cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    text = run_cli("score --help").out
    assert text.startswith("Usage: consensus score [OPTIONS] IN\n")
    assert all(name in text for name in (Settings.model, Settings.nli_model, Settings.embedding_model))
    assert re.search(r"^  --overwrite +Restart", text, re.MULTILINE)
    assert not re.search(r"<bool>|<list|…|[a-z,]\.\.\.$", text + run_cli("--help").out, re.MULTILINE)


def test_missing_command_prints_help(run_cli):
    result = run_cli()
    assert (result.status, result.out) == (2, run_cli("--help").out)


def test_ask_keeps_line_breaks(run_cli):
    stdout = run_cli("ask Who? --answer", ["Jane\r\nAusten"], MOCK_OPTIONS).out
    assert stdout.startswith("Answer      Jane\n            Austen\n")


def test_split_selects_files_of_a_directory(run_cli):
    Path("runs").mkdir()
    for split, row_count in (("train", 3), ("test", 2)):
        Path(f"runs/{split}.csv").write_text("confidence,correct\n" + "0.5,1\n" * row_count)
    assert_cli_error(run_cli("evaluate runs"), "--split")
    assert run_cli("evaluate runs --split test --resamples 0 --json").json()["n"] == 2
    assert all("--split" in run_cli(command, "--help").out for command in ("calibrate", "monitor", "grade", "train"))
