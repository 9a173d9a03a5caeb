import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from consensus.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the slowest file first, so that the other worker runs the remaining tests meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs the CLI in-process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()
        status = main([word for argument in arguments for word in _split_argument(argument)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=lambda: json.loads(out))

    return run_command


def _split_argument(argument):
    """Split a string on whitespace. A list is passed through as separate arguments."""
    return argument if isinstance(argument, list) else str(argument).split()


@pytest.fixture
def questions_factory(tmp_path):
    """A function that writes a file of numbered questions with gold answers."""

    def write_questions(count, name="questions.jsonl", start=0):
        rows = (
            {
                "id": f"q{n}",
                "question": f"What is item {n}?",
                "answers": [f"Thing{chr(97 + n % 26)}"],
                "topic": "ab"[n % 2],
            }
            for n in range(start, start + count)
        )
        Path(tmp_path, name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write_questions


@pytest.fixture(scope="session")
def nli_judge():
    from consensus.core.config import Settings
    from consensus.semantics.judges.nli import NLIJudge

    return NLIJudge(Settings().nli_model)
