"""Passages that an application has inserted into a prompt."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from consensus import Estimator
from consensus.core.records import Record
from consensus.semantics.claims.conversation import get_background, get_passages, get_question, list_evidence_sources
from consensus.text.extraction.prompt_passages import split_prompt

FIRST, SECOND = "The ferry to Holm leaves at 9:40 on weekdays.", "Bicycles travel free of charge on every crossing."
QUESTION = "When does the ferry leave?"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Use the text in <context></context>.\n<context>\n{0}\n</context>\n{2}", [FIRST]),
        ('<documents><doc id="1">{0}</doc>\n<doc id="2">{1}</doc></documents>{2}', [FIRST, SECOND]),
        ("<document><source>a.pdf</source><document_content>{0}</document_content></document>{2}", [FIRST]),
        ("Context information is below.\n---------\n{0}\n---------\nQuery: {2}\nAnswer:", [FIRST]),
        ('Answer from the articles.\n"""\n{0}\n"""\n"""\n{1}\n"""\n{2}', [FIRST, SECOND]),
        ("Question: {2}\nContext: {0}\n\n{1}", [f"{FIRST}\n\n{SECOND}"]),
        ("Document 1:\n{0}\n\nDocument 2:\n{1}\n\n{2}", [FIRST, SECOND]),
        ("## Relevant information\n{0}\n## Question\n{2}", [FIRST]),
        ("Use the following pieces of context. Be brief.\n\n{0}\n\nQuestion: {2}", [FIRST]),
        ("{2}\n\nAnswer using the following information:\n{0}", [FIRST]),
        ("<context>It leaves at 9.</context>{2}", ["It leaves at 9."]),
        ("Kontext:\n{0}\n\nFrage: {2}", [FIRST]),
        ('{{"question": "{2}", "passages": ["{0}"]}}', [json.dumps([FIRST])]),
    ],
)
def test_passages_are_separated_from_question(template, expected):
    passages, remainder = split_prompt(template.format(FIRST, SECOND, QUESTION))
    assert list(passages) == expected
    assert QUESTION in remainder


@pytest.mark.parametrize(
    "prompt",
    [
        "Answer only from the documents. If the context is not enough, say so.",
        "Results arrive in <context></context> tags.\nSources:\nCite each source that you use, by its number.",
        "Context:\n\nQuestion: Does the plan include phone support?",
        "# Context\nI run a bakery and want to announce a new loaf.\n# Task\nWrite a caption.",
        "Source: The file could not be opened today.\nTarget: x\nSource: Your session has now expired again.\nTarget:",
        "Fix this.\n```yaml\ncontext: ./web\ncommand: run the server on port 80 in debug mode\n```",
    ],
)
def test_instructions_examples_and_code_are_not_passages(prompt):
    assert split_prompt(prompt) == ((), prompt)


@given(st.lists(st.sampled_from(["<doc>", "</doc>", "Context:", "\n", "---", "```", "Question:", FIRST]), max_size=25))
def test_split_preserves_all_text(parts):
    prompt = "".join(parts)
    passages, remainder = split_prompt(prompt)
    assert sorted("".join("".join([*passages, remainder]).split())) == sorted("".join(prompt.split()))


def test_follow_up_is_checked_against_earlier_passages():
    contents = {"system": "Be polite.", "user": f"<doc>{FIRST}</doc>Summarize it.", "assistant": "At 9:40."}
    messages = [{"role": role, "content": text} for role, text in [*contents.items(), ("user", QUESTION)]]
    record = Record(id="1", question=QUESTION, messages=messages)
    assert (get_passages(record), get_question(record)) == ((FIRST,), QUESTION)
    assert get_background(record) == ["Be polite.", "<doc>\n</doc>Summarize it."]


@pytest.mark.parametrize(
    ("system_prompt", "expected_sources"), [(f"<doc>{FIRST}</doc>", ["prompt", "samples"]), ("Be brief.", ["samples"])]
)
def test_unanimous_samples_do_not_hide_contradicted_answer(system_prompt, expected_sources):
    answer = "The ferry to Brekke leaves at 11:15."
    messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": QUESTION}]
    [record] = Estimator(cluster="exact").score({"messages": messages, "answer": answer, "samples": [answer] * 3})
    assert list_evidence_sources(record) == expected_sources
    assert (record.confidence < 0.5) == ("prompt" in expected_sources)
