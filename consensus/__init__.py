"""Know when to trust a language model's answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Exports are imported lazily, to keep each command's start-up time low.
_EXPORTS_BY_MODULE = {
    "api": ("calibrate", "evaluate", "monitor"),
    "backends.base": ("Backend",),
    "backends.mock": ("MockBackend",),
    "core.errors": ("ConsensusError", "RowError"),
    "core.records": ("Generation", "Record"),
    "core.relations": ("Relation",),
    "core.requests": ("Replies",),
    "data.frames": ("to_frame",),
    "semantics.judge": ("Judge",),
    "pipeline.estimator": ("Estimator",),
    "policy.policy": ("Policy",),
    "scores.evidence": ("Evidence",),
    "scores.registry": ("method",),
    "training.trainer": ("train",),
    "text.extraction.confidence": ("parse_confidence",),
}

if TYPE_CHECKING:
    from consensus.api import calibrate, evaluate, monitor
    from consensus.backends.base import Backend
    from consensus.backends.mock import MockBackend
    from consensus.core.errors import ConsensusError, RowError
    from consensus.core.records import Generation, Record
    from consensus.core.relations import Relation
    from consensus.core.requests import Replies
    from consensus.data.frames import to_frame
    from consensus.pipeline.estimator import Estimator
    from consensus.policy.policy import Policy
    from consensus.scores.evidence import Evidence
    from consensus.scores.registry import method
    from consensus.semantics.judge import Judge
    from consensus.text.extraction.confidence import parse_confidence
    from consensus.training.trainer import train

__all__ = ["Backend", "ConsensusError", "Estimator", "Evidence", "Generation", "Judge", "MockBackend", "Policy"]
__all__ += ["Record", "Relation", "Replies", "RowError", "calibrate", "evaluate", "method", "monitor"]
__all__ += ["parse_confidence", "to_frame", "train"]


def __getattr__(name: str) -> Any:
    for module_name in (module_name for module_name, names in _EXPORTS_BY_MODULE.items() if name in names):
        return getattr(import_module(f"consensus.{module_name}"), name)
    raise AttributeError(f"module 'consensus' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
