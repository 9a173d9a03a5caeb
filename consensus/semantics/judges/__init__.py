"""Built-in judges. Each module that defines a `Judge` subclass registers it under the module's name."""

from functools import cache

from consensus.core.config import Settings
from consensus.core.registry import build_component, find_subclasses
from consensus.semantics.judge import FunctionJudge, Judge


@cache
def get_builtin_judges() -> dict[str, type[Judge]]:
    return find_subclasses(__name__, Judge)


def create_judge(settings: Settings) -> Judge:
    """Create the judge that `settings.cluster` specifies, without loading it."""
    return build_component(settings.cluster, "judge", get_builtin_judges(), Judge, FunctionJudge, settings)
