"""Worker that compares formulas with math-verify. It is a subprocess because a thread cannot be interrupted.

Each input line is a JSON array of two LaTeX formulas and a timeout; each output line is the result as JSON. The
process exits on timeout. Only the LaTeX parser is used, because math-verify's plain expression parser calls `eval`.
"""

import faulthandler
import json
import logging
import os
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from math_verify import verify

_MAX_MEMORY_BYTES = 2**31
_NORMALIZATION_CONFIG = NormalizationConfig(basic_latex=True, malformed_operators=True, nits=True, boxed="none")


@lru_cache(maxsize=1 << 12)
def parse_latex(formula: str) -> Any:
    expression = latex2sympy(formula, normalization_config=_NORMALIZATION_CONFIG)
    return expression.as_immutable() if isinstance(expression, sympy.MatrixBase) else expression


def are_expressions_equal(first: Any, second: Any) -> bool:
    if all(isinstance(expression, sympy.Expr) and expression.is_number for expression in (first, second)):
        # math-verify treats any two very small numbers as equal, so use a relative tolerance.
        first_value, second_value = (sympy.N(expression.doit(), 40) for expression in (first, second))
        tolerance = (
            1e-5 if first.has(sympy.Float) != second.has(sympy.Float) else 1e-14 if first.has(sympy.Float) else 1e-30
        )
        return bool(
            first_value == second_value
            or (first_value.is_finite and abs(first_value - second_value) <= tolerance * abs(first_value))
        )
    is_set = [isinstance(expression, sympy.FiniteSet) and len(expression) > 1 for expression in (first, second)]
    if is_set[0] != is_set[1] and any(isinstance(expression, sympy.Interval) for expression in (first, second)):
        return False
    return bool(verify(first, second, allow_set_relation_comp=True, timeout_seconds=None))


def exit_with_parent() -> None:
    """Make the kernel terminate this process when the parent's end of the stderr pipe closes, for any reason.

    The default SIGIO action does not need the GIL, which a long integer operation holds. On other platforms than
    Linux, SIGIO is ignored or absent, and the process exits on its timeout or at the end of stdin.
    """
    parent_pipe = os.dup(sys.stderr.fileno())
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # The parent does not read the pipe.
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)


def serve_requests() -> None:
    exit_with_parent()
    logging.disable()
    with suppress(ImportError, ValueError):  # RLIMIT_DATA is not available on every platform.
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    parse_latex(r"\frac{1}{2} + x")  # Warm up: the grammar is built on first use, outside any timeout.
    print("ready", flush=True)
    for line in sys.stdin:
        first, second, timeout = json.loads(line)
        faulthandler.dump_traceback_later(timeout, exit=True)  # Its watchdog thread needs no GIL.
        try:
            verdict = are_expressions_equal(parse_latex(first), parse_latex(second))
        except Exception:  # The parser and SymPy raise arbitrary exception types.
            verdict = None
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    serve_requests()
