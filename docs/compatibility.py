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

from sglang_spec.srt.cpu.platform import GPU_OPTIONS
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
- **not run**: the launch allows it, but no test has passed there. Compare answers yourself.
- **refused**: the launch stops with the reason.

[Little has run on a GPU](gpu.md). Our tests run {newest} from its own wheel, but with the versions
of torch, FlashInfer and xgrammar that {oldest} installs. The serving tests have also passed with
its own, but for the packages that only a GPU uses, and with FlashInfer 0.7.2.

{features}

HiCache's test has the host tier only, and stand-ins for pinned memory and for its copy kernel.
The tests of sessions, the prefix cache, retraction, HiCache and disaggregation fill each KV slot
with NaN until it is written.

## Other options that are refused

{options}

On a target, SGLang itself refuses `--disaggregation-decode-enable-radix-cache` and
`--enable-pd-role-switch`. [Some options](operating.md#what-cannot-go-together) are refused only
together with others.

Our CPU platform also refuses these, which need a GPU: {gpu_options}.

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
_OPTIONS = "families/test_options.py::Test"
_ROUTES = f"{_OPTIONS}PrioritiesSessionsAndRoutes::test_"
_STRICT = f"{_OPTIONS}StrictThinkingAndSchedules::test_"
_UNCACHED = f"{_OPTIONS}LlguidanceWithNoPrefixCache::test_"
_EXPERTS = f"{_OPTIONS}ExpertsMixedChunksAndOutlines::test_"
_IMAGES = f"{_OPTIONS}ImagesAndIntervals::test_"
_SURFACE = "random_requests_get_the_plain_answers"
_TWO_NODES = f"{_LARGE}a_drafter_with_its_experts_on_two_nodes"
_BYPASSES = "refused: it bypasses our checks of requests"


def _both(test):
    return None, test, test


# The feature, its option if the plugin may refuse that, and its test on a target and on a drafter.
# A refusal that does not go by an option stands in the test's place.
# fmt: off
FEATURES = [
    ("Greedy and seeded sampling, logprobs", None, _RANDOM, _OWN_USERS),
    ("Penalties", None, f"{_REQUESTS}all_penalties_together_give_the_same_logprobs", _OWN_USERS),
    ("Streams, stops and grammars", None, _RANDOM, f"{_ROUTES}{_SURFACE}"),
    ("Tool-call and reasoning parsers", None,
     f"{_REQUESTS}streaming_parsers_lose_nothing_of_a_block", f"{_ROUTES}{_SURFACE}"),
    ("Grammars by llguidance", *_both(f"{_UNCACHED}a_grammar_ends_as_on_a_plain_server")),
    ("Grammars by outlines",
     *_both(f"{_EXPERTS}a_grammar_beside_drafted_requests_changes_no_answer")),
    ("`--enable-strict-thinking`", *_both(f"{_STRICT}thinking_ends_at_its_budget")),
    ("`--incremental-streaming-output`, ids and cache reports in answers",
     *_both(f"{_ROUTES}{_SURFACE}")),
    ("`--stream-interval`", *_both(f"{_IMAGES}a_stream_in_intervals_ends_at_its_stop")),
    ("`--allow-auto-truncate`", *_both(f"{_ROUTES}a_prompt_and_its_answer_are_cut_to_the_context")),
    ("Custom logit processors", None,
     f"{_REQUESTS}what_cannot_be_sped_up_decodes_plainly_and_is_counted",
     f"{_EXPERTS}a_custom_logit_processor_works_beside_drafted_requests"),
    ("Overlap scheduler, pages, chunked prefill", None, _TIGHT, _RETRACTS),
    ("Retraction", None,
     f"{_ENGINE}requests_retracted_for_lack_of_kv_end_as_if_nothing_had_happened", _RETRACTS),
    ("Prefix cache", None,
     f"{_ENGINE}the_prefix_cache_hits_as_often_as_without_a_drafter",
     f"{_ROUTES}the_prefix_cache_keeps_an_answer_unless_it_is_thinking"),
    ("`--strip-thinking-cache`",
     *_both(f"{_ROUTES}the_prefix_cache_keeps_an_answer_unless_it_is_thinking")),
    ("No prefix cache, no chunks", *_both(f"{_UNCACHED}{_SURFACE}")),
    ("HiCache", *_both(f"{_OPTIONS}HiCache::test_kv_that_comes_back_from_the_host_was_written")),
    ("Sessions, streaming or not", *_both(f"{_ROUTES}a_session_goes_on_as_on_a_plain_server")),
    ("`--enable-session-radix-cache`", *_both(f"{_ROUTES}turns_may_share_a_session_id")),
    ("Priorities and preemption",
     *_both(f"{_ROUTES}an_urgent_request_preempts_others_and_changes_no_answer")),
    ("Other policies of scheduling and eviction, several detokenizers",
     *_both(f"{_STRICT}{_SURFACE}")),
    ("`/pause_generation`", *_both(f"{_ROUTES}a_pause_changes_no_answer")),
    ("`/abort_request`", *_both(f"{_ROUTES}aborting_all_leaves_the_start_of_the_plain_answer")),
    ("Sleeping and waking: `/release_memory_occupation`, `/resume_memory_occupation`",
     *_both(f"{_ROUTES}sleeping_changes_no_answer")),
    ("`/v1/score`, `/v1/decisions`", *_both(f"{_ROUTES}scoring_beside_an_answer_changes_neither")),
    ("`/weights_checker`",
     *_both(f"{_UNCACHED}the_weight_checker_sees_an_update_restore_what_it_has_reset")),
    ("Weight updates", None, f"{_ENGINE}a_target_takes_new_weights_and_goes_on_speculating",
     f"{_ENGINE}a_drafter_may_flush_or_take_new_weights_in_the_middle_of_an_answer"),
    ("Metrics", None, f"{_REQUESTS}sglangs_gauges_hold_for_drafts_of_varying_length",
     "serving/test_tenants.py::test_drafting_stays_out_of_the_metrics_that_bill_and_scale"),
    ("LoRA", None, f"{_HYBRID}drafts_change_no_logprob",
     f"{_HYBRID}a_drafter_drafts_while_its_users_use_an_adapter"),
    ("Loading and unloading adapters",
     *_both(f"{_HYBRID}adapters_come_and_go_while_others_decode")),
    ("Recurrent layers (Qwen3.5, Qwen3-Next)", None,
     f"{_HYBRID}a_next_turn_goes_on_from_the_right_cached_state",
     "refused: their state cannot be rolled back after a rejected draft"),
    ("Mixed chunks, returned hidden states", None,
     f"{_HYBRID}drafts_and_mixed_chunks_change_no_hidden_state",
     f"{_EXPERTS}mixed_chunks_change_no_hidden_state"),
    ("Mixtures of experts", None, f"{_RANKS}{_SAME}", _TWO_NODES),
    ("Multimodal models (such requests get no drafts)",
     *_both(f"{_IMAGES}an_image_beside_drafted_requests_changes_no_answer")),
    ("Our DSpark heads", None, f"{_RANKS}a_heads_drafts_are_verified_and_change_nothing", "-"),
    ("PARSE", None, f"{_RANKS}all_ranks_keep_the_kv_of_a_judged_draft",
     f"{_RANKS}all_ranks_keep_the_kv_of_a_judged_draft"),
    ("Tensor parallelism", None, f"{_RANKS}{_SAME}",
     f"{_RANKS}the_drafters_ranks_draft_inside_their_own_users_steps"),
    ("Data parallelism", "dp_size", f"{_LARGE}each_replica_is_a_client_of_its_own", None),
    ("DP attention", "attn_dp_size", f"{_GROUPS}{_SAME}", None),
    ("Expert parallelism", None, f"{_GROUPS}{_SAME}", _TWO_NODES),
    ("Pipeline parallelism", "pp_size", None, None),
    ("Several nodes", None, f"{_LARGE}a_target_on_two_nodes", _TWO_NODES),
    ("A decode server behind SGLang's router", "disaggregation_mode",
     f"{_LARGE}a_decode_server_behind_the_router", None),
    ("Several tokenizer workers", *_both(f"launch/test_workers.py::test_{_SAME}")),
    ("`--config` files", None, f"{_STRICT}{_SAME}", f"launch/test_workers.py::test_{_SAME}"),
    ("`sglang_spec.Engine`", None,
     "launch/test_offline.py::test_rollouts_are_a_servers_plain_answers_with_the_latest_weights",
     "launch/test_offline.py::test_an_engine_drafts_and_answers_its_own_program"),
    ("gRPC beside HTTP", "grpc_port", "launch/test_grpc.py::test_a_prediction_is_read",
     "launch/test_grpc.py::test_a_drafters_own_users_get_what_they_get_over_http"),
    ("The Rust front end", None, _BYPASSES, _BYPASSES),
    ("Ray", "use_ray", None, None),
    ("Only on a GPU: quantized weights and KV", None, None, None),
    ("Only on a GPU: all-to-all MoE backends, returned routed experts", None, None, None),
    ("Only on a GPU: `--enable-memory-saver`, offloaded weights, HiCache's storage backends",
     None, None, None),
    ("Only on a GPU: `--dcp-size`", "dcp_size", None, None),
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
    if test in json.loads(PASSED.read_text())[release]:
        return f"[run](../test/{test.partition('::')[0]})"
    return "not run"


def feature_rows():
    """A reason is given once, in the last column."""
    for name, option, *tests in FEATURES:
        pairs = zip(tests, ROLES, strict=True)
        cells = [cell(option, *pair, r).partition(": ") for pair in pairs for r in SUPPORTED]
        reasons = dict.fromkeys(why for _, _, why in cells if why)
        yield [name, *(word for word, _, _ in cells), "; ".join(reasons)]


def flag_of(option):
    return f"`--{option.replace('_', '-')}`"


def option_rows():
    options = {option for release in SUPPORTED for option in conflicts(release)}
    for option in sorted(options - {feature[1] for feature in FEATURES}):
        releases = [release for release in SUPPORTED if option in conflicts(release)]
        fine, role, why = conflicts(releases[0])[option]
        flag = flag_of(option) + (f" other than {', '.join(map(str, fine))}" if fine else "")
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
        gpu_options=", ".join(flag_of(name) for name in GPU_OPTIONS if name not in conflicts()),
    )


def note_results(release, report):
    """`report` is JUnit XML. A test has passed if one of its cases has, and none has failed."""
    passed, failed, noted = set(), set(), json.loads(PASSED.read_text())
    for case in ElementTree.parse(report).iter("testcase"):
        module, in_class, rest = case.get("classname").removeprefix("test.").partition(".Test")
        names = [*[f"Test{rest}"] * bool(in_class), case.get("name").partition("[")[0]]
        test = "::".join((f"{module.replace('.', '/')}.py", *names))
        if {part.tag for part in case} & {"failure", "error"}:
            failed.add(test)
        elif case.find("skipped") is None:
            passed.add(test)
    noted[release] = sorted(({*noted[release]} | passed) & {*TESTS} - failed)
    PASSED.write_text(json.dumps(noted, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", choices=SUPPORTED)
    if release := parser.parse_args().run:
        with tempfile.NamedTemporaryFile() as report:
            pytest = [sys.executable, "-m", "pytest", "--slow", "-n", "2", "--sglang", release]
            tests = [f"test/{test}" for test in TESTS]
            subprocess.run([*pytest, "--junitxml", report.name, *tests], cwd=ROOT)
            note_results(release, report.name)
    PAGE.write_text(render())
