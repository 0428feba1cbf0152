"""Writes chat requests for the benchmarks of draft sources, from public sets in their own order.

python benchmark/request_sets.py SPIDER_DEV SPIDER_TABLES BFCL_SIMPLE OUT

Spider (Yu et al., 2018): evaluation_examples/examples/dev.json and tables.json in
github.com/taoyds/spider. BFCL (Patil et al.): BFCL_v4_simple_python.json in
github.com/ShishirPatil/gorilla, under berkeley-function-call-leaderboard/bfcl_eval/data.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

COUNT = 60
MAX_TOKENS = 128
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
Record = dict[str, Any]


def chat(system: str, question: str) -> Record:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0}


def describe(database: Record) -> Iterator[str]:
    """A line for each table and for each foreign key."""
    tables, columns = database["table_names_original"], database["column_names_original"]
    for number, table in enumerate(tables):
        yield f"{table}({', '.join(name for owner, name in columns if owner == number)})"
    for key in database["foreign_keys"]:
        yield " references ".join(f"{tables[columns[i][0]]}.{columns[i][1]}" for i in key)


def sql_request(example: Record, database: Record) -> Record:
    task = "Answer with one SQLite query and nothing else. The database has these tables:"
    return chat("\n".join([task, *describe(database)]), example["question"])


def json_schema(value: Any) -> Any:
    """BFCL names types as Python does."""
    if not isinstance(value, dict):
        return value
    return {
        key: JSON_TYPES.get(item, item)
        if key == "type" and type(item) is str
        else json_schema(item)
        for key, item in value.items()
    }


def json_request(example: Record) -> Record:
    [function], [[question]] = example["function"], example["question"]
    schema = json_schema(function["parameters"])
    task = "Answer with the arguments for this function, as one JSON object:"
    request = chat(f"{task}\n{json.dumps(function | {'parameters': schema})}", question["content"])
    named = {"name": "arguments", "schema": schema}
    return request | {"response_format": {"type": "json_schema", "json_schema": named}}


def main(dev: str, tables: str, bfcl: str, out: str) -> None:
    examples = json.loads(Path(dev).read_bytes())
    databases = {database["db_id"]: database for database in json.loads(Path(tables).read_bytes())}
    sets = {
        "sql": [sql_request(e, databases[e["db_id"]]) for e in examples],
        "json": [json_request(json.loads(x)) for x in Path(bfcl).read_bytes().splitlines()[:COUNT]],
    }
    Path(out).mkdir(parents=True, exist_ok=True)
    for name, requests in sets.items():
        lines = [json.dumps(request) + "\n" for request in requests[:COUNT]]
        Path(out, f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
