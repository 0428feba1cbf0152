"""Writes the two tasks of PARSE's benchmark, each as a file to calibrate on and one to test on.

python benchmark/parse_tasks.py GSM8K_TRAIN GSM8K_TEST OUT
"""

import json
import re
import sys
from pathlib import Path


def capitals(record: dict[str, str]) -> dict[str, str]:
    """One that the small model does well: restore the capitals of a question's first sentence."""
    sentence = re.split(r"(?<=[a-z]{3}[.?])\s", record["question"])[0]
    prompt = f"Correct the capitalization of this sentence: {sentence.lower()}"
    return {"prompt": prompt, "answer": sentence}


def main(train: str, test: str, out: str) -> None:
    Path(out).mkdir(parents=True, exist_ok=True)
    for part, file in (("train", train), ("test", test)):
        records = list(map(json.loads, Path(file).read_text().splitlines()))
        for task, rows in (("gsm8k", records), ("capitals", map(capitals, records))):
            Path(out, f"{task}-{part}.jsonl").write_text(
                "".join(json.dumps(r) + "\n" for r in rows)
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
