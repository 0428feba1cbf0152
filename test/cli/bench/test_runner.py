import pytest

from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.results import Results
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.bench.summary import summarize
from sglang_spec.cli.bench.tenants import Tenants
from sglang_spec.cli.generate import Request
from sglang_spec.cli.load import Load
from sglang_spec.cli.servers import Server
from support.mock_server import LAUNCH_SETTINGS, launches

REQUESTS = [Request(f"r{n}", [n] * 20, 10) for n in range(2)]


def test_an_interrupted_benchmark_keeps_its_runs_and_restores_the_target(serve, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    target = serve("target")
    endpoint = Endpoint.of("target", target.url)
    arms = [
        Arm("paused", "baseline", endpoint, settings={"state": "paused"}),
        Arm("late", "variant", endpoint, settings={"lookup": "off"}, before=interrupt),
    ]
    with pytest.raises(KeyboardInterrupt):
        Benchmark(arms, [Load()], REQUESTS, output=tmp_path / "r.json").run()
    results = Results.read(tmp_path / "r.json")
    assert [run.arm for run in results.runs] == ["paused"]
    assert not results.complete
    assert target.settings == LAUNCH_SETTINGS["target"]


def test_a_drafter_whose_own_answers_change_is_caught(serve):
    drafter = serve("draft")
    drafters = [Endpoint.of("drafter", drafter.url)]
    plain, target = Endpoint.of("plain", serve().url), Endpoint.of("target", serve("target").url)
    arms = [
        Arm("plain", "baseline", plain, drafters),
        Arm("on", "variant", target, drafters, before=lambda: setattr(drafter, "wrong_from", 1)),
    ]
    tenants = Tenants(drafters[0].client, [Request("t", [7], 3)])
    results = Benchmark(arms, [Load(tenants=1)], REQUESTS, repeats=1, tenants=tenants).run()
    assert not results.outputs_equal
    assert results.runs[1].mismatches == []
    assert results.runs[1].tenants.mismatches[0].position == 1


def test_a_server_that_was_running_is_measured_and_left_running(mock_sglang, tmp_path):
    with Server("m", log=tmp_path / "log") as server:
        server.wait_ready(60)
        arms = [Arm("plain", "baseline", Endpoint.of("plain", server))]
        results = Benchmark(arms, [Load()], REQUESTS, repeats=2, idle_s=0.01).run()
        assert server.is_ready()
    assert len(launches(mock_sglang)) == 1
    assert results.servers["plain"].resident_bytes > 0
    assert results.servers["plain"].idle_cores is not None
    assert [len(row.runs) for row in summarize(results)] == [2]
