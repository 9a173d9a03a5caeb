"""Matching of answers against gold answers. All cases are model-labelled."""

import pytest

from consensus.text.matching.reference import match_gold_answers


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ("It was written by Émile Zola.", "Emile Zola", True),
        ("Zola", "Emile Zola", True),
        ("Emile", "Emile Zola", False),
        ("Gianfranco Zola", "Emile Zola", False),
        ("blue, red and white", "Red, white and blue", True),
        ("red, green and white", "Red, white and blue", False),
        ("1869", "17 November 1869", True),
        ("March 1869", "17 November 1869", False),
        ("1,200.0", "1200", True),
        ("twelve", "12", True),
        ("112", "12", False),
        ("1.2", "12", False),
        ("-12", "12", False),
        ("about 11 years", "10–12 years", True),
        ("Australia", "Austria", False),
        ("granddaughter", "daughter", False),
        ("Vitamin D", "Vitamin A", False),
        ("C", "C++", False),
        ("Louis XVI", "Louis XIV", False),
        ("It is not Oslo.", "Oslo", False),
        ("Mercury", "Mercury (planet)", True),
    ],
)
def test_match_gold_answers(answer, gold, expected):
    assert bool(match_gold_answers("Which is it?", answer, [gold])) is expected


@pytest.mark.parametrize(
    ("question", "answer", "gold"),
    [
        ("Which city?", "It certainly isn't Oslo.", "Oslo"),
        ("Which city?", "Oslo is not the capital; Bergen is.", "Oslo"),
        ("Which city?", "Bergen, not Oslo", "Oslo"),
        ("Which city?", "It is Bergen rather than Oslo.", "Oslo"),
        ("Which city?", "Unlike Oslo, Bergen has that honour.", "Oslo"),
        ("Which city?", "Many people think it is Oslo, but it is Bergen.", "Oslo"),
        ("Which city?", "Oslo or Bergen", "Oslo"),
        ("Which city?", "It is either Bergen or Oslo.", "Oslo"),
        ("Which city?", "Oslo, or maybe Bergen.", "Oslo"),
        ("Which city?", "Oslo, Bergen or Tromsø", "Oslo"),
        ("Which city?", "不是北京，是上海。", "北京"),
        ("Which metal?", "tin or lead", "lead"),
        ("Which year?", "It was built in 1931 or 1932.", "1932"),
        ("Which is taller, Ann or Bob?", "Bob is taller than Ann.", "Ann"),
        ("Which country?", "South Sudan", "Sudan"),
        ("Which country?", "It is Northern Ireland.", "Ireland"),
        ("Which state?", "new mexico", "Mexico"),
        ("Which state is it?", "Kansas City", "Kansas"),
        ("Which office?", "Vice President", "President"),
        ("Is it open?", "No, although yes on Sundays.", "Yes"),
        ("When?", "It fell on 9 November 1988.", "9 November 1989"),
        ("When?", "At 6 am.", "6 pm"),
        ("How far?", "It is about 12 miles away.", "12 km"),
        ("How much?", "It cost 5 euros.", "$5 million"),
        ("How many?", "There are 120 of them.", "12"),
        ("What is x?", r"We find $x = \frac{3}{2}$.", "2/3"),
        ("What was the score?", "1-3", "3-1"),
        ("Is it allowed?", "Pets are allowed in rooms.", "Pets are not allowed in rooms."),
        ("Which city?", "While many believe it is Oslo, Bergen holds the title.", "Oslo"),
        ("Is it allowed?", "The ticket is non-transferable.", "The ticket is transferable."),
        ("Is it allowed?", "It is legal.", "It is illegal."),
        ("Which word?", "काम", "कम"),
    ],
)
def test_unasserted_or_conflicting_mention_is_rejected(question, answer, gold):
    assert match_gold_answers(question, answer, [gold]) is False


@pytest.mark.parametrize(
    ("question", "answer", "gold"),
    [
        ("Which city?", "Not Bergen, but Oslo.", "Oslo"),
        ("Which city?", "Oslo, not Bergen.", "Oslo"),
        ("Which city?", "I'm not sure, but probably Oslo.", "Oslo"),
        ("Which city?", "It is not only Oslo's pride.", "Oslo"),
        ("Which city?", "Oslo, which is not far from Sweden.", "Oslo"),
        ("Which city?", "Oslo (or Christiania, as it was).", "Oslo"),
        ("Which city?", "Many think it is Bergen, but it is Oslo.", "Oslo"),
        ("Which city?", "中国的首都是北京。", "北京"),
        ("Which city is not in Sweden?", "The one that is not in Sweden is Oslo.", "Oslo"),
        ("Which illness?", "Hypertension, or high blood pressure", "hypertension"),
        ("Which is taller, Ann or Bob?", "Bob is shorter than Ann.", "Ann"),
        ("Which country?", "It is in northern Italy.", "Italy"),
        ("Which city?", "None other than Oslo!", "Oslo"),
        ("Which author?", "Clive Staples Lewis", "C. S. Lewis"),
        ("Which composer?", "Tchaikovski", "Tchaikovsky"),
        ("Which city?", "Malmö", "Malmo"),
        ("Is it open?", "Yes, there is no queue.", "yes"),
        ("When?", "It fell on Nov 9th, 1989.", "1989-11-09"),
        ("When?", "On 9 November 1989.", "1989"),
        ("How far?", "It is 1,500 metres away.", "1.5 km"),
        ("What share?", "About three quarters of them.", "75%"),
        ("What is x?", r"We find $x = \frac{3}{2}$.", "1.5"),
    ],
)
def test_asserted_reference_matches(question, answer, gold):
    assert match_gold_answers(question, answer, [gold]) is True


@pytest.mark.parametrize(
    ("answer", "gold"),
    [("Ireland", "Iceland"), ("Italy beat Spain", "Spain beat Italy"), ("京东", "东京"), ("Bergen", "Oslo")],
)
def test_different_words_do_not_match(answer, gold):
    assert not match_gold_answers("Which?", answer, [gold])
