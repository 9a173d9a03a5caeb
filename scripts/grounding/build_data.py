"""Writes the training rows and the development rows of the shipped grounding detectors.

    python scripts/grounding/build_data.py DATA OUTPUT_DIRECTORY

DATA/training holds RAGTruth's training split, MiniCheck, FactCG and HaluEval as JSON Lines in xz. The output is one
pass of training: a source that is seen several times is repeated in it, with other augmentations each time.
"""

import json
import lzma
import random
import sys
import tomllib
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import augmentation
from records import RecordSet
from templates import Row, build_row, list_errors, render_row

CORPUS_DIRECTORY = Path(__file__).parent / "corpus"
RAGTRUTH_EPOCHS, CORPUS_EPOCHS, RECORD_SET_COUNT, SHORT_ANSWER_COUNT = 3, 2, 10_000, 4_000
_SOURCES_OVERLAPPING_TEST = {"11333", "15812", "15823"}


def read_public_rows(path: Path) -> list[Row]:
    with lzma.open(path, "rt") as lines:
        return [
            build_row(
                row["question"] or "",
                [row["context"]] if isinstance(row["context"], str) else row["context"],
                row["answer"],
                row.get("spans") or [],
                row["correct"],
            )
            | {"source_id": row["source_id"], "set": path.name.partition(".")[0].removesuffix("_train")}
            for row in map(json.loads, lines)
            if row["source_id"] not in _SOURCES_OVERLAPPING_TEST and row["answer"].strip()
        ]


def expand_corpus() -> Iterator[Row]:
    """Yield each error of each template, and as many copies of its supported answer."""
    for path in sorted(CORPUS_DIRECTORY.glob("*.toml")):
        name = "corpus_multilingual" if path.stem.startswith("multilingual") else "corpus"
        for document in tomllib.loads(path.read_text())["document"]:
            passages = document["passages"]
            for question, template in document["turns"]:
                errors = list_errors(template)
                for error in [*errors, *[None] * (len(errors) * 2 // 3 + 1)]:
                    yield render_row(question, passages, template, error) | {"source_id": passages[0], "set": name}


def is_development_row(row: Row) -> bool:
    return zlib.crc32(row["source_id"].encode()) % 14 == 0


def build_rows(data: Path, rng: random.Random) -> tuple[list[Row], list[Row]]:
    """Return the training rows and the development rows."""

    def read_sets(*names: str) -> list[Row]:
        return [row for name in names for row in read_public_rows(data / "training" / f"{name}.jsonl.xz")]

    ragtruth = read_sets("ragtruth_qa_train", "ragtruth_summary_train", "ragtruth_data2txt_train")
    corpus = list(expand_corpus())
    development = list({json.dumps(row): row for row in filter(is_development_row, ragtruth + corpus)}.values())
    ragtruth, corpus = ([row for row in rows if not is_development_row(row)] for rows in (ragtruth, corpus))
    claims = read_sets("minicheck_c2d", "minicheck_d2c", "factcg_hotpot")
    references = rng.sample([row for row in read_sets("halueval_qa") if row["correct"]], SHORT_ANSWER_COUNT)
    editable = [row for row in ragtruth + claims + claims if row["correct"] and row["set"] != "ragtruth_data2txt"]
    edited = [augmentation.apply_minimal_edit(row, rng) for row in editable]
    edited += [augmentation.replace_short_answer(row, rng) for row in references]
    records = [row | {"set": "records"} for _ in range(RECORD_SET_COUNT) for row in RecordSet(rng).generate_rows()]
    pool = sorted({text for row in ragtruth + corpus + references for text in row["context"] if len(text) < 900})
    rows = ragtruth * RAGTRUTH_EPOCHS + corpus * CORPUS_EPOCHS + claims + references + records
    rows += [row | {"set": "edited"} for row in edited if row]
    rows += [row for row in claims if row["correct"] and rng.random() < 0.5]  # To balance their edits.
    rows += [
        row
        | {"context": rng.sample(pool, rng.randint(1, 3)), "correct": False, "set": "unrelated"}
        | {"spans": [[0, len(row["answer"]), False]]}
        for row in rng.sample(references + claims, 2_000)
    ]

    def augment_row(row: Row) -> Row:
        if row["set"] == "corpus" and rng.random() < 0.15:
            row = augmentation.relabel_passages(row, rng)
        elif rng.random() < (0.04 if row["set"].startswith("ragtruth") else 0.15):
            row = augmentation.add_irrelevant_passages(row, pool, rng)
        is_english = row["set"] != "corpus_multilingual"
        return augmentation.add_boilerplate(row, rng) if is_english and rng.random() < 0.1 else row

    return [augment_row(row) for row in rows], development


def main(data: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, rows in zip(("training", "development"), build_rows(data, random.Random(0)), strict=True):
        (output_directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(name, dict(Counter((row["set"], row["correct"]) for row in rows)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
