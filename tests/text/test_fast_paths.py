"""Each shortcut gives the result of the general code that it bypasses."""

import re
import time
from itertools import product

import pytest

from consensus import Estimator, Judge
from consensus.core.relations import DIFFERENT, SAME
from consensus.text import segmentation
from consensus.text.keywords import has_keyword, has_substring
from consensus.text.structured import canonicalize_code, extract_json_fields
from consensus.text.values import datetimes


@pytest.mark.parametrize(
    ("text", "expected"), [("Twenty-ONE", True), ("(one)", True), ("someone", False), ("one1", False), ("", False)]
)
def test_keyword_is_a_whole_word_in_any_case(text, expected):
    assert has_keyword(text, frozenset({"one"})) is expected


def test_substring_ignores_case():
    assert has_substring("See Passage1", ("doc", "passage"))
    assert not has_substring("See page 1", ("doc", "passage"))


def test_dates_match_dateparser(monkeypatch):
    formats = ("{0} Sept. {1}", "February {0}, {1}", "{0}th of mar", "May {1}", "{1}-02-{0}", "{1}/13/{0}")
    texts = {pattern.format(day, year) for pattern, day, year in product(formats, (1, 29, 31), (2000, 2021))}
    matches = [datetimes.DATETIME_PATTERN.search(text) for text in texts]
    parsed = list(map(datetimes.parse_datetime, matches))
    monkeypatch.setattr(datetimes, "_parse_unambiguous_date", lambda match: None)
    assert parsed == list(map(datetimes.parse_datetime, matches))
    assert sum(map(bool, parsed)) > len(texts) / 2


@pytest.mark.parametrize(
    "text", ["Aa bb; Cc: Dd | Ee - Ff", "So I) Foo II) Bar", "It is late! Go", "晚了。走吧", "Done."]
)
def test_sentences_match_sentencex(text, monkeypatch):
    spans = segmentation._segment_text(text, 0, len(text))
    monkeypatch.setattr(segmentation, "_INNER_TERMINATOR_PATTERN", re.compile(""))
    assert spans == segmentation._segment_text(text, 0, len(text))


def test_code_block_with_many_spaces_takes_linear_time():
    text, start_time = "```python\nx = 1" + " " * 20_000 + "+ 2\n```", time.process_time()
    assert (canonicalize_code(text), extract_json_fields(text)) == ("x = 1 + 2", ())
    assert time.process_time() - start_time < 1


def test_judge_receives_each_pair_once():
    requested_pairs = []

    class RecordingJudge(Judge):
        def relate(self, pairs):
            requested_pairs.extend(pairs)
            return [SAME if pair.first == pair.second else DIFFERENT for pair in pairs]

    row = {"question": "Which city?", "answer": "Lyon", "samples": ["Lyon", "Paris", "Nice", "Lyon"]}
    [record] = Estimator(cluster=RecordingJudge()).score([row])
    assert record.entailment == [1, 0, 0, 1]
    assert len(requested_pairs) == len(set(requested_pairs))
