"""Claim extraction and main claim selection. All cases are model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from consensus.text.extraction.claims import extract_claims
from consensus.text.extraction.main_claim import extract_main_claim, is_definite_answer, propose_equivalence
from consensus.text.language import is_non_english
from consensus.text.matching.equivalence import check_equivalence_by_rule
from consensus.text.stemming import extract_stems
from consensus.text.structured import canonicalize_code


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Oslo", ["Oslo"]),
        ("Hi there! It opens at **nine** [2]. Would you like directions?", ["It opens at nine."]),
        ("According to passage 2, it is red. It is tall (Passage 1).", ["it is red.", "It is tall."]),
        ("## Steps\nDo this:\n1. Boil water.\n2. Add tea.\n\nHope this helps!", ["Boil water.", "Add tea."]),
        ("Take it with food. Please consult your doctor first.", ["Take it with food."]),
        ("It costs $5. The documents don't say when it opens.", ["It costs $5."]),
        (
            '{"user": {"firstName": "Ada", "admin": false}, "tags": [1]}',
            ["user first Name: Ada", "user admin: no", "tags: 1"],
        ),
        ("Run this:\n```sh\nls. Then\n```\nIt lists files.", ["```sh\nls. Then\n```", "It lists files."]),
    ],
)
def test_extract_claims(reply, expected):
    assert [claim.text for claim in extract_claims(reply)] == expected


def test_claim_records_antecedent():
    first, second, item = extract_claims("Ada built the mill. She sold it.\nIt has:\n- two wheels")
    assert (first.antecedent, second.antecedent, item.antecedent, item.is_list_item) == (
        "",
        "Ada built the mill.",
        "It has:",
        True,
    )


def test_json_field_span_covers_key_and_value():
    reply = '```json\n{"a": "x: \\"y\\"", "b": [true, 2.5]}\n```'
    assert [reply[claim.start : claim.end] for claim in extract_claims(reply)] == ['"a": "x: \\"y\\""', "true", "2.5"]


@given(st.text('ab A.,\n-*{}":1[]`', max_size=60) | st.just("word " * 500))
def test_claim_spans_are_bounded(reply):
    assert all(
        0 <= claim.start <= claim.end <= len(reply) and claim.end - claim.start <= 420
        for claim in extract_claims(reply)
    )


@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        (
            "What is the capital of Peru?",
            "Peru is large. The capital of Peru is Lima [1].",
            "The capital of Peru is Lima.",
        ),
        ("How long is the tour?", "We run guided tours daily. Each takes 90 minutes.", "Each takes 90 minutes."),
        ("Is it open?", "No. It is open only on Sundays.", "No. It is open only on Sundays."),
        ("Is it open?", "No, it is shut today. It opens on Sundays.", "No, it is shut today."),
        ("Which colours?", "They are:\n- red\n- white\n- blue", "red, white and blue"),
    ],
)
def test_extract_main_claim(question, reply, expected):
    assert extract_main_claim(question, reply) == expected


@pytest.mark.parametrize(
    ("question", "first", "second", "expected"),
    [
        ("What is the capital of Peru?", "Lima", "It is Lima, founded by Pizarro.", True),
        (
            "What is the capital of Peru?",
            "Lima is the capital, on the Pacific.",
            "That is Lima, home of San Marcos.",
            True,
        ),
        ("What is the capital of Peru?", "It is Cusco, not Lima.", "It is Lima.", None),
        ("What is the capital of Peru?", "Cusco is the capital, and Lima is second.", "Lima", None),
        ("What is the capital of Peru?", "It is Cusco, although Lima is larger.", "It is Lima.", None),
        ("In which country is Cusco?", "Cusco lies in the Andes of southern Peru.", "Peru", True),
        ("Who directed Jaws?", "The 1975 film was directed by Spielberg.", "Spielberg directed it for MCA.", True),
        ("Who sang it?", "It was Lennon.", "It was Lennon and McCartney.", None),
        ("Who sang it?", "Lennon", "John Lennon", None),
        ("Is the pool heated?", "Yes!", "The pool is heated.", True),
        ("Is the pool heated?", "Yes, all year.", "The pool is not heated.", False),
    ],
)
def test_propose_equivalence(question, first, second, expected):
    assert propose_equivalence(question, first, second) is propose_equivalence(question, second, first) is expected


def test_evasive_or_hedged_answer_is_not_definite():
    question = "Who is the mayor of Leeds?"
    assert [
        is_definite_answer(question, text) for text in ("Leeds has a mayor.", "It could be Ann or Bob.", "It is Ann.")
    ] == [
        False,
        False,
        True,
    ]
    assert not is_definite_answer("How many rooms has it?", "It has a number of rooms.")
    assert is_definite_answer("Which is larger, Leeds or York?", "Leeds is larger.")


def test_quoting_passage_in_question_is_not_restatement():
    passage = "The mill opened in 1820 and ground barley for three villages. Its wheel was cast in Derby."
    assert is_definite_answer(f"Where was the wheel cast? {passage}", "The wheel was cast in Derby.")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ('{"a": 1, "b": "X"}', '```json\n{"b": "x", "a": 1.0}\n```', True),
        ('{"a": 1, "b": 2}', '{"a": 2, "b": 1}', False),
        ('{"a": true}', '{"a": 1}', False),
        ("SELECT a FROM t WHERE b = 'X';", "```sql\nselect a\nfrom t -- all\nwhere b='X'\n```", True),
        ("SELECT a FROM t WHERE b = 'X'", "SELECT a FROM t WHERE b = 'x'", False),
        ("```python\nx = (1+2)  # sum\n```", "```py\nx = 1 + 2\n```", True),
        ("```js\nf(a, b)\n```", "```js\nf(b, a)\n```", False),
        ("tea, milk and sugar", "sugar, tea, milk", True),
        ("tea, milk and sugar", "tea and milk", None),
    ],
)
def test_equivalence_of_json_code_and_lists(first, second, expected):
    assert check_equivalence_by_rule("", first, second) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[
            ("Wie hoch ist der Turm?", True),
            ("Quelle est la capitale du Pérou ?", True),
            ("Wer schrieb Faust?", True),
            ("Was kostet Versand?", True),
            ("¿Hay descuento?", True),
            ("Quien pinto Guernica", True),
            ("Где это?", True),
            ("这是哪里？", True),
        ],
        *[
            ("Who wrote El Amor en los Tiempos del Cólera?", None),
            ("What is the meaning of 東京?", False),
            ("Los Angeles mayor", None),
            ("Is it open?", False),
            ("Refund policy?", None),
            ("2+2?", None),
        ],
    ],
)
def test_non_english_detection(text, expected):
    assert bool(is_non_english(text)) == bool(expected)


def test_prose_starting_with_select_is_not_sql():
    assert not canonicalize_code("Select **Bluetooth** in the menu.")
    assert canonicalize_code("select * from orders")


def test_acronym_is_not_a_stop_word():
    assert extract_stems("The US") == extract_stems("The U.S.") == ("us",)
    assert extract_stems("Tell us") == ("tell",)


def test_stemming_merges_only_inflections():
    assert extract_stems("She studies refunded orders") == extract_stems("study refunds ordering")
    for first, second in (("hyperthermia", "hypertension"), ("international", "internet"), ("Australia", "Austria")):
        assert extract_stems(first) != extract_stems(second)
