"""Parsing and comparison of expressions, equations, intervals, tuples and sets."""

import re
from typing import NamedTuple

from consensus.text.values.formula_workers import TimeBudget, compare_latex, current_budget

_MAX_LENGTH = 400
_LATEX_COMMAND = r"sqrt|sin|cos|tan|log|ln|exp|pi|theta|alpha|beta|infty"
_SYMBOLS = {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "×": r"\times ", "·": r"\cdot "}
_SYMBOLS |= {"÷": "/", "∪": r"\cup ", "±": r"\pm ", "²": "^2", "³": "^3", "√": "sqrt", "θ": r"\theta "}
_SYMBOL_TABLE = str.maketrans(_SYMBOLS)
_LATEX_SUBSTITUTIONS = {
    r"<=": r"\\le ",
    r">=": r"\\ge ",
    r"\binf(?:inity)?\b": r"\\infty ",
    r"(?<!\\)sqrt ?(?:\(((?:[^()]|\([^()]*\))*)\)|(\d+|[a-z]))": r"\\sqrt{\1\2}",
    rf"(?<![\\a-z])({_LATEX_COMMAND})(?![a-z])": r"\\\1 ",
    r"\^(?:\(([^()]*)\)|(-?\d+))": r"^{\1\2}",
    r",? (?:and|or) ": ", ",
}
_OPERAND = r"[\w)}!]"
_MATH_PATTERN = re.compile(
    rf"\\[a-z]|{_OPERAND} ?[\^*+=<>] ?[-\w(\\{{]|^[(\[{{].*,.*[)\]}}]$|\d!|\d, -?\d"
    r"|^-?\d+[a-z]$|^-[a-z]$|\d\(|\)\(|\) ?/"
    r"|(?<![A-Za-z])[a-z] ?[-/] ?(?:\d|[a-z]\b)|\d ?[-/] ?\d*[a-z]\b"
)
_PROSE_WORD_PATTERN = re.compile(rf"(?:^| )(?:[A-Z][a-z]|(?!{_LATEX_COMMAND}|inf)[a-z]{{4}})")
"""A match of `_PROSE_PATTERN` that no substitution can remove."""
_PROSE_PATTERN = re.compile(
    r"(?<![\\A-Za-z{])(?:[A-Za-z]{4}|[A-Z][A-Za-z]|(?:is|of|in|to|at|by|the|not|for|was|are)\b)"
    r"|[^\x00-\x7f]|[:;?'\"]"
)


class Formula(NamedTuple):
    latex: str


def parse_formula(text: str) -> Formula | None:
    """Convert `text` to LaTeX. Return None unless it is clearly mathematical: C++, B-52 and 1914-18 are not."""
    if len(text) > _MAX_LENGTH or (text.replace(" ", "").isalpha() and not re.search(_LATEX_COMMAND + "|π", text)):
        return None
    if _PROSE_WORD_PATTERN.search(text):
        return None
    text = text.translate(_SYMBOL_TABLE)
    for pattern, latex in _LATEX_SUBSTITUTIONS.items():
        text = re.sub(pattern, latex, text)
    return Formula(text.strip()) if _MATH_PATTERN.search(text) and not _PROSE_PATTERN.search(text) else None


def are_formulas_equal(first: Formula, second: Formula) -> bool:
    """Compare symbolically. After a parse error or timeout, a formula equals only the same LaTeX string."""
    if first.latex.replace(" ", "") == second.latex.replace(" ", ""):
        return True
    budget = current_budget.get() or TimeBudget()
    # Self-compare first, so that a non-terminating formula costs one timeout in total, not one per pair.
    if any(compare_latex(formula.latex, formula.latex, budget) is None for formula in (first, second)):
        return False
    return bool(compare_latex(min(first.latex, second.latex), max(first.latex, second.latex), budget))
