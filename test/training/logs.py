"""Logs of a target that always says the same, which a tiny random model can soon learn."""

import json

COLOURS, ANIMALS = "red green blue yellow black white", "cat dog horse sheep goat"
QUICK = "--rank 2 --epochs 4 --learning-rate 0.02"


def of(answer, count=12, **fields):
    asked = ({"role": "user", "content": f"Say list {number}."} for number in range(count))
    reply = [{"role": "assistant", "content": answer}] if answer else []
    return [{"messages": [question, *reply], **fields} for question in asked]


def command(model, records, folder, output, *flags):
    (file := folder / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    words = ["train", "drafter", "--model", model, "--draft-model", model, "--prompts", file]
    return list(map(str, [*words, "--output", folder / output, *QUICK.split(), *flags]))


def report(folder):
    return json.loads((folder / "report.json").read_text())
