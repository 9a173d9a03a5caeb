"""Language model backends. Each module that defines a `Backend` registers it under the module's name."""

from functools import cache
from typing import Any

from consensus.backends.base import Backend, FunctionBackend
from consensus.core.config import Settings
from consensus.core.registry import build_component, find_subclasses


@cache
def get_builtin_backends() -> dict[str, type[Backend]]:
    return {name: backend for name, backend in find_subclasses(__name__, Backend).items() if name != "base"}


def select_backend(settings: Settings) -> Backend:
    """Return the backend that `settings` selects, without loading it."""
    specification: Any = settings.backend
    if specification == "auto":
        specification = max(get_builtin_backends().values(), key=lambda backend: backend.get_priority(settings))
    return build_component(specification, "backend", get_builtin_backends(), Backend, FunctionBackend, settings)
