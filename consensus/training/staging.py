"""Replaces a trained score without losing the previous one on failure.

Training writes its weights and checkpoints to a staging directory inside the output directory, which may be a mount
point or the working directory and so cannot itself be renamed. Writing `score.json` there commits the new score.
"""

import shutil
from pathlib import Path

import msgspec

from consensus.data.writers import atomic_write
from consensus.scores.supervised import METADATA_FILENAME, TrainedScore

STAGING_NAME = ".staging"


def prepare_staging_directory(output_directory: Path) -> Path:
    """Create the staging directory, or delete everything but the checkpoints from an existing one."""
    staging_directory = output_directory / STAGING_NAME
    staging_directory.mkdir(parents=True, exist_ok=True)
    _delete_files(staging_directory, except_pattern="*.checkpoint")
    if not (output_directory / METADATA_FILENAME).exists():
        _delete_files(output_directory, except_pattern=METADATA_FILENAME)
    return staging_directory


def commit_score(output_directory: Path, metadata: TrainedScore) -> None:
    """Write the staged score's metadata and replace the previous score with it."""
    try:
        with atomic_write(output_directory / STAGING_NAME / METADATA_FILENAME) as temporary_path:
            temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(metadata), indent=1))
        install_staged_score(output_directory)
    except KeyboardInterrupt:
        install_staged_score(output_directory)
        raise


def install_staged_score(output_directory: Path) -> None:
    """Move a committed score, if there is one, out of the staging directory.

    Idempotent: `score.json` is deleted last and moved last, so a second call completes an interrupted one.
    """
    staging_directory = output_directory / STAGING_NAME
    if not (staging_directory / METADATA_FILENAME).exists():
        return
    if (output_directory / METADATA_FILENAME).exists():
        _delete_files(output_directory, except_pattern=METADATA_FILENAME)
        (output_directory / METADATA_FILENAME).unlink()
    for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == METADATA_FILENAME):
        if path.suffix != ".checkpoint":
            path.replace(output_directory / path.name)
    shutil.rmtree(staging_directory)


def _delete_files(directory: Path, except_pattern: str) -> None:
    for path in directory.iterdir():
        if path.is_file() and not path.match(except_pattern):
            path.unlink()
