"""Writes two tasks of PARSE's benchmark, in which a right answer can be worded in many ways.

    python benchmark/parse_tasks.py testset.csv country-by-capital-city.json OUT

The first file is the E2E data set's (tuetschek/e2e-dataset, CC BY-SA 4.0), and the second is from
samayo/country-json (MIT). Each task gets a file to calibrate on, and one to test on.
"""

import csv
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def restaurants(file: Path) -> Iterator[tuple[str, str]]:
    """A description is right if it names the landmark."""
    with file.open(newline="") as lines:
        for row in list(csv.reader(lines))[1:]:
            facts = dict(re.findall(r"(\w[\w ]*)\[(.*?)\]", row[0]))
            if "near" in facts:
                kind = " ".join(facts[key] for key in ("food", "eatType") if key in facts)
                place = f"{facts['name']}, the {kind or 'restaurant'} near {facts['near']}"
                yield f"Write a short advertisement for {place}.", facts["near"]


def capitals(file: Path) -> Iterator[tuple[str, str]]:
    """An answer is right if it names the city."""
    for row in json.loads(file.read_bytes()):
        if re.fullmatch(r"[A-Za-z]+", row["city"] or ""):  # other names have several spellings
            yield f"What is the capital of {row['country']}, and what is it like?", row["city"]


def main(e2e: str, countries: str, out: str) -> None:
    Path(out).mkdir(parents=True, exist_ok=True)
    for task, file in ((restaurants, e2e), (capitals, countries)):
        lines = [json.dumps({"prompt": p, "answer": a}) for p, a in dict(task(Path(file))).items()]
        random.Random(0).shuffle(lines)
        for part, own in (("train", lines[::2]), ("test", lines[1::2])):
            Path(out, f"{task.__name__}-{part}.jsonl").write_text("\n".join(own) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
