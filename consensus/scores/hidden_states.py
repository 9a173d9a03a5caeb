"""White-box scores, computed from hidden states, attention weights and full token distributions."""

import math
from statistics import fmean

from consensus.scores.evidence import Evidence, Requirement
from consensus.scores.registry import method

_EIGEN_RIDGE, _SAR_TEMPERATURE, _RAUQ_ALPHA = 1e-3, 1e-3, 0.2
"""The defaults of LM-Polygraph."""


@method(Requirement.STATES, about_answer=True, priority=19, source="Fomicheva et al. 2020")
def token_entropy(evidence: Evidence) -> float | None:
    """The mean entropy of the next-token distribution over the answer's tokens."""
    internals = evidence.internals.answer
    return math.exp(-fmean(internals.entropies)) if internals and internals.entropies else None


@method(Requirement.SAMPLE_STATES, on_request=True, source="Chen et al. 2024")
def eigenscore(evidence: Evidence) -> float:
    """The mean log eigenvalue x of the covariance of the samples' final middle-layer states, as 1 / (1 + e^x)."""
    import numpy as np  # Imported lazily, since every command imports the score modules.

    states = np.array([internals.states[-1, 0] for internals in evidence.internals.samples], np.float64)
    states -= states.mean(axis=1, keepdims=True)
    values = np.linalg.eigvalsh(states @ states.T).clip(min=0) + _EIGEN_RIDGE
    return 1 / (1 + math.exp(np.log(values).mean()))


@method(Requirement.SAMPLE_STATES, on_request=True, source="Duan et al. 2024")
def sar(evidence: Evidence) -> float | None:
    """The entropy x of the samples, with tokens weighted by relevance and samples by similarity, as 1 / (1 + e^x)."""
    import numpy as np

    assert evidence.compute_similarities
    sample_internals = [internals for internals in evidence.internals.samples if internals.tokens]
    texts = ["".join(internals.tokens).strip() for internals in sample_internals]

    def build_leave_one_out_pairs(tokens: tuple[str, ...]) -> list[tuple[str, str]]:
        full_text, *parts = ("".join(tokens[:n] + tokens[n + 1 :]) for n in (len(tokens), *range(len(tokens))))
        return [
            (f"{evidence.question} {full_text}", f"{evidence.question} {part}") for part in parts if len(tokens) > 1
        ]

    by_token = [build_leave_one_out_pairs(tuple(internals.tokens)) for internals in sample_internals]
    by_sample = [[(first, second) for second in texts] for first in texts]
    pairs = list(dict.fromkeys(pair for sample_pairs in (*by_token, *by_sample) for pair in sample_pairs))
    similarity = dict(zip(pairs, evidence.compute_similarities(pairs) if pairs else (), strict=True))
    probabilities = np.exp(
        [
            np.average(internals.logprobs, weights=[max(1 - similarity[pair], 1e-9) for pair in sample_pairs] or None)
            for internals, sample_pairs in zip(sample_internals, by_token, strict=True)
        ]
    )
    if not len(probabilities):
        return None
    others = np.array([[similarity[pair] for pair in row] for row in by_sample]) * (1 - np.eye(len(texts)))
    return 1 / (1 + math.exp(-np.log(probabilities + others @ probabilities / _SAR_TEMPERATURE).mean()))


@method(
    Requirement.STATES,
    Requirement.ATTENTION,
    about_answer=True,
    on_request=True,
    priority=18,
    source="Vazhentsev et al. 2025",
)
def rauq(evidence: Evidence) -> float | None:
    """Token probabilities mixed with the previous token's confidence by attention weight; the minimum over layers."""
    import numpy as np

    internals, attention = evidence.internals.answer, evidence.internals.attention
    if not internals or not internals.logprobs:
        return None
    probabilities, layers = (
        np.exp(internals.logprobs),
        attention[len(attention) // 3 : math.ceil(len(attention) * 2 / 3) + 1],
    )
    heads = layers[np.arange(len(layers)), layers.sum(axis=2).argmax(axis=1)]
    confidences = [np.full(len(layers), probabilities[0])]
    for probability, weights in zip(probabilities[1:], heads.T, strict=True):
        confidences.append(_RAUQ_ALPHA * probability + (1 - _RAUQ_ALPHA) * weights * confidences[-1])
    return math.exp(np.log(confidences).mean(axis=0).min())
