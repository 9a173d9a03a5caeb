"""The layout of `--help`. Typer's default truncates long words, such as model names, and shows a type for flags."""

import re
import textwrap
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand

_NAME_COLUMN_WIDTH = 28
_TYPE_PATTERN = re.compile(r"<(?:list\[)?(\w+)\]?(?: range)?>")


class PlainHelpCommand(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(item.metavar) for item in self.params if isinstance(item, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        entries_by_section: dict[str, list[str]] = {}
        for parameter in self.get_params(ctx):
            if help_record := parameter.get_help_record(ctx):
                section = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
                name = str(parameter.metavar) if isinstance(parameter, TyperArgument) else help_record[0]
                entries_by_section.setdefault(section, []).append(_format_entry(name, help_record[1], formatter.width))
        for section, entries in entries_by_section.items():
            formatter.write(f"\n{section}:\n{''.join(entries)}")


def _format_entry(name: str, help_text: str, width: int) -> str:
    name = f"  {_TYPE_PATTERN.sub(lambda match: match[1].upper(), name)}"
    indent = " " * _NAME_COLUMN_WIDTH
    text = textwrap.fill(
        " ".join(help_text.split()),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    separator = text[len(name) :] if len(name) + 2 <= _NAME_COLUMN_WIDTH else f"\n{text}"
    return f"{typer.style(name, bold=True)}{separator}\n"
