"""Scores based on the consistency of the samples with the answer and with each other."""

import math
from statistics import fmean
from typing import Any

from consensus.scores import entropy
from consensus.scores.evidence import Evidence, Requirement
from consensus.scores.registry import method


def compute_entropies(evidence: Evidence) -> dict[str, float]:
    """Return the discrete and semantic entropies in nats. The record stores them, and two scores use them."""
    semantic = entropy.compute_semantic_entropy(evidence.clusters, evidence.sample_logprobs)
    return {"discrete": entropy.compute_discrete_entropy(evidence.clusters)} | (
        {} if semantic is None else {"semantic": semantic}
    )


@method(Requirement.CLUSTERS, default=True, about_answer=True, priority=40, source="Wang et al. 2023")
def agreement(evidence: Evidence) -> float:
    """The fraction of the samples in the answer's cluster."""
    return _compute_label_fraction(evidence.answer_cluster, evidence.clusters)


@method(Requirement.SAMPLES, about_answer=True, priority=38)
def string_agreement(evidence: Evidence) -> float:
    """The fraction of the samples whose normalized text equals the answer's."""
    return _compute_label_fraction(evidence.answer_text_index, evidence.text_indices)


@method(Requirement.CLUSTERS, default=True, source="Farquhar et al. 2024")
def discrete_entropy(evidence: Evidence) -> float:
    """The entropy of the cluster frequencies."""
    return math.exp(-evidence.compute_cached(compute_entropies)["discrete"])


@method(Requirement.CLUSTERS, Requirement.SAMPLE_LOGPROBS, default=True, source="Farquhar et al. 2024")
def semantic_entropy(evidence: Evidence) -> float | None:
    """The entropy of the clusters, where each sample, duplicates included, adds its length-normalized likelihood."""
    nats = evidence.compute_cached(compute_entropies).get("semantic")
    return None if nats is None else math.exp(-nats)


@method(Requirement.CLUSTERS)
def chao_shen_entropy(evidence: Evidence) -> float:
    """The discrete entropy, with the Chao-Shen correction for unobserved clusters."""
    return math.exp(-entropy.compute_chao_shen_entropy(evidence.clusters))


@method(Requirement.ENTAILMENT, Requirement.ALL_PAIRS, source="Nikitin et al. 2024")
def kernel_entropy(evidence: Evidence) -> float:
    """The von Neumann entropy of the heat kernel (t = 0.3) on the graph of NLI verdicts."""
    return math.exp(-entropy.compute_kernel_entropy(evidence.all_pairs))


@method(Requirement.ENTAILMENT, Requirement.FROM_ANSWER, Requirement.TO_ANSWER, about_answer=True, priority=32)
def non_contradiction(evidence: Evidence) -> float:
    """1 minus the mean probability of contradiction between the answer and a sample, in both directions."""
    return 1 - fmean(relation.contradiction for relation in (*evidence.from_answer, *evidence.to_answer))


@method(Requirement.ENTAILMENT, Requirement.ALL_PAIRS, source="the code of Lin et al. 2024")
def degree(evidence: Evidence) -> float:
    """The mean probability of entailment over all pairs of samples."""
    return fmean(relation.entailment for row in evidence.all_pairs for relation in row)


@method(Requirement.ENTAILMENT, Requirement.ALL_PAIRS, source="Lin et al. 2024")
def eigenvalue_sum(evidence: Evidence) -> float:
    """The sum x of max(0, 1 - eigenvalue) for the entailment graph's Laplacian, a soft cluster count, as 1/x."""
    values, _ = evidence.compute_cached(_compute_spectrum)
    return float(1 / (1 - values).clip(min=0).sum())


@method(Requirement.ENTAILMENT, Requirement.ALL_PAIRS, source="Lin et al. 2024")
def eccentricity(evidence: Evidence) -> float:
    """The samples' distance x from their mean in the Laplacian eigenvectors with eigenvalues below 0.9, as exp(-x)."""
    values, vectors = evidence.compute_cached(_compute_spectrum)
    embeddings = vectors[:, values < 0.9]
    return math.exp(-math.sqrt(((embeddings - embeddings.mean(axis=0)) ** 2).sum()))


def _compute_spectrum(evidence: Evidence) -> tuple[Any, Any]:
    return entropy.compute_laplacian_spectrum(evidence.all_pairs)


@method(
    Requirement.ENTAILMENT,
    Requirement.FROM_ANSWER,
    Requirement.TO_ANSWER,
    Requirement.SAMPLE_LOGPROBS,
    about_answer=True,
    priority=34,
    source="LM-Polygraph's code",
)
def semantic_density(evidence: Evidence) -> float | None:
    """The likelihood-weighted mean similarity of distinct samples to the answer (entailment 1, neutral 1/2)."""
    weights = entropy.compute_relative_likelihoods(evidence.sample_logprobs)
    if weights is None:
        return None
    distinct = [evidence.samples.index(sample) for sample in dict.fromkeys(evidence.samples)]
    closeness = [
        fmean(
            (1 + relations[index].entailment - relations[index].contradiction) / 2
            for relations in (evidence.from_answer, evidence.to_answer)
        )
        for index in distinct
    ]
    return fmean(closeness, [weights[index] for index in distinct])


@method(
    Requirement.ENTAILMENT,
    Requirement.FROM_ANSWER,
    Requirement.ANSWER_LOGPROBS,
    about_answer=True,
    priority=50,
    source="the idea of Vashurin et al. 2025",
)
def cocoa(evidence: Evidence) -> float:
    """The answer's negative log-probability times (1 - its mean entailment of the samples), as exp(-x)."""
    dissimilarity = 1 - fmean(relation.entailment for relation in evidence.from_answer)
    return math.exp(sum(evidence.answer_logprobs) * dissimilarity) if dissimilarity else 1.0


def _compute_label_fraction(label: int | None, labels: list[int]) -> float:
    return 0.0 if label is None else labels.count(label) / len(labels)
