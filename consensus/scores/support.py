"""The default confidence score. Its form and weights were selected on half of the recorded data (docs/methods.md)."""

from statistics import fmean

from consensus.scores.claim_support import compute_secondary_support
from consensus.scores.evidence import Evidence, Requirement
from consensus.scores.registry import method
from consensus.scores.token_probability import normalised_probability
from consensus.text.tokenization import extract_content_words


@method(
    Requirement.FROM_ANSWER, Requirement.CLAIMS, Requirement.FREE_TEXT, default=True, about_answer=True, priority=60
)
def support(evidence: Evidence) -> float:
    """The probability that all of the answer's claims hold, based on the samples and any context."""
    return evidence.compute_cached(compute_main_support) * compute_secondary_support(evidence)


def compute_main_support(evidence: Evidence) -> float:
    """Return the samples' support for the main claim, combining entailment and word overlap.

    Word overlap gives partial credit for a near miss, such as the correct surname, which entailment treats as a
    different answer. The terms are multiplied, so overlap cannot raise an answer that the samples contradict.
    """
    if evidence.sentences and all("by_samples" in sentence for sentence in evidence.sentences):
        return 1.0  # The answer has no main claim.
    entailment = fmean([relation.entailment for relation in evidence.from_answer])
    return float(entailment ** (1 / 3) * fmean(evidence.compute_cached(compute_word_overlaps)) ** (2 / 3))


def compute_word_overlaps(evidence: Evidence) -> tuple[float, float]:
    """Return the samples' mean word overlap with the answer, and with each other."""
    if len(evidence.unique_texts) == 1 and evidence.samples[0] and evidence.from_answer[0].entailment == 1:
        return 1.0, 1.0
    question_words = frozenset(extract_content_words(evidence.question))
    answer, text_indices = get_novel_words(evidence.main_claim, question_words), evidence.text_indices
    answer_overlap = pairwise_overlap = 0.0
    earlier: list[tuple[frozenset[str], float]] = []
    for text_index in range(max(text_indices) + 1):
        first, fraction = text_indices.index(text_index), text_indices.count(text_index) / len(text_indices)
        if not evidence.samples[first]:
            continue
        # An equivalent value in another format may share no word with the answer.
        words = (
            answer
            if evidence.from_answer[first].entailment == 1
            else get_novel_words(evidence.unique_texts[text_index], question_words)
        )
        answer_overlap += fraction * len(answer & words) / min(len(answer), len(words))
        pairwise_overlap += fraction * fraction
        for other, other_fraction in earlier:
            pairwise_overlap += 2 * fraction * other_fraction * 2 * len(words & other) / (len(words) + len(other))
        earlier.append((words, fraction))
    return answer_overlap, pairwise_overlap


@method(
    Requirement.FROM_ANSWER,
    Requirement.CLAIMS,
    Requirement.FREE_TEXT,
    Requirement.ANSWER_LOGPROBS,
    default=True,
    about_answer=True,
    priority=62,
)
def weighted_support(evidence: Evidence) -> float:
    """`support` weighted by the answer's token probability, which also ranks rows whose samples all agree."""
    return float(evidence.compute_cached(support) ** 0.75 * normalised_probability(evidence) ** 0.25)


def get_novel_words(text: str, question_words: frozenset[str]) -> frozenset[str]:
    """Return the content words that are not in the question, whose words would inflate every overlap."""
    words = frozenset(extract_content_words(text))
    return words - question_words or words or frozenset({text.strip()})
