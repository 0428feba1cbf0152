"""A user's program whose `sglang_spec.Engine` is a drafter. It answers each line of its input."""

import json
import sys

import sglang_spec


def main(model, link):
    keywords = {"max_total_tokens": 4096, "max_running_requests": 16}
    keywords |= {"spectre_role": "draft", "spectre_listen": [link]}
    with sglang_spec.Engine(model_path=model, **keywords) as engine:
        for line in sys.stdin:
            print(json.dumps(engine.generate(**json.loads(line))["output_ids"]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
