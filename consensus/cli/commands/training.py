"""The `train` command."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from consensus.cli.commands.analysis import LabelsOption
from consensus.cli.options import add_settings_options
from consensus.cli.output import print_lines

_MODEL_SETTINGS = ("model", "nli_model", "grounding_model", "chat", "device", "dtype")


@add_settings_options(
    include=(*_MODEL_SETTINGS, "seed", "prompt", "shots", "examples", "max_tokens", "encoding", "split")
)
def train(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="Scored records with any labels; for grounding, rows with context, answer, and correct or spans.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Output directory; names the score.")],
    options: dict[str, Any],
    kind: Annotated[
        Literal["probe", "tuned", "temperature", "grounding"],
        typer.Option(
            help="A linear probe on hidden states, a LoRA adapter, a token temperature, "
            "or a grounding detector for --grounding-model."
        ),
    ] = "probe",
    reader: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A local model that extracts features from another's answers.")
    ] = None,
    labels: LabelsOption = None,
    epochs: Annotated[int, typer.Option(min=1, help="Training epochs, for --kind tuned or grounding.")] = 2,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the score in the directory.")] = False,
) -> None:
    """Train a score for --methods DIR, or a detector for --grounding-model DIR. Rerunning the command resumes."""
    from consensus.training.trainer import train as learn

    print_lines(
        learn(file, output, kind=kind, reader=reader, labels=labels, epochs=epochs, overwrite=overwrite, **options)
    )
