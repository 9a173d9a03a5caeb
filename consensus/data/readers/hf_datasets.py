"""Read Hugging Face data sets, from the Hub or from a directory that `save_to_disk` wrote."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from consensus.core.errors import ConsensusError, summarize_error
from consensus.data.cells import normalize_header
from consensus.data.readers.delimited import RawRow
from consensus.data.readers.splits import select_splits
from consensus.data.serialization import TypedTableRow

_HUB_PREFIX = "hf://"
_URL_PATTERN = re.compile(r"hf://(?:datasets/)?(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<subset>.+?))?/?")
_DATA_FILE_PATTERN = re.compile(r"\*|\.(?:parquet|jsonl?|csv|tsv|arrow|txt|gz|zst|zip)$")
_BATCH_SIZE = 1024


def is_dataset(path: str | Path) -> bool:
    return str(path).startswith(_HUB_PREFIX) or any(
        all((Path(path) / name).is_file() for name in names)
        for names in (["dataset_dict.json"], ["dataset_info.json", "state.json"])
    )


def load_splits(path: str | Path, split: str | None) -> dict[str, Any]:
    """Return the selected splits as `datasets.Dataset` objects, by name. They are memory-mapped."""
    try:
        import datasets
    except ImportError as error:
        raise ConsensusError(
            f"reading {path} requires the datasets package ({summarize_error(error)}); install the datasets extra"
        ) from error
    try:
        if str(path).startswith(_HUB_PREFIX):
            arguments = _parse_url(str(path))
            names = select_splits(datasets.get_dataset_split_names(**arguments), split, str(path))
            arguments["name"] = arguments.pop("config_name")
            return {name: datasets.load_dataset(**arguments, split=name) for name in names}
        splits = datasets.load_from_disk(str(path))
    except ConsensusError:
        raise
    except (OSError, LookupError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise ConsensusError(f"cannot read {path}: {_describe_error(error, str(path))}") from error
    if not isinstance(splits, Mapping):
        splits = {str(splits.split or "train"): splits}
    return {name: splits[name] for name in select_splits(list(splits), split, str(path))}


def read_dataset_rows(dataset: Any) -> Iterator[RawRow]:
    """Yield the rows of a split. A gold answer's class index becomes its name, unless it indexes `choices`."""
    has_choices = "choices" in map(normalize_header, dataset.features)
    class_names = {
        header: dict(enumerate(feature.names))
        for header, feature in dataset.features.items()
        if hasattr(feature, "names") and normalize_header(header) in ("answer", "answers") and not has_choices
    }
    for start in range(0, len(dataset), _BATCH_SIZE):
        rows = dataset.select(range(start, min(start + _BATCH_SIZE, len(dataset)))).to_list()
        for row_number, row in enumerate(rows, start + 1):
            labels = {header: names.get(row[header]) for header, names in class_names.items()}
            yield RawRow(row_number, TypedTableRow(row | labels))


def _parse_url(url: str) -> dict[str, Any]:
    if not (match := _URL_PATTERN.fullmatch(url)) or match["name"].startswith("datasets/"):
        raise ConsensusError(f"expected hf://datasets/OWNER/NAME[@REVISION][/CONFIGURATION or /FILE], got {url!r}")
    is_file = bool(_DATA_FILE_PATTERN.search(match["subset"] or ""))
    return {
        "path": f"{_HUB_PREFIX}datasets/{match['name']}",
        "revision": match["revision"],
        "config_name": None if is_file else match["subset"],
        "data_files": match["subset"] if is_file else None,
    }


def _describe_error(error: Exception, path: str) -> str:
    if configurations := re.search(r"pick one among the available configs: (\[.*?\])", str(error)):
        return f"it has the configurations {configurations[1]}; name one, as in {path.rstrip('/')}/CONFIGURATION"
    return summarize_error(error)
