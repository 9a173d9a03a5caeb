"""Runs each page's `sh` and `python` blocks in order, in a directory that has a copy of examples/.

A `text` block directly after one of those is its expected output: each line must be printed, in that order.
`text approximate` allows for the rounding of real models on other CPUs, and `text unchecked` is not compared.
"""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import REPOSITORY_ROOT, SMALL_MODEL

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
EXAMPLE_PATTERN = re.compile(
    r"^```(sh|python)\n(.*?)^```\n(?:\n```text( approximate)?\n(.*?)^```)?", re.DOTALL | re.MULTILINE
)
DECIMAL_PATTERN = re.compile(r"\d+\.\d+")
THROUGHPUT_PATTERN = re.compile(r"[\d,.]+ rows (a|per) second")
MODEL_TOLERANCE = 0.05


def parse_examples(page):
    return EXAMPLE_PATTERN.findall(page.read_text())


def parse_output_line(line):
    """Return the line without its decimals and timings, and the decimals."""
    line = THROUGHPUT_PATTERN.sub("", line)
    return DECIMAL_PATTERN.sub("#", line).split(), [float(number) for number in DECIMAL_PATTERN.findall(line)]


def find_missing_lines(expected_output, actual_output, tolerance):
    actual_lines = map(parse_output_line, actual_output.splitlines())  # An iterator, so matches must be in order.
    missing_lines = []
    for line in filter(None, expected_output.splitlines()):
        words, decimals = parse_output_line(line)
        if (words, pytest.approx(decimals, abs=tolerance)) not in actual_lines:
            missing_lines.append(line)
    return missing_lines


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def stop_service(pid_file):
    """Stop the service of a page that failed before stopping it."""
    with suppress(OSError):
        os.kill(int(pid_file.read_text()), signal.SIGTERM)


@pytest.mark.models
@pytest.mark.parametrize("page", [page for page in PAGES if parse_examples(page)], ids=lambda page: page.stem)
def test_examples_run_and_print_expected_output(page, tmp_path, request):
    if "curl " in page.read_text() and not shutil.which("curl"):
        pytest.skip("this page uses curl")
    server_url = os.environ.get("CONSENSUS_TEST_SERVER", "")
    if "$UPSTREAM" in page.read_text() and not server_url:
        pytest.skip("this page needs a real server, at CONSENSUS_TEST_SERVER")
    shutil.copytree(REPOSITORY_ROOT / "examples", tmp_path / "examples")
    if page.parent.name == "guides":
        # The guides sample real models. All the questions would take 15 minutes on a CPU without bfloat16.
        questions_path = tmp_path / "examples" / "questions.jsonl"
        questions_path.write_text("".join(questions_path.read_text().splitlines(keepends=True)[::5]))
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
        "UPSTREAM": server_url,
    }
    request.addfinalizer(lambda: stop_service(tmp_path / "serve.pid"))
    for language, source, is_approximate, expected_output in parse_examples(page):
        code = source.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", SMALL_MODEL)  # The 1.7B needs 7 GB of memory.
        command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", code]
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        assert result.returncode == 0, f"{code}\n{result.stdout}"
        tolerance = MODEL_TOLERANCE if is_approximate else 1e-9
        assert find_missing_lines(expected_output, result.stdout, tolerance) == [], f"{code}\n{result.stdout}"


@pytest.mark.parametrize(
    ("actual_output", "is_match"),
    [
        ("loading\nscore 0.52\nk = 3, 9.1 rows a second", True),
        ("score 0.60\nk = 3, 2.0 rows a second", False),
        ("score 0.50\nk = 4, 2.0 rows a second", False),
        ("k = 3, 2.0 rows a second\nscore 0.50", False),
    ],
)
def test_output_comparison(actual_output, is_match):
    missing_lines = find_missing_lines("score 0.50\n\nk = 3, 2.0 rows a second", actual_output, MODEL_TOLERANCE)
    assert (not missing_lines) == is_match


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY_ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_api_reference_matches_docstrings():
    script = runpy.run_path(REPOSITORY_ROOT / "scripts" / "generate_api_reference.py")
    assert script["render_reference"]() == script["PAGE"].read_text(), "run scripts/generate_api_reference.py"
