"""The recordings here are themselves simulated, from a hit rate and a drafter that are known."""

import dataclasses
import json
import random
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from policy.simulated import GPU_DRAFTER, GPU_TARGET, KNEE, scenario

from sglang_spec.cli.bench.metrics import Metrics, Timing
from sglang_spec.cli.bench.results import Results, Run, ServerRun
from sglang_spec.cli.load import Load
from sglang_spec.cli.plan.report import PlanFile
from sglang_spec.config.live import settings_of
from sglang_spec.config.options import Options
from sglang_spec.policy.simulation.bound import Ideal
from sglang_spec.policy.simulation.language import VOCAB_SIZE, Language, Script
from sglang_spec.policy.simulation.plain import PlainTarget
from sglang_spec.policy.simulation.predict import predict
from sglang_spec.policy.simulation.scenario import Workload, linear_profile, scaled
from sglang_spec.policy.simulation.target import Target
from sglang_spec.policy.target.known_text import KnownText
from sglang_spec.policy.target.requests import RequestTable, TargetReq
from sglang_spec.protocol.remote_reqs import LOOKUP

RELEASED = Path(__file__).with_name("data") / "plan-v1.json"
KNOWN = ("--hit-rate", 0.75, "--draft-step-ms", 15)
QUICK = ("--tokens", 200, "--max-drafters", 0, "--prompt-tokens", 40)


def counters_of(server):
    return {".".join(key): n for key, n in server.stats.counters.items()}


def recorded_runs(users):
    lengths = ((60, 100),) * 2
    workload, slow_machine = Workload(users, lengths, endless=False), scaled(KNEE, 1.25)
    case = scenario(hit_rate=0.6, workload=workload, target=slow_machine, seed=9)
    target = Target(case)
    drafter = target.drafters["0"]
    timings = [Timing("p", "all", *pair, 0, 1, 1, 99, None) for pair in lengths]
    for kind, totals in (("baseline", PlainTarget(case).run()), ("variant", target.run())):
        speeds = (totals.tokens, totals.seconds, None, totals.tokens_per_s)
        metrics = Metrics(*speeds, *[None] * 5, totals.accept_length, None)
        run = Run(kind, kind, Load(users), 0, metrics, timings, [])
        if kind == "variant":
            rows = {"drafted_rows.large": int(drafter.sessions.rows_drafted.sum())}
            run.target = ServerRun(settings_of(target.planner.options), counters_of(target), {}, 1)
            run.drafters = [ServerRun({"state": "on"}, counters_of(drafter) | rows, {})]
        yield run


@pytest.fixture(scope="module")
def recording():
    return msgspec.json.encode(Results(runs=[*recorded_runs(2), *recorded_runs(1)]))


@pytest.fixture
def plan(command, tmp_path, recording):
    (tmp_path / "cost.json").write_bytes(msgspec.json.encode(KNEE))
    (tmp_path / "bench.json").write_bytes(recording)
    return lambda *argv: command("plan", "--profile", "cost.json", *argv)


def written():
    return json.loads(Path("plan.json").read_text())


def test_it_predicts_each_variant_by_load_and_round_trip(plan):
    grid = ("--concurrency", "1,8", "--round-trip-ms", "0,300", "--output", "plan.json")
    variants = ("--variant", "auto", "--variant", "turns:mode=ordinary")
    status, out, _ = plan(*KNOWN, *QUICK, *grid, *variants)
    assert (status, written()["format"], written()["version"]) == (0, "sglang-spec-plan", 1)
    cases = written()["cases"]
    speedups = {
        (c["variant"], c["concurrency"], c["round_trip_s"]): c["predicted"]["speedup"]
        for c in cases
    }
    assert len(speedups) == 8
    assert speedups["auto", 1, 0] > speedups["auto", 1, 0.3] > speedups["turns", 1, 0.3]
    assert speedups["auto", 1, 0] > 2 > speedups["auto", 8, 0]
    assert "predicted by simulation" in out
    assert all(f"{speedup:.2f}x" in out for speedup in speedups.values())


def test_from_a_recording_it_finds_what_was_not_told_and_shows_measured_beside_predicted(plan):
    status, out, _ = plan("--results", "bench.json", "--tokens", 100, "--output", "plan.json")
    found, cases = written()["assumptions"], written()["cases"]
    assert status == 0
    assert found["hit_rates"]["on"] == pytest.approx(0.6, abs=0.05)
    assert found["draft_step_s"] == pytest.approx(0.015, rel=0.1)
    assert found["profile_scale"] == pytest.approx(1.25)
    assert [(c["concurrency"], c["measured"]["fitted"]) for c in cases] == [(1, True), (2, False)]
    for case in cases:
        assert case["predicted"]["speedup"] == pytest.approx(case["measured"]["speedup"], rel=0.1)
        assert f"{case['measured']['speedup']:.2f}x" in out


def test_the_made_up_text_has_the_hit_rate_and_the_lookup_share():
    script, hits, looked_up = Script(Language(0.7, 0.3), 200, 2000, random.Random(0)), 0, 0
    table = RequestTable(1, VOCAB_SIZE)
    entries = np.array([table.admit(TargetReq(np.array(script.text[:200]), 200, 2200))])
    known, options = KnownText(table, 64), Options()
    for position, token in list(enumerate(script.text))[200:]:
        hit = script.candidates(position - 1, script.text[position - 1])[0][0] == token
        hits += hit
        known.take_in(entries, options)
        known.propose(entries, options)
        chain = table.likeliest_chain(0, LOOKUP)
        looked_up += bool(hit and chain and chain[0][0] == token)
        table.append(0, [token])
    assert hits / 2000 == pytest.approx(0.7, abs=0.01)
    assert looked_up / hits == pytest.approx(0.3, abs=0.07)


def test_where_rows_are_free_the_bound_of_a_chain_is_a_geometric_series():
    options = {"num_steps": 3, "tree": "off"}
    case = scenario(target=linear_profile(0.1, 0), options=options, tokens=3000)
    expected = sum(0.75**k for k in range(4))
    assert Ideal(case).run().tokens_per_s * 0.1 == pytest.approx(expected, rel=0.04)


def test_padding_makes_a_busy_target_pay_for_rows_that_it_does_not_use():
    case = scenario(4, tokens=100)
    padded, exact = (predict(dataclasses.replace(case, backend=b)) for b in ("padded", "cpu"))
    assert 1 <= padded.bound < exact.bound


def test_a_padded_step_with_no_drafts_costs_what_a_plain_one_does():
    busy = predict(scenario(8, target=linear_profile(0.1, 0.1), backend="padded"))
    assert (busy.speedup, busy.bound) == pytest.approx((1, 1), abs=1e-3)


def test_a_target_needs_as_many_drafters_as_hold_its_requests_and_none_if_it_is_too_busy():
    roomy, options = linear_profile(0.2, 0), {"max_batch_size": 1, "num_steps": 2, "guesses": 1}
    workload = Workload(3, ((20, 60),) * 3, endless=False)
    needy = predict(scenario(target=roomy, options=options, workload=workload, tokens=10), 8)
    assert needy.drafters_needed == 3
    assert needy.speedup_with_needed > 1.2 * needy.speedup
    assert predict(scenario(4, target=linear_profile(0.1, 0.1)), 8).drafters_needed == 0


def test_it_reports_what_the_drafters_own_users_lose(plan):
    projected = msgspec.structs.replace(
        GPU_TARGET, key={"attention": "fa3", "projection": "made up"}
    )
    Path("cost.json").write_bytes(msgspec.json.encode(projected))
    Path("draft.json").write_bytes(msgspec.json.encode(GPU_DRAFTER))
    given = ("--draft-profile", "draft.json", "--hit-rate", 0.75, "--concurrency", 4, *QUICK)

    def predicted(*load):
        status, out, _ = plan(*given, *load, "--output", "plan.json")
        assert (status, "PROJECTION: made up" in out, "padded verify" in out) == (0, True, True)
        return written()["cases"][0]["predicted"], out

    alone, out = predicted()
    assert (alone["tenant_slowdown"], "slowed" in out) == (None, False)
    tight, _ = predicted("--draft-users", 4, "--spectre-tenant-slowdown", 0.03)
    loose, out = predicted("--draft-users", 4, "--spectre-tenant-slowdown", 0.3)
    assert 0 < tight["tenant_slowdown"] <= 0.03 < loose["tenant_slowdown"] <= 0.3
    assert tight["speedup"] < loose["speedup"] < alone["speedup"]
    assert f"{loose['tenant_slowdown']:.1%}" in out


def test_a_plan_has_every_field_of_the_released_format_and_needs_no_other(plan):
    def fields(document):
        case = document["cases"][0]
        parts = (document, document["assumptions"], case, case["predicted"])
        return {
            (n, key, type(value)) for n, part in enumerate(parts) for key, value in part.items()
        }

    plan(*KNOWN, *QUICK, "--concurrency", 1, "--output", "plan.json")
    assert fields(json.loads(RELEASED.read_text())) <= fields(written())
    assert msgspec.json.decode(RELEASED.read_bytes(), type=PlanFile).version == written()["version"]


def test_it_needs_no_torch():
    script = "import sys, sglang_spec.cli.plan.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ((), "--results FILE, or --hit-rate"),
        (("--hit-rate", 0.7), "the drafter's speed"),
        (("--hit-rate", 74), "from 0.01 to 0.99"),
        ((*KNOWN, "--profile", "missing.json"), "Cannot read missing.json"),
        ((*KNOWN, "--profile", "bench.json"), "bench.json is not a usable cost profile"),
        ((*KNOWN, "--results", "cost.json"), "not written by `sglang-spec bench`"),
        ((*KNOWN, "--variant", "long:num_steps=9"), "num_steps: expected"),
        ((*KNOWN, "--variant", "off:state=paused"), "not simulated"),
        ((*KNOWN, "--draft-users", -1), "from 0 to 1024"),
        ((*KNOWN, "--spectre-tenant-slowdown", "nan"), "from 0 to 100"),
        ((*KNOWN, "--output", "cost.json"), "is an input"),
        ((*KNOWN, "--output", "missing/plan.json"), "a folder that exists"),
    ],
)
def test_bad_input_is_named(plan, argv, cause):
    status, out, err = plan(*argv)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run: run["load"].update(rate=0.5), "no run to learn from"),
        (lambda run: run["load"].update(concurrency=0), "a concurrency must be"),
        (lambda run: run["requests"][0].update(prompt_tokens=0), "prompts and answers of 1"),
        (lambda run: run["metrics"].update(decode_tokens_per_s=500), "the profile of that target"),
        (lambda run: run.update(drafters=[]), "the drafter's speed"),
        (lambda run: run["target"] and run["target"]["counters"].clear(), "verified a draft"),
        (lambda run: run["target"] and run["target"]["settings"].update(mode=3), "mode: expected"),
    ],
)
def test_an_unusable_recording_is_named(plan, recording, damage, cause):
    document = json.loads(recording)
    for run in document["runs"]:
        damage(run)
    Path("bench.json").write_text(json.dumps(document))
    status, _, err = plan("--results", "bench.json", "--tokens", 100)
    assert status == 2
    assert cause in err
