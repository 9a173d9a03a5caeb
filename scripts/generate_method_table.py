"""Regenerate the method table in docs/methods.md from the methods' docstrings and metadata."""

import re
from pathlib import Path

from consensus.scores.evidence import COMPUTED_REQUIREMENTS, Requirement
from consensus.scores.registry import get_builtin_methods

PAGE_PATH = Path(__file__).parent.parent / "docs" / "methods.md"
OMITTED_REQUIREMENTS = COMPUTED_REQUIREMENTS | {Requirement.FREE_TEXT}


def render_table() -> str:
    lines = ["| method | definition | needs | follows |", "|---|---|---|---|"]
    for name, method in sorted(get_builtin_methods().items(), key=lambda item: item[1].__module__):
        definition = " ".join((method.__doc__ or "").partition("\n\n")[0].split())
        needs = ", ".join(
            need.name.lower().replace("_", " ")
            for need in Requirement
            if need in method.requirements - OMITTED_REQUIREMENTS
        )
        label = f"**`{name}`**" if method.default else f"`{name}`"
        lines.append(f"| {label} | {definition} | {needs} | {method.source} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(
        re.sub(r"(?m)^\| method \| definition \|.*\n(\|.*\n)+", lambda _: render_table(), PAGE_PATH.read_text())
    )
