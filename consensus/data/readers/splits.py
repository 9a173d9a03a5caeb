"""Select the splits of a data set, which are never merged unless that is requested."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from consensus.core.errors import ConsensusError, format_suggestion

ALL_SPLITS = "all"
_SPLIT_BY_KEYWORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SEPARATOR_PATTERN = re.compile(r"[-._ =\d]+")
_SHARD_PATTERN = re.compile(r"((?:train|validation|test)\w*|unsupervised)-\d{5}-of-\d{5}")
"""The Hub's file names, which hold the whole name of a split such as validation_matched."""


def select_splits(available_splits: Collection[str], split: str | None, input_name: str) -> list[str]:
    """Return the splits that `split` names: one, several joined by `+`, or `all`. None requires at most one split."""
    if split is None and len(available_splits) > 1:
        raise ConsensusError(
            f"{input_name} has the splits {', '.join(available_splits)}; choose one with --split, "
            f"or merge them with --split {ALL_SPLITS}"
        )
    if split in (None, ALL_SPLITS):
        return list(available_splits)
    if not available_splits:
        raise ConsensusError(f"split requires an input that has splits, but {input_name} has none; got {split!r}")
    names = [name if name in available_splits else _SPLIT_BY_KEYWORD.get(name, name) for name in str(split).split("+")]
    for name in names:
        if name not in available_splits:
            raise ConsensusError(f"{input_name} has no split {name!r}{format_suggestion(name, list(available_splits))}")
    return list(dict.fromkeys(names))


def select_split_files(relative_names: Mapping[Path, str], split: str | None, input_name: str) -> list[Path]:
    """Return the files of `split`. A file belongs to the split that its own name, or else a directory's, contains."""
    split_by_file = {file: _find_split(Path(name)) for file, name in relative_names.items()}
    names = select_splits(sorted(set(filter(None, split_by_file.values()))), split, input_name)
    return [file for file, name in split_by_file.items() if split in (None, ALL_SPLITS) or name in names]


def _find_split(relative_path: Path) -> str | None:
    if shard := _SHARD_PATTERN.match(relative_path.name):
        return shard[1]
    words = (word for part in reversed(relative_path.parts) for word in _SEPARATOR_PATTERN.split(part.casefold()))
    return next(filter(None, map(_SPLIT_BY_KEYWORD.get, words)), None)
