"""A drafter's adapters in the chart, and its CronJob's script beside stand-ins for its pods."""

import argparse
import json
import os
import socket
from pathlib import Path
from unittest import mock

import pytest
import yaml
from sglang.srt.server_args import ServerArgs

from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.main import build_parser
from sglang_spec.config.adapters import PREFIX, by_target

from .manifests import DRAFTER, PAIR, TARGET, admitted, learning, prepare, render, template
from .tools import CHART

JOB = "r-small-learns-chat"
CODE = {"name": "code", "model": "m"}


def with_adapters(values=PAIR, **adapters):
    (drafter,) = values["drafters"]
    adapters = {"claim": "adapters"} | drafter.get("adapters", {}) | adapters
    return values | {"drafters": [drafter | {"adapters": adapters}]}


def with_drafter(values, **own):
    return values | {"drafters": [values["drafters"][0] | own]}


def sglangs_flags(container):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    flags, others = parser.parse_known_args(
        [word for word in container.server_argv()[3:] if not word.startswith("--spectre")]
    )
    assert not others
    return flags


def folders_at_launch(container):
    """By target, as a drafter that started now would have them."""
    flags, names = sglangs_flags(container), by_target(container.options().draft_adapter)
    loaded = dict(path.split("=") for path in flags.lora_paths or ())
    assert all(name.startswith(PREFIX) for name in loaded)
    assert flags.enable_lora
    assert flags.max_loras_per_batch > len(names)
    return {target: Path(loaded[name]) for target, name in names.items()}


@pytest.mark.parametrize("values", [PAIR, learning()], ids=["given", "learning"])
def test_a_drafter_starts_with_the_adapter_of_each_target(values, tmp_path):
    use = [{"folder": "tuned/v1", "target": "chat"}, {"folder": "general"}]
    manifests = render(with_adapters(values, use=use, rank=8, modules=["qkv_proj", "o_proj"]))
    container, adapters = prepare(manifests, "r-small", tmp_path), tmp_path / "adapters"
    assert folders_at_launch(container) == {"chat": adapters / "tuned/v1", "": adapters / "general"}
    flags = sglangs_flags(container)
    assert (flags.max_lora_rank, flags.lora_target_modules) == (8, ["qkv_proj", "o_proj"])


def test_the_examples_target_logs_whole_requests_to_the_claim_that_is_learnt_from(tmp_path):
    manifests = render(yaml.safe_load((CHART / "examples/learning.yaml").read_text()))
    flags = sglangs_flags(prepare(manifests, "r-chat", tmp_path))
    assert (flags.log_requests, flags.log_requests_level) == (True, 3)
    assert flags.log_requests_target == [f"{tmp_path}/logs"]
    assert claims(manifests, "r-chat") == {"logs": "writes"}
    assert claims(manifests, "r-small") == {"adapters": "reads"}
    assert claims(manifests, JOB) == {"logs": "reads", "adapters": "writes"}


def claims(manifests, name):
    spec = manifests.pod(name)["spec"]
    mounts = {mount["name"]: mount for mount in spec["containers"][0]["volumeMounts"]}
    return {
        claim["claimName"]: "reads" if mounts[volume["name"]].get("readOnly") else "writes"
        for volume in spec["volumes"]
        if (claim := volume.get("persistentVolumeClaim"))
    }


def test_a_training_is_confined_like_a_server_and_reaches_only_its_own_two():
    outsiders = [{"namespaceSelector": {"matchLabels": {"team": "web"}}}]
    values = learning() | {"targets": [TARGET, CODE], "networkPolicy": {"httpFrom": outsiders}}
    manifests = render(values)
    job, drafter = (manifests.pod(name)["spec"] for name in (JOB, "r-small"))
    assert job["securityContext"] == drafter["securityContext"]
    assert job["containers"][0]["securityContext"] == drafter["containers"][0]["securityContext"]
    servers = ("r-chat", "r-code", "r-small")
    assert [JOB in admitted(manifests, server, 30000) for server in servers] == [True, False, True]
    assert JOB not in admitted(manifests, "r-small", 30009)
    assert "projected" not in json.dumps(job["volumes"])
    services = manifests.all("Service")
    assert not [s for s in services.values() if JOB in manifests.selected(s["spec"]["selector"])]


def test_a_trainings_own_settings_replace_the_drafters_whole():
    gpu, cpu = {"limits": {"nvidia.com/gpu": 1}}, {"limits": {"cpu": 8}}
    for own, expected in (({}, gpu), ({"resources": cpu}, cpu)):
        manifests = render(with_drafter(learning(**own), resources=gpu, args=["--tp-size=2"]))
        (container,) = manifests.pod(JOB)["spec"]["containers"]
        assert (container["resources"], "--tp-size=2" in container["args"]) == (expected, False)


TWICE = [{"target": "chat", "logsClaim": "logs"}] * 2
PRIVATE = TARGET | {"remote": "never", "drafters": ["small"]}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (with_adapters(claim=""), "/drafters/0/adapters/claim"),
        (with_adapters(use=[{"folder": "../other"}]), "/adapters/use/0/folder"),
        (with_adapters(modules=["q_proj"]), "/adapters/modules/0"),
        (learning(schedule="nightly"), "/training/0/schedule"),
        (learning(replicas=2), "'replicas' not allowed"),
        (with_adapters(use=[{"folder": "a"}, {"folder": "b"}]), "two entries of `adapters.use`"),
        (with_adapters(use=[{"folder": "a", "target": "caht"}]), "none of its targets or guests"),
        (with_adapters(training=TWICE), "two entries of `adapters.training`"),
        (with_drafter(with_adapters(), args=["--lora-paths", "a=b"]), "Remove --lora-paths from"),
        (learning(args=["--output=/tmp"]), "Remove --output from"),
        (learning(target="code"), "not a target of this release that uses it"),
        (learning() | {"targets": [PRIVATE]}, "none of its requests may be trained on"),
        (learning() | {"httpKeys": {"enabled": False}}, "without `httpKeys.enabled`"),
        (with_adapters(use=[{"folder": "a"}]) | {"httpKeys": {"enabled": False}}, "`httpKeys"),
        (with_drafter(learning(), args=["--dp-size", "2"]), "Use `replicas` instead"),
        (with_drafter(learning(), replicas=0), "has no replicas"),
        (learning(logsClaim="adapters"), "one claim for logs and adapters"),
        (learning() | {"targets": [TARGET, CODE | {"name": "small-pods"}]}, 'Rename "small-pods"'),
    ],
)
def test_adapters_that_cannot_work_are_refused_with_the_cause(values, cause):
    assert cause in template(values, fails=True)


def test_a_name_too_long_for_a_cronjob_is_refused():
    assert "52 characters" in template(learning(), "r" * 37, fails=True)


class Pool:
    """The CronJob's own script, with stand-ins for cluster DNS, the pods and the training."""

    def __init__(self, root, values):
        self.manifests, self.root = render(values), root
        self.job, self.logs = prepare(self.manifests, JOB, root), root / "training-logs"
        self.pods = {"10.0.0.1": None, "10.0.0.2": None}  # the adapter of each
        self.starting = {}  # how many more calls each leaves unanswered
        self.commands, self.prompts = [], []

    def run(self, *trainings):
        """Each of `trainings` takes the parsed command, and gives its status."""
        _, _, _, script, plan, *words = self.job.argv
        exec(script, names := {"__name__": "script"})
        waiting = list(trainings)

        def main(argv):
            self.commands.append(args := build_parser().parse_args(argv))
            self.prompts.append(args.prompts.read_text().split())
            args.output.mkdir(parents=True, exist_ok=True)
            return waiting.pop(0)(args)

        names |= {"main": main, "RunningDrafter": self._drafter, "POLL_S": 0}
        with mock.patch.object(socket, "getaddrinfo", self._look_up):
            status = names["run"](json.loads(plan), words)
        assert not waiting
        return status

    def wins(self, args):
        self._drafter(*args.drafter_url, args.identity).switch_to(args.output)
        return 0

    def at_launch(self):
        return folders_at_launch(prepare(self.manifests, "r-small", self.root)).get("chat")

    def _look_up(self, host, port, *_):
        service = self.manifests.all("Service")[host.removesuffix(".ml.svc")]["spec"]
        assert service["clusterIP"] == "None"
        assert (self.manifests.selected(service["selector"]), port) == ({"r-small"}, 30000)
        shows_all = service.get("publishNotReadyAddresses")
        return [(0, (pod, port)) for pod in self.pods if shows_all or not self.starting.get(pod)]

    def _drafter(self, url, identity):
        pod = url.removeprefix("http://").removesuffix(":30000")
        assert identity == "chat"
        if self.starting.get(pod):
            self.starting[pod] -= 1
            raise CommandError(f"No answer from {url}.")
        return mock.Mock(
            present=lambda: self.pods[pod], switch_to=lambda folder: self.pods.update({pod: folder})
        )


@pytest.fixture
def pool(tmp_path):
    made = Pool(tmp_path, learning(args=["--epochs=2"], logMegabytes=1))
    (made.logs / "pod_0.log").write_text("first\n")
    return made


def write_log(pool, name, text, hours):
    """`hours` from now."""
    (file := pool.logs / name).write_text(text)
    os.utime(file, (moment := file.stat().st_mtime + 3600 * hours, moment))


def test_the_command_parses_and_goes_on_from_the_drafters_adapter_with_its_admin_key(pool):
    assert pool.run(pool.wins) == 0
    (args,) = pool.commands
    assert (args.command, args.what, args.go_on, args.epochs) == ("train", "drafter", True, 2)
    assert (args.model, args.draft_model) == (TARGET["model"], DRAFTER["model"])
    assert args.target_url == "http://r-chat.ml.svc:30000"
    drafter = sglangs_flags(prepare(pool.manifests, "r-small", pool.root))
    assert (args.rank, list(args.modules)) == (drafter.max_lora_rank, drafter.lora_target_modules)
    assert pool.job.env["SGLANG_SPEC_ADMIN_KEY"] == drafter.admin_api_key
    assert not any(path.is_relative_to(pool.root) for path in (args.prompts, args.cache))


def test_a_better_adapter_reaches_every_pod_those_that_are_starting_and_later_ones(pool):
    def wins_as_a_pod_starts(args):
        pool.pods["10.0.0.3"], pool.starting["10.0.0.3"] = pool.at_launch(), 3
        return pool.wins(args)

    assert pool.at_launch() is None
    assert pool.run(wins_as_a_pod_starts) == 0
    assert {*pool.pods.values(), pool.at_launch()} == {pool.commands[0].output}


@pytest.mark.parametrize(("status", "of_the_job"), [(1, 0), (2, 2)])
def test_a_run_with_no_gain_or_an_error_changes_nothing_and_its_logs_are_read_again(
    pool, status, of_the_job
):
    write_log(pool, "pod_0.log", "first\n", -1)
    pool.run(pool.wins)
    write_log(pool, "pod_0.log.2", "second\n", 1)
    assert pool.run(lambda _: status) == of_the_job
    assert {*pool.pods.values(), pool.at_launch()} == {pool.commands[0].output}
    write_log(pool, "other_0.log", "third\n", 2)
    pool.run(pool.wins)
    assert pool.prompts == [["first"], ["second"], ["second", "third"]]


def test_the_next_run_finishes_a_switch_that_was_cut_short_even_with_no_new_logs(pool):
    write_log(pool, "pod_0.log", "first\n", -1)
    assert pool.run(lambda args: pool.wins(args) + 143) == 143
    assert pool.run() == 0
    assert {*pool.pods.values(), pool.at_launch()} == {pool.commands[0].output}


def test_if_its_pod_is_replaced_the_same_command_goes_on_beside_another(pool):
    def loses_its_pod(_):
        del pool.pods["10.0.0.1"]
        return 2

    assert pool.run(loses_its_pod, pool.wins) == 0
    first, second = pool.commands
    assert (second.output, second.drafter_url) == (first.output, ["http://10.0.0.2:30000"])


def test_a_pod_that_never_answers_fails_the_job_but_not_the_others(tmp_path):
    pool = Pool(tmp_path, with_drafter(learning(), startupSeconds=5))
    write_log(pool, "pod_0.log", "first\n", 0)
    pool.starting["10.0.0.1"] = 100
    with (
        mock.patch("time.monotonic", side_effect=range(100)),
        pytest.raises(CommandError, match=r"Not every pod .* No answer from http://10.0.0.1"),
    ):
        pool.run(pool.wins)
    assert pool.pods["10.0.0.2"] == pool.at_launch() == pool.commands[0].output


def test_of_too_many_logs_the_newest_whole_lines_are_read(pool, capsys):
    lines = [f"{number:0999}" for number in range(1500)]
    write_log(pool, "a.log", "\n".join(lines[:900]), 1)
    write_log(pool, "b.log", "\n".join(lines[900:]), 2)
    pool.run(pool.wins)
    assert pool.prompts == [lines[500:]]
    assert "left out" in capsys.readouterr().out


def test_a_volume_with_no_logs_is_an_error(pool):
    (pool.logs / "pod_0.log").rename(pool.logs / "requests.jsonl")
    with pytest.raises(CommandError, match=r"no file that matches \*.log\*"):
        pool.run()


def test_old_runs_are_removed_but_never_the_one_that_drafts(pool):
    write_log(pool, "pod_0.log", "first\n", 1)
    for training in [pool.wins, *[lambda _: 1] * 11]:
        pool.run(training)
    assert [args.output.exists() for args in pool.commands] == [True, False, *[True] * 10]


@pytest.mark.parametrize(
    ("values", "is_kept"),
    [
        (with_drafter(learning(), replicas=3), True),
        (with_drafter(learning(), model="other/model"), False),
        (with_adapters(learning(), rank=8), False),
    ],
)
def test_a_drafter_starts_only_with_a_learnt_adapter_that_fits_it(pool, values, is_kept):
    pool.run(pool.wins)
    assert bool(Pool(pool.root, values).at_launch()) == is_kept
