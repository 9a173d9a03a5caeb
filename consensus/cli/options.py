"""Command-line options generated from the fields of `Settings`, so that each is defined once."""

import inspect
import json
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import jiter
import typer

from consensus import backends
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, format_suggestion
from consensus.scores import registry
from consensus.semantics import judges

Command = Callable[..., None]

_BUILTIN_NAME_GETTERS: dict[str, Callable[[], Collection[str]]] = {
    "methods": registry.get_builtin_methods,
    "cluster": judges.get_builtin_judges,
    "backend": backends.get_builtin_backends,
}
_STRING_OPTIONS = {"prompt", "examples", "policy", "grounding_model", *_BUILTIN_NAME_GETTERS}
_KEY_VALUE_OPTIONS = {"engine", "column", "prompt_for"}


def add_settings_options(include: Collection[str] = (), exclude: Collection[str] = ()) -> Callable[[Command], Command]:
    """Return a decorator that adds settings as options and passes their values in the `options` parameter."""
    selected_fields = [
        f for f in fields(Settings) if f.metadata and f.name not in exclude and (not include or f.name in include)
    ]

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def invoke_command(**arguments: Any) -> None:
            options = {setting.name: arguments.pop(setting.name) for setting in selected_fields}
            if options.get("engine"):
                options["engine"] = {
                    name: _parse_json_or_string(value)
                    for name, value in parse_key_value_pairs(options["engine"]).items()
                }
            options |= {
                name: parse_key_value_pairs(options[name]) for name in ("column", "prompt_for") if options.get(name)
            }
            command(**arguments, options=options)

        command_parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        parameters = [
            *(p.replace(kind=p.KEYWORD_ONLY) for p in command_parameters),
            *map(_build_parameter, selected_fields),
        ]
        invoke_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return invoke_command

    return decorate_command


def load_config_defaults(context: typer.Context, path: Path | None) -> None:
    """Load option defaults from a TOML file. Environment variables and the command line take precedence."""
    if path is None:
        return
    try:
        config = {name.replace("-", "_"): value for name, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
    except ValueError as error:
        raise ConsensusError(f"cannot read --config {path}: {error}") from error
    option_names = [parameter.name or "" for parameter in context.command.params]
    for name in config.keys() - option_names:
        raise ConsensusError(f"--config {path} has unknown option {name!r}{format_suggestion(name, option_names)}")
    context.default_map = {name: _to_cli_value(name, value) for name, value in config.items()}


def _to_cli_value(name: str, value: Any) -> Any:
    """Convert a TOML value to its command-line form."""
    if isinstance(value, dict):
        return [f"{key}={json.dumps(item) if name == 'engine' else item}" for key, item in value.items()]
    return ",".join(map(str, value)) if isinstance(value, list) and name not in _KEY_VALUE_OPTIONS else value


def parse_key_value_pairs(texts: Collection[str] | None) -> Mapping[str, str]:
    for text in texts or ():
        if "=" not in text:
            # Quote only a prefix, since the remainder may be an API key.
            raise ConsensusError(f"expected NAME=VALUE, got {re.split(r'[:\s]', text)[0][:20]!r}")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in texts or ())}


def _build_parameter(setting: Any) -> inspect.Parameter:
    name, flag = setting.name, f"--{setting.name.replace('_', '-')}"
    value_type = list[str] if name in _KEY_VALUE_OPTIONS else str if name in _STRING_OPTIONS else setting.type
    flags = ["-k", "--k"] if name == "k" else [f"{flag}/--no-{name}"] if name == "chat" else [flag]
    default = f" Default: {setting.default}." if setting.default is not None and setting.default is not False else ""
    if name in _BUILTIN_NAME_GETTERS:
        default = f" Built-in: {', '.join(_BUILTIN_NAME_GETTERS[name]())}. Custom: MODULE:NAME.{default}"
    option = typer.Option(
        *flags, help=setting.metadata["help"] + default, rich_help_panel=setting.metadata["group"], show_default=False
    )
    annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parse_json_or_string(text: str) -> Any:
    try:
        return jiter.from_json((text.lower() if text in ("True", "False") else text).encode())
    except ValueError:
        return text
