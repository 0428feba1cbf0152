"""`sglang_spec.Engine` as a target, for offline batches and RL rollouts, and as a drafter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from launch import drafting, rollouts

from families.answers import assert_drafts_change_nothing
from families.servers import SMALL_POOL
from sglang_spec.cli.servers import HOST, free_port
from support.served import TIMEOUT_S, Served, eventually, role

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(pair, link, folder):
    models = [server.model for server in pair]
    command = [sys.executable, rollouts.__file__, *models, link, str(folder / "cost.json")]
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=TIMEOUT_S)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


def test_importing_the_package_stays_light(seen):
    assert seen["light"]


@pytest.mark.parametrize("cause", [*rollouts.REFUSED, "input_ids", "remote: expected"])
def test_what_cannot_work_raises_with_the_cause(seen, cause):
    assert cause in seen["errors"][cause]


def test_keywords_are_settings(seen):
    settings = seen["status"]["settings"]
    assert (settings["lookup"], settings["verify_budget"]) == ("off", "full")


def test_its_owner_changes_settings_with_no_key(seen):
    expected = {"remote": "on-request", "drafters": [], "lookup": "on"}
    assert expected.items() <= seen["changed"].items()


def test_rollouts_are_a_servers_plain_answers_with_the_latest_weights(seen, target, drafter):
    def plain(server):
        params = rollouts.SAMPLING | {"custom_params": {"spectre": False}}
        answer = server.generate(rollouts.PROMPT, fields={"return_logprob": True}, **params)
        return answer["meta_info"]["output_token_logprobs"]

    first, second = plain(target), plain(drafter)
    assert first != second
    for stage, expected in {"at_first": first, "from_tensors": second, "from_disk": first}.items():
        assert all(meta["output_token_logprobs"] == expected for meta in seen[stage]), stage


def test_a_prediction_is_counted(seen):
    assert seen["at_first"][0]["rejected_prediction_tokens"] == 2


def test_an_engine_drafts_and_answers_its_own_program(drafter, model, folder):
    link, env = f"zmq://{HOST}:{free_port()}", {"OMP_NUM_THREADS": "1"}
    flags = [*role("target", link), *SMALL_POOL, "--spectre-lookup", "off"]
    flags += ["--spectre-cost-profile", str(folder / "cost.json")]
    command = [sys.executable, drafting.__file__, drafter.model, link]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with (
        subprocess.Popen(command, text=True, env=os.environ | env, **pipes) as program,
        Served(model, flags, log=folder / "drafted.log", env=env) as target,
    ):
        target.wait_ready()
        eventually(target.drafters_up)
        assert_drafts_change_nothing(target)
        asked = {"input_ids": rollouts.PROMPT, "sampling_params": rollouts.SAMPLING}
        printed, _ = program.communicate(json.dumps(asked), TIMEOUT_S)
    expected = drafter.generate(rollouts.PROMPT, **rollouts.SAMPLING)["output_ids"]
    assert json.loads(printed.splitlines()[-1]) == expected
