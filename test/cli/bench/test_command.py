import functools
import json
import re
from pathlib import Path

import psutil
import pytest

from sglang_spec.cli.bench import command as bench_command
from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.client import ADMIN_KEY_VARIABLE
from sglang_spec.cli.load import Load
from support.mock_server import LAUNCH_SETTINGS, launches

SMALL = ["--max-new-tokens", 10, "--output", "r.json"]


@pytest.fixture
def target(serve, model):
    return serve("target", model)


@pytest.fixture
def bench(command, target):
    """Against running servers."""
    common = ["--target-url", target.url, "--num-prompts", 2, "--repeats", 1, *SMALL]
    return lambda *argv: command("bench", *common, *argv)


@pytest.fixture
def launched(command, mock_sglang, model, monkeypatch):
    monkeypatch.setattr(bench_command, "Benchmark", functools.partial(Benchmark, idle_s=0.01))
    common = ["--model", model, "--draft-model", model, *SMALL]
    return lambda *argv: command("bench", *common, *argv)


def runs():
    return Results.read(Path("r.json")).runs


def test_variants_are_interleaved_each_from_the_launch_settings(bench, serve, target):
    plain = serve()
    variants = ["--variant", "a:mode=ordinary,num-steps=3", "--variant", "b:lookup=off"]
    status, out, _ = bench("--baseline-url", plain.url, "--repeats", 2, "--counters", *variants)
    assert status == 0
    assert "Outputs equal" in out
    assert "target: rounds.parallel" in out
    assert [run.arm for run in runs()] == ["plain", "a", "b", "b", "a", "plain"]
    launch = LAUNCH_SETTINGS["target"]
    assert runs()[1].target.settings == launch | {"mode": "ordinary", "num_steps": 3}
    assert runs()[2].target.settings == launch | {"lookup": "off"}
    assert target.settings == launch
    for run in runs()[1:5]:
        assert run.target.counters == {"rounds.parallel": 6}
        assert (run.metrics.accept_length, run.metrics.cached_share) == (3, 0)
    assert len(plain.bodies("/generate")) == 1 + 2 * 2  # one to warm up


def test_with_no_plain_server_the_baseline_is_the_paused_target(bench, target):
    assert bench("--temperature", 0.7)[0] == 0
    assert [run.arm for run in runs()] == ["paused", "spectre", "no-lookup"]
    assert runs()[0].metrics.accept_length is None
    assert len({b["sampling_params"]["sampling_seed"] for b in target.bodies("/generate")}) == 2


def test_an_arm_that_speculated_nothing_says_so(bench):
    _, out, _ = bench("--variant", "on", "--variant", "idle:state=shadow")
    assert "idle (nothing speculated)" in out
    assert "on (nothing speculated)" not in out


def test_differing_outputs_fail_the_benchmark(bench, command, serve):
    status, out, _ = bench("--baseline-url", serve(wrong_from=5).url)
    assert status == 1
    assert "after 5 tokens" in out
    assert command("bench", "--show", "r.json")[0] == 1
    assert command("bench", "--show", "r.json", "--allow-mismatch")[0] == 0


def test_a_warm_cache_prefills_once_and_claims_no_end_to_end_figure(bench, serve, target):
    drafter = serve("draft")
    loads = ["--concurrency", "1,4", "--rate", 500]
    assert bench("--warm-cache", "--drafter-url", drafter.url, *loads)[0] == 0
    assert [len(run.requests) for run in runs() if run.arm == "spectre"] == [2, 4, 2]
    lengths = [body["sampling_params"]["max_new_tokens"] for body in target.bodies("/generate")]
    assert lengths.count(1) == 4
    assert target.bodies("/flush_cache") == drafter.bodies("/generate") == []
    assert all(run.metrics.cached_share > 0.9 for run in runs())
    assert {run.metrics.tokens_per_s for run in runs()} == {None}


def write(*records):
    Path("p.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "--prompts", "p.jsonl", "--in-order"


def test_a_logged_request_reaches_the_chat_route_whole(bench, target):
    logged = {
        "messages": [{"role": "user", "content": "Where?"}],
        "tools": [{"type": "function", "function": {"name": "find"}}],
        "tool_choice": "required",
        "prediction": {"type": "content", "content": "Here."},
        "cache_salt": "team",
        "max_tokens": 7,
    }
    completion = {"url": "/v1/completions", "body": {"prompt": "abc", "stop": "."}}
    assert bench(*write(logged, completion), "--variant", "on")[0] == 0
    *_, first, second = target.bodies("/v1/chat/completions")
    assert first.items() >= logged.items()
    assert "input_ids" not in first
    assert (len(second["input_ids"]), second["stop"]) == (3, ".")  # with no template
    assert [timing.output_tokens for timing in runs()[1].requests] == [7, 10]
    assert runs()[1].metrics.accept_length == 3


def test_sglangs_records_are_replayed_in_the_order_in_which_they_came(bench, target):
    def exported(rid, time, **sampling):
        request = {"rid": rid, "input_ids": [5, 6], "cache_salt": "team"}
        request["sampling_params"] = {"max_new_tokens": 4, "regex": "a+"} | sampling
        return {"request_parameters": json.dumps(request), "request_received_ts": time}

    kept = exported("a", 9) | {"spectre": {"remote": False}}
    twice = [exported(rid, 8, n=2, sampling_seed=3) for rid in "bc"]
    assert bench(*write(kept, *twice), "--variant", "on")[0] == 0
    common = {"max_new_tokens": 4, "regex": "a+", "temperature": 1.0, "ignore_eos": False}
    *samples, last = bodies = target.bodies("/generate")[-3:]
    assert {body["sampling_params"]["sampling_seed"] for body in samples} == {3, 4}
    assert last["sampling_params"]["custom_params"] == {"spectre": "local"}
    for body in bodies:
        assert (body["input_ids"], body["cache_salt"]) == ([5, 6], "team")
        assert body["sampling_params"].items() >= common.items()
    names = [timing.name for timing in runs()[1].requests]
    assert names == ["p.jsonl:2", "p.jsonl:2, sample 2", "p.jsonl:1"]


def test_a_request_that_opted_out_does_so_wherever_its_text_goes(bench, target):
    records = [{"text": "a", "input_ids": [64], "headers": {"x-spectre": "false"}}] * 2
    assert bench(*write(*records), "--warm-cache")[0] == 0
    sent = [b["sampling_params"] for b in target.bodies("/generate") if 64 in b["input_ids"]]
    assert [sampling["custom_params"] for sampling in sent] == [{"spectre": False}] * 8


def test_the_ids_of_another_tokenizer_give_way_to_the_text(bench, target):
    records = [{"text": "abc", "input_ids": [1]}, {"input_ids": [2]}, {"text": "de"}]
    status, _, err = bench(*write(*records), "--raw")
    assert (status, "are skipped: 1" in err) == (0, True)
    assert [len(body["input_ids"]) for body in target.bodies("/generate")[-2:]] == [3, 2]


def test_log_times_take_the_whole_file_in_the_order_of_time(command, target):
    stamps = [f"2026-03-01T10:00:{second:02}Z" for second in (8, *range(7))]
    write(*({"Said": "a", "timestamp": stamp} for stamp in stamps))
    flags = ["--prompts", "p.jsonl", "--column", "Said", "--log-times", 400, "--repeats", 1]
    assert command("bench", "--target-url", target.url, *flags, *SMALL)[0] == 0
    assert {run.load for run in runs()} == {Load(rate=400, requests=8, log_speed=400)}
    assert [timing.name[-1] for timing in runs()[0].requests] == list("23456781")


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        ([0, "01/02/2026 10:00"], "p.jsonl:2 has no"),
        ([46082.41, 46082.42], "a spreadsheet's days"),
        ([5, 5], "two different times"),
    ],
)
def test_log_times_refuse_times_that_are_in_doubt(bench, stamps, message):
    status, _, err = bench(*write(*({"text": "a", "time": x} for x in stamps)), "--log-times")
    assert status == 2
    assert message in err


@pytest.mark.parametrize("cache", [[], ["--warm-cache"]])
def test_a_conversation_goes_on_from_the_files_reply_or_else_the_servers(bench, target, cache):
    recorded = [{"from": x, "value": x} for x in ("human", "gpt", "human")]
    records = [{"turns": ["A", "B"], "stop": "."}, {"conversations": recorded, "stop": "."}]
    assert bench(*write(*records), *cache)[0] == 0
    bodies = target.bodies("/v1/chat/completions")
    reply = list(target.chat_chunks(bodies[-4]))[1:-3]
    reply = "".join(chunk["choices"][0]["delta"]["content"] for chunk in reply)
    sent = [[message["content"] for message in body["messages"]] for body in bodies[-4:]]
    assert sent == [["A"], ["A", reply, "B"], ["human"], ["human", "gpt", "human"]]
    assert [timing.name for timing in runs()[0].requests[:2]] == ["p.jsonl:1", "p.jsonl:1, turn 2"]
    assert all((run.metrics.cached_share > 0.9) == bool(cache) for run in runs())


@pytest.mark.parametrize("cache", [[], ["--warm-cache"]])
@pytest.mark.parametrize(("memory", "salt"), [("shared", None), ("salted", "team")])
def test_no_run_drafts_from_the_answers_of_another(bench, target, cache, memory, salt):
    target.settings["memory"] = memory
    prompts = write(*({"turns": [text, "And?"], "cache_salt": salt} for text in "AB"))
    assert bench(*prompts, "--repeats", 2, *cache)[0] == 0
    assert (len(target.memory), target.recalled) == (4, 0)
    assert all((run.metrics.cached_share > 0.9) == bool(cache) for run in runs())


def test_every_source_that_the_target_counts_is_shown(bench, target):
    target.sources = {"remote": 0.4, "oracle": 0.1}
    lines = [line.split() for line in bench("--variant", "on")[1].splitlines()]
    assert ["on", "remote", "10", "80%", "40%"] in lines
    assert ["on", "oracle", "4", "50%", "10%"] in lines


def test_a_failure_of_the_drafters_users_ends_the_benchmark_with_its_cause(bench, serve, model):
    drafter = serve("draft", model, failure="error")
    status, _, err = bench("--drafter-url", drafter.url, "--tenants", "saturate")
    assert status == 2
    assert "failed: the input is too long" in err


def test_the_drafters_users_send_the_same_traffic_beside_every_arm(bench, serve, model):
    drafter = serve("draft", model)
    tenants = ["--tenants", "none,0.3,saturate", "--tenant-tokens", 2]
    variant = ["--variant", "kind:drafter.tenant_slowdown=0.05"]
    status, out, _ = bench("--drafter-url", drafter.url, *tenants, *variant)
    assert status == 0
    assert out.count("The drafter's own users") == 2
    assert [run.tenants is not None for run in runs()] == [False] * 2 + [True] * 4
    assert all(run.tenants.busy_share > 0 for run in runs()[4:])
    assert runs()[-1].drafters[0].settings["tenant_slowdown"] == 0.05
    assert drafter.settings == LAUNCH_SETTINGS["draft"]


def test_a_refused_setting_stops_the_benchmark_before_any_request(bench, target):
    status, _, err = bench("--variant", "long:num_steps=12")
    assert status == 2
    assert "400: num_steps is above the launch's" in err
    assert target.bodies("/generate") == []


def test_the_admin_key_comes_from_the_environment(bench, target, monkeypatch):
    target.admin_key = "sesame"
    assert ADMIN_KEY_VARIABLE in bench()[2]
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, "sesame")
    assert bench()[0] == 0


def test_a_speculative_server_is_no_baseline(bench, target):
    status, _, err = bench("--baseline-url", target.url)
    assert status == 2
    assert "cannot be a baseline" in err


def test_launched_servers_are_described_without_paths_keys_or_prompts(
    launched, mock_sglang, tmp_path
):
    prompts = tmp_path / "mine.jsonl"
    prompts.write_text("\n".join(json.dumps({"prompt": f"private {t}", "task": t}) for t in "xy"))
    flags = f"--model-flags=--admin-api-key private --download-dir={tmp_path}/weights"
    total = "--total-baseline-flags=--tp-size 2"
    status, out, err = launched("--prompts", prompts, "--repeats", 1, flags, total)
    assert status == 0
    assert all(words in out for words in ("same target", "same total", "by task"))
    text = Path("r.json").read_text()
    assert "private" not in text + out + err
    assert str(tmp_path.parent) not in text
    servers = Results.read(Path("r.json")).servers
    assert servers["plain"].flags == ["--admin-api-key", "(hidden)", "--download-dir=weights"]
    assert servers["plain"].cores == servers["target"].cores
    assert set(servers["plain-total"].cores) == {
        *servers["target"].cores,
        *servers["drafter"].cores,
    }
    assert not any(psutil.pid_exists(pid) for x in launches(mock_sglang) for pid in x["pids"])


def test_rivals_run_under_their_own_names_on_the_targets_hardware(launched, command):
    rivals = ["--rival", "--speculative-algorithm NGRAM", "--rival", "odd:--mock-wrong-from 5"]
    flags = ["--model-flags=--page-size 1", "--baseline-flags=--tp-size 1", "--no-total-baseline"]
    status, out, _ = launched(*rivals, *flags, "--variant", "on", "--repeats", 1)
    assert status == 0
    assert [run.arm for run in runs()] == ["plain", "on", "ngram", "odd"]
    servers = Results.read(Path("r.json")).servers
    assert servers["ngram"].flags == ["--page-size", "1", "--speculative-algorithm", "NGRAM"]
    assert servers["ngram"].cores == servers["target"].cores
    assert "(6) in odd" in out
    assert "in every run but a rival's" in out

    results = Results.read(Path("r.json"))
    for run, speed in zip(results.runs, (10, 60, 20, 40), strict=True):
        run.metrics.decode_tokens_per_s = speed
    results.write(Path("r.json"))
    tables = command("bench", "--show", "r.json")[1].split("Speedup over ")[1:]
    speedups = {table.split(",")[0]: re.findall(r"(\w+) +(\S+x)", table) for table in tables}
    assert speedups == {
        "plain": [("on", "6.00x"), ("ngram", "2.00x"), ("odd", "4.00x")],
        "ngram": [("on", "3.00x")],
        "odd": [("on", "1.50x")],
    }


def test_low_memory_keeps_one_large_server_alive(launched, mock_sglang):
    assert launched("--low-memory", "--no-total-baseline", "--repeats", 2)[0] == 0
    assert len(runs()) == 6
    assert len(launches(mock_sglang)) == 4  # the drafter, plain, the target, plain
    assert max(launch["alive"] for launch in launches(mock_sglang)) == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--prompts none.jsonl", "Cannot read none.jsonl"),
        ("--concurrency 1,0", "whole number"),
        ("--concurrency 32", "has 12 prompts"),
        ("--max-prompt-tokens 3", "has 0 prompts"),
        ("--max-new-tokens 600", "does not fit"),
        ("--tasks qa", "There are: all"),
        ("--tenants 30", "share from 0 to 1"),
        ("--variant a:mode=fast", "auto|ordinary|parallel"),
        ("--variant a:speed=1", "'speed' is none of"),
        ("--variant mode=auto", "expected NAME:"),
        ("--variant plain", "is taken"),
        ("--rival NGRAM", "expected SGLang's flags"),
        ("--rival=--speculative-algorithm=SPECTRE", "a rival is a stock server"),
        ("--rival=--a --rival=--b", "'rival' is taken"),
        ("--rival spectre:--a", "'spectre' is taken"),
        ("--log-times", "need --prompts"),
        ("--output none/r.json", "Cannot write"),
        ("--plot r.doc", ".png"),
        ("--baseline-url 127.0.0.1:1", "needs --target-url"),
        ("--model ./no/such/folder", "neither a folder nor"),
    ],
)
def test_bad_input_is_refused_before_any_launch(launched, mock_sglang, argv, message):
    status, _, err = launched(*argv.split())
    assert status == 2
    assert message in err
    assert launches(mock_sglang) == []
