"""Answer extraction from replies. All cases are model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from consensus.core.records import Generation
from consensus.text.extraction.answer import extract_answer, extract_generated_answer
from consensus.text.extraction.choices import match_choice
from consensus.text.reasoning_tags import strip_reasoning

QUANTITY_QUESTION = "Tom has 4 boxes of 6 pens. How many pens has he?"
KINDS = ["short", "sentence", "choice", "reasoning", "long"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>\nBergen? No.\n</think>\n\nOslo", "Oslo"),
        ("<THOUGHT>Bergen?</THOUGHT> Oslo", "Oslo"),
        ("<scratchpad>Bergen</scratchpad>\n<response>Oslo</response>", "Oslo"),
        ("◁think▷Bergen◁/think▷Oslo", "Oslo"),
        ("<seed:think>Bergen</seed:think>Oslo", "Oslo"),
        ("<|begin_of_thought|>Bergen<|end_of_thought|><|begin_of_solution|>Oslo<|end_of_solution|>", "Oslo"),
        ("Bergen, perhaps.\n[/THINK]Oslo", "Oslo"),
        ("<think>Bergen</think><think>Or not</think>Oslo", "Oslo"),
        ("Oslo\n<reasoning>Not Bergen.</reasoning>", "Oslo"),
        (
            "<|channel|>analysis<|message|>Bergen?<|end|><|start|>assistant<|channel|>final<|message|>Oslo<|return|>",
            "Oslo",
        ),
        ("analysisWe need the capital.assistantfinalOslo", "Oslo"),
        ("<|channel|>analysis<|message|>Bergen, or", ""),
        ("analysisThe user asks about Oslo, so", ""),
        ("[THINK]Oslo, or", ""),
        ("<think>Oslo</think>", ""),
        ("analysis of variance", "analysis of variance"),
        ("The model writes <think> first.", "The model writes <think> first."),
        ("Oslo\n\nQuestion: And of Sweden?\nAnswer: Stockholm", "Oslo"),
    ],
)
def test_strip_reasoning(reply, expected):
    assert strip_reasoning(reply) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (r"So $\boxed{\frac{\sqrt{1+\frac{1}{2}}}{3}}$.", r"\frac{\sqrt{1+\frac{1}{2}}}{3}"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\[ \boxed{\boxed{24}} \] I hope this helps!", "24"),
        (r"\framebox{24}", "24"),
        (r"$x = \boxed{-3}$ or $x = \boxed{8}$", "-3, 8"),
        (r"We get \boxed{24}. Indeed, \boxed{24}", "24"),
        (r"\boxed{20}. Wait, I miscounted. **Final answer:** 24", "24"),
        (r"The answer is 20. No: $\boxed{24}$", "24"),
        (r"\boxed{24}. The answer is reasonable, as 4 boxes hold more than 6.", "24"),
        ("The answer is 24. So the answer is even.", "24"),
        ("<answer> 24 </answer> Anything else?", "24"),
        ('{"reasoning": "the answer is 4 times 6", "answer": 24}', "24"),
        ('```json\n{"final_answer": "24 \\"pens\\""}\n```', '24 "pens"'),
        ("4 * 6 = 24\n#### 24", "24"),
        ("4 * 6 = <<4*6=24>>24 pens\nA: 24", "24"),
        ("### Final Answer\n\n**24**\n\nFeel free to ask more!", "24"),
        ("**Answer:** 24 pens (4 boxes of 6)", "24 pens"),
        ("Answer: 24. He has 4 boxes.", "24"),
        ("So the answer is 5 - 9 = -4 degrees. I hope that helps!", "-4 degrees"),
        ("3 * 6 = 18. The answer is $1,800.50.", "$1,800.50"),
        ("The answer is 3 million.", "3 million"),
        ("The answer is St. Louis.", "St. Louis"),
        ("The answer is y = 2x + 1.", "y = 2x + 1"),
        ("The answer is 24 because 4 times 6 is 24.", "24"),
        ("The final answer is $24$. I hope it is correct.", "24"),
        ("Therefore, the answer is:\n$$\n\\frac{48}{2}\n$$", r"\frac{48}{2}"),
        ("Die Antwort lautet 24.", "24"),
        ("Multiply them:\n\\[\n4 \\times 6 = 24\n\\]\nLet me know if anything is unclear.", "24"),
        ("Tom has 24 pens in his 4 boxes.", "24 pens"),
        ("With 4 boxes, he has **24** pens.\n\nHappy learning!", "24"),
        ("He has 4 x 6 = 24 pens. That is quite a lot.", "24 pens"),
        ("She has 10-4 apples, so 6 are left.", "6"),
        ("1. Count the boxes: 4.\n2. Multiply by 6 to get 24.", "24"),
        ("He has **24 pens**.\n\nCheck: 24 / 6 = 4", "24 pens"),
        ("**Tom has 24 pens.**\n\nIn detail:\n- Boxes: 4\n- Pens in each: 6", "24 pens"),
        ("He fills 4 boxes, so he has twenty-four pens.", "twenty-four"),
        ("Each box has 6, so 4 * 6 =", ""),
        ("There are 4 boxes, and then", ""),
        (r"So the total is \boxed{2", ""),
    ],
)
def test_extract_final_answer_from_reasoning(reply, expected):
    assert extract_answer(reply, "reasoning", QUANTITY_QUESTION) == expected


def test_refusal_in_reasoning_is_returned_whole():
    reply = "I can't work out how many of the 4 boxes are full. I don't know."
    assert extract_answer(reply, "reasoning", QUANTITY_QUESTION) == reply


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Sure! It is Oslo. Let me know if you need more.", "It is Oslo."),
        ("Oslo\n\nBergen is the second city.", "Oslo"),
        ("Red\nWhite\nBlue", "Red\nWhite\nBlue"),
        ("The colours are:\n- red and white\n- a deep blue", "The colours are:\n- red and white\n- a deep blue"),
        (r"Norway has one capital, so \boxed{Oslo}.", "Oslo"),
        ("It lies on a fjord.\nFinal answer: Oslo", "Oslo"),
        ('{"answer": "Oslo", "sources": [1]}', "Oslo"),
        (
            "Answer: The capital has been Oslo since the union with Denmark ended. It is large.",
            "The capital has been Oslo since the union with Denmark ended. It is large.",
        ),
        ("The answer is not simple. Most say Oslo.", "The answer is not simple. Most say Oslo."),
        ("Happy Feet", "Happy Feet"),
        ("Hello", "Hello"),
    ],
)
def test_extract_answer_with_default_kind(reply, expected):
    assert extract_answer(reply) == expected


@pytest.mark.parametrize(
    ("reply", "kind", "expected"),
    [
        (" Answer: Oslo\n\nIt lies on a fjord.", "short", "Oslo"),
        ("Great question!\nOslo\nIt lies on a fjord.", "short", "Oslo"),
        ("The answer is **Oslo**.", "short", "Oslo"),
        ("<think>Bergen, or", "short", ""),
        ("It is Oslo.\nIt lies on a fjord.", "sentence", "It is Oslo.\nIt lies on a fjord."),
    ],
)
def test_extract_generated_answer(reply, kind, expected):
    assert extract_generated_answer(Generation(reply), kind).text == expected


def test_truncated_reasoning_has_no_answer():
    assert extract_generated_answer(Generation("First 3 * 6 = 18, and then", cut_off=True), "reasoning").text == ""


def test_logprobs_cover_only_answer_tokens():
    tokens = ("2+2", ".", " The", " answer", " is", " 4", "2", ".")
    reply = Generation("".join(tokens), tokens, tuple(-float(n) for n in range(8)))
    assert extract_generated_answer(reply, "reasoning")[:2] == ("42", [-5, -6])


@pytest.mark.parametrize(
    ("reply", "expected_index"),
    [
        *[
            ("B", 1),
            ("(c)", 2),
            ("B. elm", 1),
            ("The answer is C.", 2),
            ("Elm.", 1),
            ("A tall tree", None),
            ("D", None),
        ],
        *[(r"\textbf{(C)}", 2), (r"\(\mathrm{B}\)", 1), ("__B__", 1), ("[B]", 1), ("Option C", 2), ("选B", 1)],
        *[("I would go with B.", 1), ("It is not A. It must be (C).", 2), ("B is the correct one.", 1)],
        *[("A is wrong, so I choose option C", 2), ("Surely the elm, not the oak.", 1), ("Respuesta: C", 2)],
        *[
            ("A. oak is hard\nB. elm is soft\nC. ash is pale\nSo I pick option B.", 1),
            ("[[C]]", 2),
            ("正解はBです。", 1),
        ],
        *[("It isn't C; it's A.", 0), ("La respuesta correcta es la B.", 1)],
        *[("A or B", None), ("A, C", None), ("Either the oak or the elm", None), ("I think a tree", None)],
    ],
)
def test_match_choice(reply, expected_index):
    assert match_choice(reply, ["oak", "elm", "ash"]) == expected_index


@pytest.mark.parametrize(
    ("reply", "labels", "expected_index"),
    [
        ("2", "123", 1),
        ("(3)", "123", 2),
        ("B", "123", 1),
        ("G", "FGH", 1),
        ("B", "FGH", None),
        ("ii", ["i", "ii", "iii"], 1),
    ],
)
def test_match_choice_with_custom_labels(reply, labels, expected_index):
    assert match_choice(reply, ["oak", "elm", "ash"], list(labels)) == expected_index


def test_match_choice_by_value():
    assert match_choice("0.5", [r"\frac{1}{3}", r"\frac{1}{2}"]) == 1


REPLY_FRAGMENTS = [
    *"{}$\n.,=*",
    "\\boxed",
    "\\[",
    "\\]",
    "<think>",
    "</think>",
    "<answer>",
    "Answer:",
    "the answer is ",
    "12",
    " or ",
    "x",
]


@given(st.text() | st.lists(st.sampled_from(REPLY_FRAGMENTS)).map("".join), st.sampled_from(KINDS))
def test_answer_consists_of_reply_substrings(reply, kind):
    answer = extract_generated_answer(Generation(reply, tuple(reply), (-1.0,) * len(reply)), kind)
    assert all(part in reply for part in answer.text.split(", "))
    assert len(answer.logprobs) == len(answer.text) or ", " in answer.text
    assert match_choice(reply, ["oak", "12"]) in (0, 1, None)
