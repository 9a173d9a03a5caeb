import json
import re
from pathlib import Path

from helpers import MOCK_OPTIONS, write_jsonl

ESCAPE_SEQUENCES = "\x1b]0;title\x07\x1b[2J\x9b31m\r"


def test_output_has_no_control_characters(run_cli):
    rows = [
        {
            "id": f"{n}{ESCAPE_SEQUENCES}",
            "question": f"{ESCAPE_SEQUENCES} {n}?",
            "answers": [f"a{ESCAPE_SEQUENCES}"],
            ESCAPE_SEQUENCES: f"{n % 2}{ESCAPE_SEQUENCES}",
        }
        for n in range(60)
    ]
    write_jsonl("in.jsonl", [*rows, {"question": "Which?", "choices": ["a", "b"], "answers": ESCAPE_SEQUENCES + "z"}])
    write_jsonl("twice.jsonl", rows[:1] * 2)
    Path(f"{ESCAPE_SEQUENCES}.csv").write_bytes("question\nWie groß ist Köln?\n".encode("cp1252"))
    results = [
        run_cli("score in.jsonl --dry-run", MOCK_OPTIONS),
        run_cli("score in.jsonl -o out.jsonl", MOCK_OPTIONS),
        run_cli("score twice.jsonl -o no.jsonl", MOCK_OPTIONS),
        run_cli("score", [f"{ESCAPE_SEQUENCES}.csv"], "-o named.jsonl", MOCK_OPTIONS),
        run_cli("evaluate out.jsonl --full --by", [ESCAPE_SEQUENCES]),
        run_cli("evaluate out.jsonl --by nothing"),
        run_cli("calibrate out.jsonl -o policy.json --coverage 0.5 --by", [ESCAPE_SEQUENCES]),
        run_cli("monitor out.jsonl --policy policy.json --by", [ESCAPE_SEQUENCES]),
        run_cli(
            "ask",
            [ESCAPE_SEQUENCES + "Who?", "--answer", ESCAPE_SEQUENCES + "Me", "--context", ESCAPE_SEQUENCES + "You"],
            MOCK_OPTIONS,
        ),
        last := run_cli(
            "ask", [ESCAPE_SEQUENCES + "Who?", "--answer", ESCAPE_SEQUENCES + "Me"], "--json", MOCK_OPTIONS
        ),
    ]
    for result in results:
        assert result.out + result.err
        assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", result.out + result.err), result
    assert json.loads(last.out)["answer"] == ESCAPE_SEQUENCES + "Me"
