"""`data/cpu-*.json` are real: SmolLM2-135M drafted for SmolLM2-1.7B, each on one core.

The recording has been cut down to the counters that `plan` reads.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from sglang_spec.cli.plan.report import PlanFile
from sglang_spec.config.address import parse_addresses
from sglang_spec.config.live import settings_of
from sglang_spec.config.options import Options

DATA = Path(__file__).with_name("data")
PROFILE = ("--profile", "cpu-target.json")
RECORDED = (*PROFILE, "--results", "cpu-results.json")
KNOWN = (*PROFILE, "--hit-rate", 0.75, "--draft-step-ms", 5)
QWEN = ("--model", "32b", "--draft-model", "0.6b")
RIG = (*QWEN, "--gpu", "H200", "--prompt-tokens", 1000, "--answer-tokens", 256)


def qwen3(hidden, mlp, layers, heads, kv_heads, **more):
    sizes = {"vocab_size": 151936, "hidden_size": hidden, "intermediate_size": mlp}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    return {"model_type": "qwen3", "num_hidden_layers": layers, **sizes, **attention, **more}


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
CONFIGS = {
    "32b": qwen3(5120, 25600, 64, 64, 8),
    "0.6b": qwen3(1024, 3072, 28, 16, 8, tie_word_embeddings=True),
    "30b-a3b": qwen3(2048, 6144, 48, 32, 4, model_type="qwen3_moe", **EXPERTS),
    # The defaults of transformers for these are DeepSeek-V3's and gpt-oss-120b's.
    "deepseek": {"model_type": "deepseek_v3", "quantization_config": {"quant_method": "fp8"}},
    "gpt-oss": {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
}


def write_config(name, config):
    Path(name).mkdir(exist_ok=True)
    Path(name, "config.json").write_text(json.dumps(config))


@pytest.fixture
def run(command, tmp_path):
    shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)
    for name, config in CONFIGS.items():
        write_config(name, config)
    return lambda *argv: command("plan", *argv)


@pytest.fixture
def plan(run):
    """Gives the plan's file, and what was printed."""

    def plan(*argv):
        status, out, err = run("--max-drafters", 0, *argv, "--output", "plan.json")
        assert status == 0, err
        return msgspec.json.decode(Path("plan.json").read_bytes(), type=PlanFile), out

    return plan


@pytest.fixture
def predict(plan):
    """Gives the prediction for one load."""
    return lambda users, *argv: plan(*argv, "--concurrency", users)[0].cases[0].predicted


def row_of(out, start):
    return next(" ".join(line.split()) for line in out.splitlines() if line.startswith(start))


# The recorded figures of docs/benchmarks.md, at 1, 16 and 64 requests.
@pytest.mark.parametrize(
    ("argv", "recorded"),
    [
        ((), [3.36, 2.50, 1.77]),
        (("--variant", "chains:tree=off"), [2.50, 2.22, 1.72]),
        (("--variant", "ahead:mode=parallel"), [3.03, 2.51, 1.78]),
        (("--variant", "turns:mode=ordinary"), [3.01, 1.96, 1.38]),
        (("--draft-users", 4), [2.53, 1.70, 1.20]),
    ],
)
def test_from_names_it_comes_near_the_paced_rig(plan, argv, recorded):
    found, _ = plan(*RIG, "--concurrency", "1,16,64", *argv)
    assert [case.predicted.speedup for case in found.cases] == pytest.approx(recorded, rel=0.15)
    rivals = [case.predicted.standalone_speedup for case in found.cases]
    assert rivals == pytest.approx([2.33, 2.17, 1.56], rel=0.02)


def test_from_names_it_comes_near_an_h100(plan):
    """Its steps were padded. Its models left more room for KV, so 64 requests are left out."""
    found, _ = plan(*RIG, "--gpu", "H100", "--concurrency", "1,16", "--backend", "padded")
    assert found.assumptions.plain_step_s == pytest.approx(0.0249, rel=0.1)
    assert [case.predicted.speedup for case in found.cases] == pytest.approx([3.04, 1.96], rel=0.16)


def test_from_a_real_run_it_comes_near_each_load_and_shows_what_was_measured(plan):
    found, out = plan(*RECORDED)
    fitted = {case.concurrency: case.measured.fitted for case in found.cases}
    assert fitted == {1: True, 2: False, 4: False, 8: False}
    assert found.cases[0].predicted.plain_tokens_per_s == pytest.approx(9.85, abs=0.01)
    for case in found.cases:
        assert case.predicted.speedup == pytest.approx(case.measured.speedup, rel=0.15)
    assert "9.9 (1.00x) ~21.6 (2.19x) 26.1 (2.65x) 13.0 (1.32x)" in row_of(out, "default *")


def test_it_takes_all_the_settings_that_a_target_of_this_release_reports(plan):
    document = json.loads(Path("cpu-results.json").read_text())
    settings = settings_of(Options(role="target", drafters=parse_addresses("zmq://127.0.0.1:9")))
    for target in filter(None, (run.get("target") for run in document["runs"])):
        target["settings"] = settings | target["settings"]
    before = plan(*RECORDED)[0].cases
    Path("cpu-results.json").write_text(json.dumps(document))
    assert [case.predicted for case in plan(*RECORDED)[0].cases] == [c.predicted for c in before]


def test_a_measured_standalone_takes_the_place_of_its_estimate(plan):
    document = json.loads(Path("cpu-results.json").read_text())
    plain = document["runs"][0]
    faster = plain["metrics"] | {"decode_tokens_per_s": 3 * plain["metrics"]["decode_tokens_per_s"]}
    rival = plain | {"kind": "rival", "arm": "standalone", "metrics": faster}
    document["runs"] += [rival, plain | {"kind": "rival", "arm": "ngram"}]
    Path("cpu-results.json").write_text(json.dumps(document))
    found, out = plan(*RECORDED, "--hit-rate", 0.75)
    assert [c.measured.standalone_speedup for c in found.cases] == [pytest.approx(3), *[None] * 3]
    assert row_of(out, "default").endswith(" 29.6 (3.00x) 26.1 (2.65x) 13.0 (1.32x) local drafter")


def test_a_drafter_that_was_seen_to_slow_the_verify_gains_less(plan):
    def speedup():
        return (
            plan(*RECORDED, "--hit-rate", 0.75, "--concurrency", 1)[0].cases[-1].predicted.speedup
        )

    apart, document = speedup(), json.loads(Path("cpu-results.json").read_text())
    document["runs"][1]["target"]["estimates"]["interference"] = 0.3
    Path("cpu-results.json").write_text(json.dumps(document))
    assert speedup() < 0.9 * apart


def test_a_profile_takes_the_place_of_a_name(plan):
    names = ("--model", "no/such", "--draft-model", "no/such", "--gpu", "H100")
    found, out = plan(*names, *PROFILE, "--draft-profile", "cpu-drafter.json", "--concurrency", 1)
    steps = found.assumptions.plain_step_s, found.assumptions.draft_step_s
    assert steps == pytest.approx((0.0913, 0.0043), abs=1e-4)
    assert "from the profile" in out


def test_it_shows_each_target_gpu_and_all_gpus_and_labels_estimates(plan):
    found, out = plan(*QWEN, "--gpu", "h100", "--tp-size", 4, "--drafters", 2, "--concurrency", 8)
    p = found.cases[0].predicted
    local, remote = (p.plain_tokens_per_s * x for x in (p.standalone_speedup, p.speedup))
    speeds = [word for word in row_of(out, "auto").split() if word.startswith("~")]
    assert speeds == [
        f"~{x:.1f}" for x in (p.plain_tokens_per_s / 4, local / 4, remote / 4, remote / 6)
    ]
    assert "~ are estimates" in out
    assert "74% with lookup on; assumed" in out


@pytest.mark.parametrize(
    ("argv", "verdict"),
    [
        (("--concurrency", 1), "remote on a spare GPU, else local drafter"),
        (("--concurrency", 64), "remote on a spare GPU, else local drafter"),
        (("--concurrency", 16, "--draft-users", 4), "local drafter"),
        (("--concurrency", 256), "plain decoding"),
        (("--concurrency", 1, "--tp-size", 8), "remote drafter"),
    ],
)
def test_it_names_the_better_buy(plan, argv, verdict):
    assert row_of(plan(*RIG, *argv)[1], "auto").rpartition(") ")[2] == verdict


def test_a_local_drafter_takes_kv_from_the_target(plan):
    found, out = plan(*RIG, "--gpu", "H100", "--concurrency", 64)
    p = found.cases[0].predicted
    # 88% of 80 GiB, less 65.5 and 1.2 GB of weights, at 256 and 112 KiB for each of 1,256 tokens.
    assert (p.running, p.standalone_running) == (30, 18)
    assert p.speedup > 1.2 * p.standalone_speedup
    assert "18 fit" in out


@pytest.mark.parametrize(
    ("model", "gpu", "gpus", "gigabytes_read"),
    [
        ("32b", "H200", 1, 64.0),  # of 32.8 billion weights, 0.8 billion are the embedding
        ("32b", "L40S", 2, 64.0),
        ("30b-a3b", "H200", 1, 6.1),  # 3.3 billion are active
        ("deepseek", "H200", 8, 37.6),  # 37 billion are active, in 8 bits but for the head
    ],
)
def test_a_step_reads_the_active_weights_on_the_fewest_gpus(plan, model, gpu, gpus, gigabytes_read):
    given = plan("--model", model, "--gpu", gpu, "--draft-step-ms", 2, "--concurrency", 1)[0]
    layers, bandwidth = CONFIGS[model].get("num_hidden_layers", 61), {"H200": 4800, "L40S": 864}
    fixed_s = layers * (40e-6 + 20e-6 * (gpus > 1))
    read_s = given.assumptions.plain_step_s - fixed_s
    assert given.assumptions.target_gpus == gpus
    assert read_s * 0.8 * bandwidth[gpu] * gpus == pytest.approx(gigabytes_read, rel=0.02)


def test_further_rows_of_a_mixture_of_experts_read_further_weights(predict):
    dense, sparse = (predict(1, *RIG, "--model", model) for model in ("32b", "30b-a3b"))
    assert sparse.bound < 0.5 * dense.bound


@pytest.mark.parametrize(
    ("model", "chains"), [("deepseek", True), ("gpt-oss", True), ("32b", False)]
)
def test_latent_attention_and_windows_get_chains(predict, model, chains):
    argv = (*RIG, "--model", model, "--hit-rate", 0.4)
    usual, chain = predict(1, *argv), predict(1, *argv, "--variant", "chains:tree=off")
    assert (usual == chain) == chains


@pytest.mark.parametrize(
    ("stored", "flag", "bits"),
    [
        (None, "none", "16"),
        ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, "fp8", "8"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "awq", "4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "fp4", "4"),
        ({"config_groups": {"0": {"weights": {"num_bits": 8, "type": "int"}}}}, "int8", "8"),
        ({"config_groups": {"0": {"weights": {"num_bits": 8, "type": "float"}}}}, "fp8", "8"),
    ],
)
def test_quantization_comes_from_the_configuration_or_the_flag(plan, stored, flag, bits):
    write_config("small", CONFIGS["32b"] | ({"quantization_config": stored} if stored else {}))
    found, _ = plan(*RIG, "--concurrency", "1,128", "--model", "small")
    assert found.cases == plan(*RIG, "--concurrency", "1,128", "--quantization", flag)[0].cases
    assert found.assumptions.target["bits"] == bits
    expected_s = 2.56e-3 + (1.56 + 31.2 * int(bits) / 8) / 3840
    assert found.assumptions.plain_step_s == pytest.approx(expected_s, rel=0.01)


def test_it_estimates_each_variant_by_load_and_round_trip(plan):
    variants = ("--variant", "auto", "--variant", "turns:mode=ordinary")
    found, out = plan(*KNOWN, "--concurrency", "1,8", "--round-trip-ms", "0,50", *variants)
    speedups = {
        (c.variant, c.concurrency, c.round_trip_s): c.predicted.speedup for c in found.cases
    }
    assert len(speedups) == 8
    assert speedups["auto", 1, 0] > speedups["auto", 1, 0.05] > speedups["turns", 1, 0.05]
    assert speedups["auto", 1, 0] > 2 > speedups["auto", 8, 0]
    assert all(f"{speedup:.2f}x" in out for speedup in speedups.values())


@pytest.mark.parametrize(
    "worse",
    [
        ("--hit-rate", 0.6),
        ("--host-us", 1000),
        ("--draft-step-ms", 5),
        ("--draft-row-ms", 0.2),
        ("--draft-batch-size", 2),
        ("--answer-tokens", 8),
        ("--backend", "ragged"),
        ("--backend", "padded"),
        *(("--variant", f"v:{setting}") for setting in ("num_steps=2", "prompt_keep=0.4")),
        *(("--variant", f"v:{setting}") for setting in ("guesses=1", "verify_budget=full")),
    ],
    ids=str,
)
def test_each_flag_counts(predict, worse):
    usual = (*RIG, "--draft-step-ms", 1.5)
    assert predict(4, *usual, *worse).speedup < 0.99 * predict(4, *usual).speedup


def test_where_rows_are_free_the_bound_of_a_chain_is_a_geometric_series(predict):
    chain = ("--variant", "v:num_steps=3,tree=off", "--hit-rate", 0.75, "--answer-tokens", 20000)
    assert predict(1, *RIG, *chain).bound == pytest.approx(sum(0.75**k for k in range(4)), rel=1e-3)


def test_padding_makes_a_busy_target_pay_for_rows_that_it_does_not_use(predict):
    padded, exact = (predict(8, *KNOWN, "--backend", backend) for backend in ("padded", "cpu"))
    assert 1 <= padded.bound < exact.bound


def test_a_target_loses_nothing_by_a_bad_drafter_unless_it_must_verify_all(predict):
    bad = (*KNOWN, "--hit-rate", 0.01)
    assert predict(8, *bad).speedup == 1
    assert predict(8, *bad, "--variant", "all:verify_budget=full").speedup < 0.5


def test_lookup_drafts_with_no_drafter_at_all(predict):
    alone = (*KNOWN, "--drafters", 0, "--lookup-share", 0.5)
    assert predict(1, *alone).speedup > 1.3
    assert predict(1, *alone, "--variant", "off:lookup=off").speedup == 1


def test_a_target_needs_as_many_drafters_as_hold_its_requests_and_none_if_it_is_too_busy(predict):
    needy = predict(3, *RIG, "--draft-batch-size", 1, "--max-drafters", 8)
    assert needy.drafters_needed == 3
    assert needy.speedup_with_needed > 1.2 * needy.speedup
    assert predict(32, *KNOWN, "--max-drafters", 8).drafters_needed == 0


def test_it_reports_what_the_drafters_own_users_lose(plan, predict):
    alone, none, tight, loose = (
        predict(4, *RIG, "--draft-users", users, "--spectre-tenant-slowdown", allowance)
        for users, allowance in ((0, 0.1), (4, 0), (4, 0.03), (4, 0.3))
    )
    assert (alone.tenant_slowdown, none.tenant_slowdown, none.speedup) == (None, 0, 1)
    assert 0 < tight.tenant_slowdown <= 0.03 < loose.tenant_slowdown <= 0.3
    assert 1 < tight.speedup < loose.speedup < alone.speedup
    assert "Its users slowed" in plan(*RIG, "--draft-users", 4)[1]
    assert "Its users slowed" not in plan(*RIG)[1]


def test_a_plan_has_every_field_of_the_released_format_and_needs_no_other(plan):
    def fields(file):
        document = json.loads(Path(file).read_text())
        case = document["cases"][0]
        parts = (document, document["assumptions"], case, case["predicted"])
        return {
            (n, key, type(value)) for n, part in enumerate(parts) for key, value in part.items()
        }

    found, _ = plan(*KNOWN, "--concurrency", 1, "--tokens", 200, "--seed", 3)
    assert fields("plan-v1.json") <= fields("plan.json")
    released = msgspec.json.decode(Path("plan-v1.json").read_bytes(), type=PlanFile)
    assert (released.format, released.version) == (found.format, found.version)


def test_it_needs_no_torch_until_it_is_given_a_name():
    script = "import sys, sglang_spec.cli.plan.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ((), "--model and --gpu, or --profile"),
        (QWEN, "--model and --gpu, or --profile"),
        ((*QWEN, "--gpu", "H1000"), "H200"),
        ((*RIG, "--gpu", "L4", "--tp-size", 2), "64 GB of weights, so 2 x L4 has no room"),
        ((*RIG, "--draft-model", "deepseek"), "so 1 x H200 has no room"),
        ((*RIG, "--model", "no/such"), "Cannot use the configuration of no/such"),
        ((*RIG, "--draft-model", "."), "model_type"),
        (PROFILE, "the drafter's speed"),
        ((*PROFILE, "--hit-rate", 74), "from 0.01 to 0.99"),
        ((*PROFILE, "--draft-row-ms", 1), "needs --draft-step-ms"),
        ((*KNOWN, "--profile", "missing.json"), "Cannot read missing.json"),
        ((*KNOWN, "--profile", "cpu-results.json"), "is not a usable cost profile"),
        ((*KNOWN, "--results", "cpu-target.json"), "not written by `sglang-spec bench`"),
        ((*KNOWN, "--variant", "long:num_steps=99"), "num_steps: expected"),
        ((*KNOWN, "--variant", "off:state=paused"), "cannot plan state"),
        ((*KNOWN, "--draft-users", -1), "from 0 to 1024"),
        ((*KNOWN, "--spectre-tenant-slowdown", "nan"), "from 0 to 100"),
        ((*KNOWN, "--output", "cpu-target.json"), "would overwrite"),
        ((*KNOWN, "--output", "missing/plan.json"), "Cannot write missing/plan.json"),
    ],
)
def test_bad_input_is_named(run, monkeypatch, argv, cause):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, out, err = run(*argv)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 10**4}, "1 to 1,000 layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"quantization_config": {"quant_method": "new"}}, "give --quantization"),
    ],
)
def test_an_unusable_configuration_is_named(run, change, cause):
    write_config("32b", CONFIGS["32b"] | change)
    status, _, err = run(*RIG)
    assert status == 2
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
        (lambda run: run["target"] and run["target"]["counters"].update(x=-1), "out of range"),
        (lambda run: run["target"] and run["target"]["settings"].update(mode=3), "mode: expected"),
    ],
)
def test_an_unusable_recording_is_named(run, damage, cause):
    document = json.loads(Path("cpu-results.json").read_text())
    for recorded in document["runs"]:
        damage(recorded)
    Path("cpu-results.json").write_text(json.dumps(document))
    status, _, err = run(*RECORDED)
    assert status == 2
    assert cause in err
