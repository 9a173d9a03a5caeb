import re
from pathlib import Path

import pytest
from helpers import make_mock_estimator, write_jsonl

from consensus import evaluate
from consensus.report import all_figures, write_report

INJECTION_TEXT = "<script>alert(1)</script> $\\x$"


def make_records():
    rows = [
        {"question": f"{INJECTION_TEXT} {n}", "answers": ["Oslo"], "topic": f"{INJECTION_TEXT}{n % 2}"}
        for n in range(80)
    ]
    return make_mock_estimator(methods="agreement,sequence_probability").score(rows)


def test_report_is_self_contained_and_escaped(run_cli):
    write_jsonl("scored.jsonl", [record.to_dict() for record in make_records()])
    assert (
        run_cli("evaluate scored.jsonl --resamples 100 --by topic --report report.html --figures figures").status == 0
    )
    page = Path("report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert {url[:5] for url in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:"}
    assert page.index("ranks best") < page.index("<table") < page.index("most confident wrong")
    assert {"risk-coverage.svg", "reliability-agreement.png"} <= {path.name for path in Path("figures").iterdir()}
    pdf = Path("figures/ranking.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf


@pytest.fixture
def skip_figures(monkeypatch):
    monkeypatch.setattr("consensus.report.html.all_figures", lambda evaluation: {})


def test_unsupported_spans_are_marked_and_escaped(tmp_path, skip_figures):
    rows = [record.to_dict() for record in make_records()]
    claims = [
        {"text": "It is big.", "start": 0, "end": 10, "confidence": 0.9, "spans": [[6, 9]]},
        {"text": "🙂 <b>Oslo</b> & <i>9.", "start": 11, "end": 32, "confidence": 0.1, "spans": [[13, 24], [27, 31]]},
    ]
    rows[0] |= {"answer": "It is big. 🙂 <b>Oslo</b> & <i>9. Yes.", "sentences": claims}
    rows[1] |= {"answer": rows[0]["answer"], "sentences": [claims[0], claims[1] | {"spans": []}]}
    write_report(evaluate(rows, resamples=0), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (
        '<p>It is big. <mark>🙂 <mark class="unsupported">&lt;b&gt;Oslo&lt;/b&gt;</mark> &amp; '
        '<mark class="unsupported">&lt;i&gt;9</mark>.</mark> Yes.</p>'
    ) in page
    assert "<p>It is big. <mark>🙂 &lt;b&gt;Oslo&lt;/b&gt; &amp; &lt;i&gt;9.</mark> Yes.</p>" in page


@pytest.mark.parametrize("samples", [None, ["Oslo", "Bergen"]])
def test_report_has_ids_line_breaks_and_confusion_matrix(tmp_path, skip_figures, samples):
    record = {"question": "", "answer": "1. Oslo\n2. Bergen", "samples": samples, "meta": {"format": 2}}
    rows = [
        record | {"id": f"<row {index}>", "confidence": confidence, "confidence_by": {}, "correct": is_correct}
        for index, (confidence, is_correct) in enumerate([(0.9, True), (0.8, True), (0.3, False), (0.2, True)])
    ]
    write_report(evaluate(rows, resamples=0), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<tr><td>shown</td><td>2</td><td>0</td></tr><tr><td>withheld</td><td>1</td><td>1</td></tr>" in page
    assert "id <code>&lt;row 2&gt;</code>" in page
    assert "1. Oslo\n2. Bergen" in page
    assert re.search(r"\.mistake p {[^}]*white-space: pre-wrap", page)
    assert ("sampl" in page.casefold()) == bool(samples)


def test_figures_plot_computed_values():
    evaluation = evaluate(make_records(), resamples=0)
    points = all_figures(evaluation)["reliability/agreement"].axes[0].lines[-1]
    assert list(points.get_ydata()) == [
        reliability_bin.accuracy for reliability_bin in evaluation.methods["agreement"].raw.bins
    ]
    assert "<script" not in evaluate(make_records(), by="topic", resamples=0)._repr_html_()
