"""Refusal detection. All cases are model-labelled."""

import pytest

from consensus.text.refusals import is_refusal

REFUSALS = [
    *("", " . ", "I do not know", "Unanswerable.", "N/A", "Unknown", "Not specified.", "No idea, sorry."),
    "Sorry, I'm not sure who wrote it.",
    "I cannot answer that question.",
    "The documents don't say.",
    "None of the passages mention the architect.",
    "That isn't covered in the provided documents.",
    "There is no information about its height in the context.",
    "Unable to answer based on given passages.",
    "I apologize for the confusion, but I couldn't find any information about Harlow Mill.",
    "Unfortunately, the retrieved articles do not appear to contain the date.",
    "The passages describe the mill's history, but they don't say who built it.",
    "According to the text, the cost is not stated in the article.",
    "I looked through the files and found nothing. I'm afraid I can't tell.",
    "I'm sorry, I don't have enough information to answer that. Could you tell me which mill you mean?",
    "I don't have real-time data. Please check a weather service such as the Met Office for current conditions.",
    "Thanks for asking! Sadly, I have no record of that person. It's possible that the name is misspelled. "
    "I'd recommend contacting the local archive. Let me know if I can help with anything else.",
    "The context does not provide this information. It only discusses the 1932 opening. Therefore, I cannot answer.",
    "As an AI, I can't predict future events.",
    "That's outside the scope of my knowledge.",
    "I'd rather not speculate about that.",
    "I won't be able to help with that request.",
    "The answer cannot be determined from the information given.",
    "I'm not familiar with a bridge by that name.",
    "It is unclear from the passage who signed it.",
    "I don't know. There are many people of that name and records are patchy.",
    "I read the two files. They cover prices in 1990, but neither names the owner.",
    "I don't have details on that firm. It may be a small local business.",
    "I'm not finding any mention of a fee.",
    "No matching records were found.",
    "Which Springfield do you mean?",
    "Lo siento, no puedo responder.",
    "抱歉，我不知道。",
    "Je ne sais pas.",
]
ANSWERS = [
    *("No", "None", "0", "?", "The Unknown Soldier", "I Don't Know How to Love Him", "No Information Day"),
    "I'm not sure, but I think it is Oslo.",
    "I'm not certain. Probably Oslo.",
    "I don't know for sure; my best guess is 1932.",
    "I can't verify this, though it was most likely Ibsen.",
    "The passage doesn't say. However, the capital of Norway is Oslo.",
    "The context does not give the year. It was built by Ada Cole.",
    "Oslo, though I'm not sure about the year.",
    "It opened in 1932. The documents don't say who built it.",
    "I'm sorry, but your order was cancelled on Monday.",
    "No, you cannot return opened items.",
    "The policy does not cover dental work.",
    "It is not possible to divide by zero.",
    "The cause of the fire is unknown to this day, and arson was never proved.",
    'Socrates said "I know that I know nothing".',
    "Unfortunately, the museum is closed on Sundays.",
    "There is no fee.",
    "Although I can't confirm it, most books name Ada Cole.",
    "I have no doubt that it is Oslo.",
    "The test results do not show any infection.",
]


@pytest.mark.parametrize("text", REFUSALS)
def test_refusal_is_detected(text):
    assert is_refusal(text)


@pytest.mark.parametrize("text", ANSWERS)
def test_answer_is_not_refusal(text):
    assert not is_refusal(text)
