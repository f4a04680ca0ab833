"""Writes the commonest words of a text as CSV: wordcount.py TEXT REPORT"""

import csv
import re
import sys
from collections import Counter
from pathlib import Path

WORD = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)*")


def commonest(text: str, limit: int = 3) -> list[tuple[str, int]]:
    """Words with their counts, most frequent first, then in alphabetical order."""
    counts = Counter(WORD.findall(text.casefold()))
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:limit]


def write_report(source: Path, report: Path) -> None:
    rows = commonest(source.read_text(encoding="utf-8"))
    with report.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("word", "count"), *rows])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    write_report(Path(sys.argv[1]), Path(sys.argv[2]))
