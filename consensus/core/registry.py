"""Discovery of built-in methods, judges and backends, and loading of the user's from `module:attribute`."""

import ast
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from consensus.core.errors import ConsensusError, RowError, format_suggestion, summarize_error
from consensus.core.records import compute_digest


def resolve_component(spec: Any, component_type: str, built_in: Mapping[str, Any]) -> Any:
    """Resolve a built-in name or a `module:attribute` string. Any other object is returned unchanged."""
    if not isinstance(spec, str):
        return spec
    if spec in built_in:
        return built_in[spec]
    if ":" not in spec:
        raise ConsensusError(f"there is no {component_type} {spec!r}{format_suggestion(spec, list(built_in))}")
    # A console script's `sys.path` lacks the working directory. It is appended, so that it cannot shadow a library.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    try:
        return pkgutil.resolve_name(spec.replace(".py:", ":"))
    except Exception as error:
        raise ConsensusError(f"cannot load the {component_type} {spec}: {_describe_error(error)}") from error


def iter_package_members(package: str) -> Iterator[tuple[str, Any]]:
    """Yield `(module name, object)` for each object that a module of `package` defines."""
    for module_info in pkgutil.iter_modules(import_module(package).__path__):
        module = import_module(f"{package}.{module_info.name}")
        definitions = (
            value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__
        )
        yield from ((module_info.name, value) for value in definitions)


def find_subclasses(package: str, base: type) -> dict[str, Any]:
    """Return the subclasses of `base` in `package`, by the name of the module that defines each."""
    return {
        name: value
        for name, value in iter_package_members(package)
        if isinstance(value, type) and issubclass(value, base)
    }


def hash_source(code: Any) -> str:
    """Hash the source of a function or a class, ignoring comments and formatting."""
    code = code if hasattr(code, "__name__") else type(code)
    try:
        source: object = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except OSError, TypeError, SyntaxError:  # No source is available, as in a REPL.
        source = getattr(code, "__code__", None) and (code.__code__.co_code.hex(), code.__code__.co_names)
    return f"{compute_digest(source):016x}"[:8]


def get_object_name(code: Any) -> str:
    return str(getattr(code, "__name__", type(code).__name__))


def call_user_code[T](name: str, function: Callable[[], T]) -> T | RowError:
    """Call user code for one row, returning any exception as a `RowError`."""
    try:
        return function()
    except Exception as error:
        return RowError(f"{name}: {_describe_error(error)}", retryable=isinstance(error, OSError))


def _describe_error(error: Exception) -> str:
    return (
        summarize_error(error)
        if isinstance(error, ConsensusError)
        else f"{type(error).__name__}: {summarize_error(error)}"
    )


def build_component[T](
    spec: Any,
    component_type: str,
    built_in: Mapping[str, Any],
    base: type[T],
    wrap: Callable[[Any], T],
    settings: object,
) -> T:
    """Build a judge or a backend from a name, a subclass of `base`, an instance, or a function to `wrap`."""
    component = resolve_component(spec, component_type, built_in)
    if isinstance(component, type) and issubclass(component, base):
        return cast(T, cast(Any, component).from_settings(settings))
    if isinstance(component, base):
        return component
    if isinstance(component, type) or not callable(component):
        raise ConsensusError(
            f"the {component_type} must be a function or a subclass of consensus.{base.__name__}, got {spec!r}"
        )
    return wrap(component)
