"""Entropy estimators over semantic clusters, in nats."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from consensus.core.relations import Relation

_HEAT_KERNEL_TIME = 0.3
"""The heat kernel's time parameter t. This is the default of Nikitin et al. 2024."""


def compute_entropy(masses: Iterable[float]) -> float:
    positive = [mass for mass in masses if mass > 0]
    total = sum(positive)
    return sum(mass / total * math.log(total / mass) for mass in positive)


def compute_discrete_entropy(clusters: Sequence[int]) -> float:
    return compute_entropy(map(clusters.count, set(clusters)))


def compute_semantic_entropy(clusters: Sequence[int], sample_logprobs: Sequence[Sequence[float]]) -> float | None:
    """Follow Farquhar et al. 2024: each sample, duplicates included, adds its normalized likelihood to its cluster."""
    weights = compute_relative_likelihoods(sample_logprobs)
    if weights is None:
        return None
    masses = dict.fromkeys(clusters, 0.0)
    for label, weight in zip(clusters, weights, strict=True):
        masses[label] += weight
    return compute_entropy(masses.values())


def compute_relative_likelihoods(sample_logprobs: Sequence[Sequence[float]]) -> list[float] | None:
    """Return length-normalized likelihoods divided by their maximum. A sample without tokens gets the mean."""
    means = [sum(logprobs) / len(logprobs) for logprobs in sample_logprobs if logprobs]
    if not means or (largest := max(means)) == -math.inf:
        return None
    weights = [math.exp(mean - largest) for mean in means]
    weight_iterator = iter(weights)
    return [next(weight_iterator) if logprobs else sum(weights) / len(weights) for logprobs in sample_logprobs]


def compute_chao_shen_entropy(clusters: Sequence[int]) -> float:
    """Return the Chao-Shen estimate, which corrects for clusters that a small sample is likely to miss."""
    total = len(clusters)
    counts = list(Counter(clusters).values())
    coverage = 1 - min(counts.count(1), total - 1) / total
    probabilities = [coverage * count / total for count in counts]
    return sum(
        probability * math.log(1 / probability) / (1 - (1 - probability) ** total) for probability in probabilities
    )


def compute_kernel_entropy(all_pairs: Sequence[Sequence[Relation]]) -> float:
    """Return the von Neumann entropy of the heat kernel on the graph of NLI verdicts (Nikitin et al. 2024)."""
    import numpy as np  # Imported lazily, since every command imports the score modules.

    verdicts = np.array([[_get_edge_weight(relation) for relation in row] for row in all_pairs])
    weights = verdicts + verdicts.T
    laplacian = np.diag(weights.sum(axis=1)) - weights
    values, vectors = np.linalg.eigh(laplacian)
    heat = (vectors * np.exp(-_HEAT_KERNEL_TIME * values)) @ vectors.T
    scale = np.sqrt(np.diag(heat))
    return compute_entropy(np.linalg.eigvalsh(heat / np.outer(scale, scale)).tolist())


def compute_laplacian_spectrum(all_pairs: Sequence[Sequence[Relation]]) -> tuple[Any, Any]:
    """Return the eigenvalues and eigenvectors of the entailment graph's normalized Laplacian (Lin et al. 2024)."""
    import numpy as np

    weights = np.array([[relation.entailment for relation in row] for row in all_pairs])
    np.fill_diagonal(weights, 1)  # An empty sample does not entail itself, but needs a nonzero degree.
    weights = (weights + weights.T) / 2
    scale = weights.sum(axis=1) ** -0.5
    return np.linalg.eigh(np.eye(len(weights)) - weights * np.outer(scale, scale))


def _get_edge_weight(relation: Relation) -> float:
    neutral = 1 - relation.entailment - relation.contradiction
    return 1.0 if relation.entails else 0.5 if neutral > relation.contradiction else 0.0
