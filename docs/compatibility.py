"""Writes compatibility.md: `python docs/compatibility.py`.

With `--run RELEASE` it first runs the tests that the table names, and notes which have passed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import sglang  # noqa: F401  It must load our CPU platform itself.

from sglang_spec.srt.loading.compatibility import conflicts
from sglang_spec.srt.releases.version import SUPPORTED

PAGE, PASSED = (Path(__file__).with_suffix(suffix) for suffix in (".md", ".json"))
ROOT, ROLES = PAGE.parents[1], ("target", "draft")
TEXT = """\
# SGLang's releases and features

The plugin supports SGLang {releases}, and a target on one can use a drafter on the other.
Installing the plugin over either release changes none of its packages. On any other release, a
launch with a `--spectre-` flag stops and says so.

A seed gives the same random numbers on both. SGLang {newest} rounds a frequency penalty
differently, which can change such a request's logprobs in the last digit, and rarely a token.

## Features

- **run**: the linked test has passed on that release, through real servers on a CPU.
- **read**: no test runs the feature there. It is allowed on a reading of SGLang's source.
- **refused**: the launch stops with the reason.

[Nothing has run on a GPU](gpu.md). Our tests run {newest} from its own wheel, but with the versions
of torch, FlashInfer and xgrammar that {oldest} installs. With its own, only the demo has run.

{features}

## Other options that are refused

{options}

`python docs/compatibility.py` writes this page from the tests and the code.
"""

_RANDOM = "serving/test_differential.py::test_with_a_real_drafter"
_OWN_USERS = (
    "serving/test_tenants.py::test_their_answers_do_not_change_when_drafts_share_their_batches"
)
_REQUESTS, _ENGINE = "serving/test_requests.py::test_", "serving/test_engine.py::test_"
_RANKS = "families/test_qwen3.py::TestTensorParallelism::test_"
_GROUPS = "families/test_qwen3.py::TestDpAttentionWithExpertParallelism::test_"
_HYBRID = "families/test_features.py::TestQwen35WithAnAdapterAsOnAGpu::test_"
_LARGE = "families/test_deployments.py::test_"
_TIGHT = "serving/test_differential.py::test_with_pages_short_chunks_and_little_kv"
_RETRACTS = "serving/test_tenants.py::test_draft_kv_yields_to_them_even_when_they_must_retract"
_SAME = "drafts_are_accepted_and_change_nothing"
_BYPASSES = "refused: it bypasses our checks of requests"
_NO_PLUGINS = "refused: Ray's actors load no plugins"


# The feature, its option if the plugin may refuse that, and its test on a target and on a drafter.
# A refusal that does not go by an option stands in the test's place.
# fmt: off
FEATURES = [
    ("Greedy and seeded sampling, logprobs", None, _RANDOM, _OWN_USERS),
    ("Penalties", None, f"{_REQUESTS}all_penalties_together_give_the_same_logprobs", _OWN_USERS),
    ("Streams, stops and grammars", None, _RANDOM, None),
    ("Tool-call and reasoning parsers", None,
     f"{_REQUESTS}streaming_parsers_lose_nothing_of_a_block", None),
    ("Custom logit processors", None,
     f"{_REQUESTS}what_cannot_be_sped_up_decodes_plainly_and_is_counted", None),
    ("Overlap scheduler, pages, chunked prefill", None, _TIGHT, _RETRACTS),
    ("Retraction", None,
     f"{_ENGINE}requests_retracted_for_lack_of_kv_end_as_if_nothing_had_happened", _RETRACTS),
    ("Prefix cache", None,
     f"{_ENGINE}the_prefix_cache_hits_as_often_as_without_a_drafter", None),
    ("Weight updates", None, f"{_ENGINE}a_target_takes_new_weights_and_goes_on_speculating",
     f"{_ENGINE}a_drafter_may_flush_or_take_new_weights_in_the_middle_of_an_answer"),
    ("Metrics", None, f"{_REQUESTS}sglangs_gauges_hold_for_drafts_of_varying_length",
     "serving/test_tenants.py::test_drafting_stays_out_of_the_metrics_that_bill_and_scale"),
    ("LoRA", None, f"{_HYBRID}drafts_change_no_logprob",
     f"{_HYBRID}a_drafter_drafts_while_its_users_use_an_adapter"),
    ("Recurrent layers (Qwen3.5, Qwen3-Next)", None,
     f"{_HYBRID}a_next_turn_goes_on_from_the_right_cached_state",
     "refused: their state cannot be rolled back after a rejected draft"),
    ("Mixed chunks, returned hidden states", None,
     f"{_HYBRID}drafts_and_mixed_chunks_change_no_hidden_state", None),
    ("Mixtures of experts", None, f"{_RANKS}{_SAME}", None),
    ("Multimodal models (such requests get no drafts)", None, None, None),
    ("Quantized weights and KV, on a GPU", None, None, None),
    ("Our DSpark heads", None, f"{_RANKS}a_heads_drafts_are_verified_and_change_nothing", "-"),
    ("PARSE", None, f"{_RANKS}all_ranks_keep_the_kv_of_a_judged_draft",
     f"{_RANKS}all_ranks_keep_the_kv_of_a_judged_draft"),
    ("Tensor parallelism", None, f"{_RANKS}{_SAME}",
     f"{_RANKS}the_drafters_ranks_draft_inside_their_own_users_steps"),
    ("Data parallelism", "dp_size", f"{_LARGE}each_replica_is_a_client_of_its_own", None),
    ("DP attention", "attn_dp_size", f"{_GROUPS}{_SAME}", None),
    ("Expert parallelism", None, f"{_GROUPS}{_SAME}", None),
    ("All-to-all MoE backends", None, None, None),
    ("Pipeline parallelism", "pp_size", None, None),
    ("Several nodes", None, f"{_LARGE}a_target_on_two_nodes", None),
    ("A decode server behind SGLang's router", "disaggregation_mode",
     f"{_LARGE}a_decode_server_behind_the_router", None),
    ("Several tokenizer workers", None, f"launch/test_workers.py::test_{_SAME}", None),
    ("`--config` files", None, None, f"launch/test_workers.py::test_{_SAME}"),
    ("`sglang_spec.Engine`", None,
     "launch/test_offline.py::test_rollouts_are_a_servers_plain_answers_with_the_latest_weights",
     None),
    ("gRPC beside HTTP", "grpc_port", "launch/test_grpc.py::test_a_prediction_is_read", None),
    ("The Rust front end", None, _BYPASSES, _BYPASSES),
    ("Ray", None, _NO_PLUGINS, _NO_PLUGINS),
]
# fmt: on
TESTS = sorted({test for feature in FEATURES for test in feature[2:] if "::" in (test or "")})


def refusal(option, role, release):
    _, refused_for, why = conflicts(release).get(option, (None, "nobody", None))
    return why if refused_for in (None, role) else None


def cell(option, test, role, release):
    if why := refusal(option, role, release):
        return f"refused: {why}"
    if test and test not in TESTS:
        return test
    # The tests run on the oldest release unless they are told otherwise.
    if test and (release == SUPPORTED[0] or test in json.loads(PASSED.read_text())[release]):
        return f"[run](../test/{test.partition('::')[0]})"
    return "read"


def feature_rows():
    """A reason is given once, in the last column."""
    for name, option, *tests in FEATURES:
        pairs = zip(tests, ROLES, strict=True)
        cells = [cell(option, *pair, r).partition(": ") for pair in pairs for r in SUPPORTED]
        reasons = dict.fromkeys(why for _, _, why in cells if why)
        yield [name, *(word for word, _, _ in cells), "; ".join(reasons)]


def option_rows():
    options = {option for release in SUPPORTED for option in conflicts(release)}
    for option in sorted(options - {feature[1] for feature in FEATURES}):
        releases = [release for release in SUPPORTED if option in conflicts(release)]
        fine, role, why = conflicts(releases[0])[option]
        flag = f"`--{option.replace('_', '-')}`" + "".join(f" other than {v}" for v in fine)
        roles = {None: "both", "target": "target", "draft": "drafter"}[role]
        yield [flag, roles, "both" if releases[1:] else releases[0], why]


def table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def render():
    columns = [f"{role}, {release}" for role in ("Target", "Drafter") for release in SUPPORTED]
    return TEXT.format(
        releases=" and ".join(SUPPORTED),
        oldest=SUPPORTED[0],
        newest=SUPPORTED[-1],
        features=table(["Feature", *columns, "Why it is refused"], feature_rows()),
        options=table(["Option", "Role", "Release", "Why"], option_rows()),
    )


def note_results(release, report):
    """`report` is JUnit XML. A test has passed if one of its cases has, and none has failed."""
    passed, failed, noted = set(), set(), json.loads(PASSED.read_text())
    for case in ElementTree.parse(report).iter("testcase"):
        _, folder, module, *classes = case.get("classname").split(".")
        test = "::".join((f"{folder}/{module}.py", *classes, case.get("name").partition("[")[0]))
        if {part.tag for part in case} & {"failure", "error"}:
            failed.add(test)
        elif case.find("skipped") is None:
            passed.add(test)
    noted[release] = sorted(({*noted[release]} | passed) & {*TESTS} - failed)
    PASSED.write_text(json.dumps(noted, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", choices=SUPPORTED[1:])
    if release := parser.parse_args().run:
        with tempfile.NamedTemporaryFile() as report:
            pytest = [sys.executable, "-m", "pytest", "--slow", "-n", "2", "--sglang", release]
            tests = [f"test/{test}" for test in TESTS]
            subprocess.run([*pytest, "--junitxml", report.name, *tests], cwd=ROOT)
            note_results(release, report.name)
    PAGE.write_text(render())
