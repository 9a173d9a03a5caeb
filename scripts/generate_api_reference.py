"""Regenerate docs/api.md from the docstrings of the public API."""

import inspect
import re
from annotationlib import Format
from pathlib import Path
from typing import Any

import consensus
import consensus.report
from consensus.evaluation.cutoff import Cutoff
from consensus.evaluation.evaluation import Evaluation
from consensus.evaluation.results import Difference, EvaluationResult, MethodMetrics, SubsetResult
from consensus.policy.monitoring import MonitoringResult

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
INTRODUCTION = """# Python API

<!-- Generated from the docstrings by scripts/generate_api_reference.py. -->

`help()` shows the same text with type annotations. [Extending](extending.md) has examples of custom scores, judges and
backends. Methods that are not listed here are internal.
"""
RESULT_TYPES = (Evaluation, EvaluationResult, SubsetResult, MethodMetrics, Difference, Cutoff, MonitoringResult)
PUBLIC_METHODS = {
    consensus.Backend: ("from_settings", "load", "close", "check_health", "generate", "weigh"),
    consensus.Estimator: ("score", "check", "ascore", "varied", "close"),
    consensus.Judge: ("from_settings", "load", "relate"),
    consensus.MockBackend: ("chance",),
    consensus.Policy: ("load", "save", "decide", "to_dict"),
    consensus.Record: ("meanings", "to_dict"),
    Evaluation: ("table", "to_dict", "to_frame", "save_table", "save_curve"),
    MonitoringResult: ("to_dict",),
}
SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?: +.*\n)+)", re.MULTILINE)


def format_signature(name: str, target: Any) -> str:
    """Return the call signature with its defaults, without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(target, annotation_format=Format.STRING).parameters.values()
        if parameter.name != "self"
    ]
    signature = inspect.Signature(parameters).format(max_width=110 - len(name))
    signature = signature.replace("'", '"').replace("\n)", ",\n)")  # Ruff also formats the code blocks in Markdown.
    return f"```py\n{'async ' * inspect.iscoroutinefunction(target)}{name}{signature}\n```\n"


def format_section(match: re.Match[str]) -> str:
    title, body = match.groups()
    entries = [" ".join(entry.split()) for entry in re.split(r"\n(?= {4}\S)", body)]
    if title == "Returns":
        return f"**Returns:** {' '.join(entries)}\n"
    items = "".join(re.sub(r"^([\w*]+):", r"- `\1`:", entry) + "\n" for entry in entries)
    return f"**{title}:**\n\n{items}"


def format_docstring(target: Any) -> str:
    """Convert a Google-style docstring to Markdown."""
    return SECTION_PATTERN.sub(format_section, f"{inspect.getdoc(target)}\n")


def format_entry(target: Any) -> list[str]:
    """Return the Markdown blocks of a function, or of a class and its public methods."""
    name = target.__name__
    if not inspect.isclass(target):
        return [f"### {name}\n", format_signature(name, target), format_docstring(target)]
    blocks = [f"### {name}\n", format_docstring(target)]
    if inspect.isfunction(initializer := vars(target).get("__init__")) and initializer.__doc__:
        blocks += [format_signature(name, initializer), format_docstring(initializer)]
    for method_name in PUBLIC_METHODS.get(target, ()):
        method = getattr(target, method_name)
        blocks += [f"#### {name}.{method_name}\n", format_signature(method_name, method), format_docstring(method)]
    return blocks


def render_reference() -> str:
    sections = {
        f"`{module.__name__}`": [getattr(module, name) for name in sorted(module.__all__, key=str.casefold)]
        for module in (consensus, consensus.report)
    } | {"Result types": list(RESULT_TYPES)}
    blocks = [INTRODUCTION]
    for title, targets in sections.items():
        links = ", ".join(f"[`{target.__name__}`](#{target.__name__.lower()})" for target in targets)
        blocks += [f"## {title}\n", f"{links}\n", *(block for target in targets for block in format_entry(target))]
    return "\n".join(blocks)


if __name__ == "__main__":
    PAGE.write_text(render_reference())
