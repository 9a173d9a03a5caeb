"""Checks claims against the tool results of earlier turns.

An earlier result may concern another question, so it counts only for a claim on the same topic, and only if it
contradicts that claim. That it does not mention the claim is no evidence.
"""

from collections.abc import Sequence

from consensus.semantics.claims.conversation import ToolResult
from consensus.semantics.claims.grounding import SupportCoroutine, to_statement
from consensus.semantics.claims.retrieval import build_premise, get_sentence_index
from consensus.semantics.judge import Judge
from consensus.text.extraction.claims import Claim
from consensus.text.stemming import extract_stems


def check_earlier_results(
    question: str, claims: Sequence[Claim], results: Sequence[ToolResult], judge: Judge
) -> SupportCoroutine[dict[int, float]]:
    """Return, by claim index, the probability that the most relevant of `results` does not contradict the claim."""
    topics, pairs = [_extract_topic(result) for result in results], {}
    for index, claim in enumerate(claims):
        words = {*extract_stems(question), *extract_stems(claim.text)}
        overlaps = [len(topic & words) for topic in topics]
        if not any(overlaps):
            continue
        result = results[overlaps.index(max(overlaps))]
        excerpts = get_sentence_index((result.content,)).retrieve_evidence(claim, question, is_main_claim=True)
        evidence = build_premise(excerpts) if excerpts else result.content
        statement = judge.format_claim(question, claim.text) if len(claims) == 1 else to_statement(claim)
        pairs[index] = judge.format_claim(result.question, evidence), statement
    relations = (yield list(pairs.values())) if pairs else []
    return {index: 1 - relation.contradiction for index, relation in zip(pairs, relations, strict=True)}


def _extract_topic(result: ToolResult) -> set[str]:
    """The call's arguments are excluded: a question about a city's population is not one about its weather."""
    words = {*extract_stems(result.question), *extract_stems(result.function_name.replace("_", " "))}
    return words.union(*get_sentence_index((result.content,)).stems) - set(extract_stems(result.arguments))
