"""A user's program around `sglang_spec.Engine`. It prints what it saw, as JSON.

It has its own process, since an engine's shutdown ends every child of its process.
"""

import json
import os
import sys
from unittest import mock

import sglang_spec

PROMPT = list(range(500, 520))
SAMPLING = {"max_new_tokens": 16, "temperature": 0.8, "sampling_seed": 3, "ignore_eos": True}
# Keywords and environments that cannot work, by what the error must say.
REFUSED = {
    "--spectre-mode: expected auto|ordinary|parallel": ({"spectre_mode": "fast"}, {}),
    "--spectre-listen is for --spectre-role draft": ({"spectre_listen": "zmq://a:1"}, {}),
    "spectre_drafter'": ({"spectre_drafter": "zmq://a:1"}, {}),
    "not both": ({"server_args": None}, {}),
    "remove --pp-size": ({"pp_size": 2}, {}),
    "remove --use-ray": ({"use_ray": True}, {}),
    "remove --grpc-mode": ({"grpc_mode": True}, {}),
    "remove --smg-grpc-mode": ({"smg_grpc_mode": True}, {}),
    "remove SGLANG_RUST_SERVER": ({}, {"SGLANG_RUST_SERVER": "1"}),
    "take no --api-key": ({"tokenizer_worker_num": 2, "api_key": "key"}, {}),
    "there is no folder": ({"spectre_dspark_path": "/no/such/head"}, {}),
}


def error_of(function, *args, **keywords):
    try:
        function(*args, **keywords)
    except (ValueError, TypeError) as error:
        return str(error)
    return ""


def main(model, other_model, link, cost_profile):
    seen = {"light": "torch" not in sys.modules, "errors": {}}
    from safetensors.torch import load_file

    from support.served import eventually

    keywords = {
        "model_path": model,
        "max_total_tokens": 4096,
        "max_running_requests": 16,
        "spectre_role": "target",
        "spectre_drafters": [link],
        "spectre_lookup": False,
        "spectre_mode": "ordinary",
        "spectre_verify_budget": "full",
        "spectre_cost_profile": cost_profile,
    }
    for cause, (wrong, environment) in REFUSED.items():
        with mock.patch.dict(os.environ, environment):
            seen["errors"][cause] = error_of(sglang_spec.Engine, **keywords | wrong)

    with sglang_spec.Engine(**keywords) as engine:

        def rollout():
            params = SAMPLING | {"custom_params": {"spectre_prediction": " a b"}}
            reply = engine.generate(input_ids=PROMPT, sampling_params=params, return_logprob=True)
            return reply["meta_info"]

        def drafted_rollouts():
            """The first would meet stale KV, and the last has had drafts accepted."""
            metas = [rollout()]
            eventually(lambda: metas.append(rollout()) or metas[-1]["spec_num_correct_drafts"])
            return metas

        seen["at_first"] = drafted_rollouts()
        engine.begin_weight_update()
        weights = load_file(f"{other_model}/model.safetensors")
        engine.update_weights_from_tensor(list(weights.items()))
        engine.end_weight_update()
        seen["from_tensors"] = drafted_rollouts()
        engine.update_weights_from_disk(model)
        seen["from_disk"] = drafted_rollouts()
        seen["errors"]["input_ids"] = error_of(engine.generate, input_ids=[10**8])
        seen["status"] = engine.get_server_info()["internal_states"][0]["spectre"]
        seen["errors"]["remote: expected"] = error_of(engine.spectre, remote="sometimes")
        engine.spectre(remote="never", drafters=[])
        seen["changed"] = engine.spectre(remote="on-request", lookup=True)["settings"]
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
