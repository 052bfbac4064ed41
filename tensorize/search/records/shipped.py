"""The records that the package carries. They guide a search, and never count as measured here."""

from pathlib import Path

from tensorize.search.records.record import Record
from tensorize.search.records.text import read_export

# A link to logs/tuned.
FOLDER = Path(__file__).with_name("tuned")


def shipped_records() -> list[Record]:
    return [x for path in sorted(FOLDER.glob("*.jsonl")) for x in read_export(path).records]
