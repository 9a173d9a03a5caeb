"""The `consensus` command. Results are written to stdout; progress and diagnostics to stderr."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from consensus.cli.commands import analysis, scoring, serving, training
from consensus.cli.help import PlainHelpCommand
from consensus.cli.output import print_lines, sanitize_lines
from consensus.core.errors import ConsensusError

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130

app = typer.Typer(
    help="Know when to trust a language model's answer.",
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    scoring.score,
    scoring.ask,
    scoring.grade,
    analysis.evaluate,
    analysis.calibrate,
    analysis.monitor,
    training.train,
    serving.serve,
):
    app.command(
        cls=PlainHelpCommand,
        short_help=command.__doc__,  # The default is truncated to one line.
        context_settings={"auto_envvar_prefix": "CONSENSUS"} if command is serving.serve else None,
    )(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_lines(f"consensus {version('consensus-uq')}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _require_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    if context.invoked_subcommand is None:
        print_lines(context.get_help())
        raise typer.Exit(EXIT_ERROR)


class _SanitizingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return sanitize_lines(super().format(record))


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is not None or sys.argv[1:2] != ["ask"]:
        return _run_command(arguments)
    # With torch imported, garbage collection and interpreter teardown would take a fifth of one question's time.
    gc.disable()
    exit_code = _run_command(arguments)
    atexit._run_exitfuncs()
    with suppress(OSError):  # A regular exit reports the failure.
        sys.stdout.flush()
        os._exit(exit_code)
    return exit_code


def _run_command(arguments: Sequence[str] | None) -> int:
    logger, handler = logging.getLogger("consensus"), logging.StreamHandler()
    handler.setFormatter(_SanitizingFormatter())
    logger.addHandler(handler)
    logger.propagate = False
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows pipe's encoding may lack some characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Rows allocate many small acyclic objects, so the default GC threshold triggers useless collections.
    gc.set_threshold(100_000)
    try:
        exit_code = app(arguments, prog_name="consensus", standalone_mode=False)
    except typer.Abort:
        return EXIT_INTERRUPTED
    except (ConsensusError, OSError, typer.TyperException) as error:
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        if message:
            print_lines(f"error: {' '.join(message.split())}", to_stderr=True)
        return EXIT_ERROR
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return exit_code or 0
