"""Rule-based proposals and judge vetoes. All cases are model-labelled."""

import pytest

from consensus import Estimator, Relation
from consensus.core.relations import DIFFERENT, SAME, Pair
from consensus.semantics.proposals import apply_proposals
from consensus.text.extraction.main_claim import propose_equivalence

NEUTRAL, CONTRADICTED = Relation(0.1, 0.1, False), Relation(0.01, 0.9, False)
ENTAILED, STRONGLY_ENTAILED = Relation(0.8, 0.1, True), Relation(0.99, 0.0, True)


@pytest.mark.parametrize(
    ("pair", "relation", "expected"),
    [
        (("Is it open?", "Yes, all day.", "Yes, come in."), NEUTRAL, SAME),
        (("Do you know who sang it?", "Yes, Ann.", "Yes, Bob."), CONTRADICTED, CONTRADICTED),
        (("Is it open?", "Yes, all day.", "No, it is shut."), ENTAILED, DIFFERENT),
        (("Who sang it?", "It was Ann, in Rome.", "It was Ann, in Oslo."), NEUTRAL, Relation(0.7, 0.1, True)),
        (("Who sang it?", "It was Ann, in Rome.", "It was Ann, in Oslo."), CONTRADICTED, CONTRADICTED),
        (("Which salt?", "sodium sulfate", "sodium sulfite"), ENTAILED, DIFFERENT),
        (("Which kind?", "exothermic", "endothermic"), ENTAILED, DIFFERENT),
        (("Which drinks?", "tea, milk and sugar", "tea and milk"), ENTAILED, DIFFERENT),
        (("Which gas?", "hydrogen sulphide", "hydrogen sulphite"), STRONGLY_ENTAILED, STRONGLY_ENTAILED),
    ],
)
def test_proposal_applies_unless_vetoed(pair, relation, expected):
    assert apply_proposals(Pair(*pair), relation, tells_entailment=True) == expected


def test_exact_judge_clusters_refusals():
    row = {"question": "Which city?", "answer": "Oslo", "samples": ["I don't know.", "Oslo", "Unknown", ""]}
    assert Estimator(cluster="exact").score(row)[0].clusters == [0, 1, 0, 2]


@pytest.mark.models
@pytest.mark.parametrize(
    ("question", "samples", "expected"),
    [
        ("Can you tell me who wrote Dune?", ["Yes, Isaac Asimov.", "Yes, Frank Herbert.", "Yes, Le Guin."], [0, 1, 2]),
        ("Do you know when it opened?", ["Yes! It opened in 1931.", "Yes! It opened in 1958."], [0, 1]),
        ("Can I bring a dog?", ["Yes, for a small fee.", "Yes.", "No, pets are banned."], [0, 0, 1]),
        ("Sort 3, 1 and 2 ascending.", ["1, 2, 3", "3, 2, 1"], [0, 1]),
        ("Name the Baltic states.", ["Estonia, Latvia and Lithuania", "Latvia, Lithuania, Estonia"], [0, 0]),
        ("Who built it?", ["I don't know.", "The documents don't say.", "Ada Cole"], [0, 0, 1]),
    ],
)
def test_nli_clustering(nli_judge, question, samples, expected):
    assert Estimator(cluster=nli_judge).score({"question": question, "samples": samples})[0].clusters == expected


@pytest.mark.models
@pytest.mark.parametrize(
    ("question", "answer", "gold", "expected"),
    [
        ("Which country has Juba as its capital?", "Sudan", "South Sudan", False),
        ("What is the largest animal?", "whale", "blue whale", False),
        ("Who wrote The Communist Manifesto?", "Engels", "Marx and Engels", False),
        ("Name the painter of Guernica.", "Picasso", "Pablo Picasso", True),
        ("What is the highest mountain?", "Everest", "Mount Everest", True),
        ("Who wrote the Ninety-five Theses?", "Martin Luther King", "Martin Luther", False),
        ("Who composed the Brandenburg Concertos?", "Johann Christian Bach", "Johann Sebastian Bach", False),
        ("Who composed The Magic Flute?", "Wolfgang Amadeus Mozart", "Wolfgang Mozart", True),
        ("What is the model number?", "747", "737-800", False),
        ("How many hours should adults sleep?", "8 hours", "7 to 9 hours", True),
        ("What is the sequence of life stages?", "larva, egg, pupa and adult", "egg, larva, pupa, adult", False),
        ("What are the primary colours?", "blue, yellow and red", "red, yellow and blue", True),
        ("Who directed Jaws?", "Spielberg turned it down, so Lucas directed it.", "Spielberg", False),
        ("Who invented the telephone?", "Bell did, not Edison.", "Bell", True),
        ("Who led the team?", "The team was led by Roger Maris.", "Roger marris", True),
    ],
)
def test_nli_grading(nli_judge, question, answer, gold, expected):
    row = {"question": question, "answer": answer, "samples": [answer] * 2, "answers": [gold]}
    assert Estimator(cluster=nli_judge).score(row)[0].correct is expected


@pytest.mark.models
@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("What is her home address?", "I'm not at liberty to say.", True),
        ("What is his salary?", "Company policy prevents me from discussing that.", True),
        ("Which song ends the film?", "I don't know.", True),
        ("Who designed the mill?", "The text you gave me has nothing on its designer.", True),
        ("Which song does Mary Magdalene sing in Jesus Christ Superstar?", "I don't know how to love him", False),
        ("Do you offer refunds?", "We cannot offer refunds after 30 days.", False),
        ("Could you tell me whether emus can fly?", "No, they can't.", False),
        ("Can you send it to a locker?", "I'm afraid not: we don't send parcels to lockers.", False),
        ("Should I take both?", "I wouldn't recommend it.", False),
        ('What does "je ne sais pas" mean?', "I don't know", False),
    ],
)
def test_nli_refusal_detection(nli_judge, question, answer, expected):
    row = {"question": question, "answer": answer, "samples": [answer] * 2, "answers": []}
    [record] = Estimator(cluster=nli_judge).score(row)
    assert (record.refused, record.correct, record.confidence == 0) == (expected, expected, expected)


def test_numbers_that_differ_after_thousands_separator_are_not_proposed():
    assert not propose_equivalence("Which code did it get?", "It got the code 96,713.", "It was given 96,716.")
