"""A tiny target with two tokenizer workers, and a drafter whose options come from a YAML file.

With --slow the drafter has two workers too. Each imports SGLang anew, which takes long.
"""

import pytest

from families.servers import SMALL_POOL
from sglang_spec.cli.servers import HOST, free_port
from support import tiny_models
from support.served import Served, eventually, role

CONFIG = """
speculative-algorithm: SPECTRE
spectre-role: draft
spectre-listen:
  - {link}
  - {other_link}
spectre-state: on
spectre-draft-priority: false
spectre-tenant-slowdown: 100
tokenizer-worker-num: {workers}
"""


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("launch")


@pytest.fixture(scope="package")
def link():
    return f"zmq://{HOST}:{free_port()}"


@pytest.fixture(scope="package")
def other_link():
    """The drafter listens here too."""
    return f"grpc://{HOST}:{free_port()}"


@pytest.fixture(scope="package")
def model(folder):
    return tiny_models.qwen3(folder / "model", seed=2)


@pytest.fixture(scope="package")
def pair(request, folder, link, other_link, model):
    workers = 2 if request.config.getoption("--slow") else 1
    text = CONFIG.format(link=link, other_link=other_link, workers=workers)
    (folder / "drafter.yaml").write_text(text)
    small, config = tiny_models.qwen3(folder / "small"), ["--config", str(folder / "drafter.yaml")]
    flags = [*role("target", link), "--spectre-parse", "request", "--tokenizer-worker-num", "2"]
    flags += ["--spectre-cost-profile", str(folder / "cost.json"), *SMALL_POOL]
    flags += ["--enable-streaming-session", "--enable-response-store"]
    flags += ["--export-metrics-to-file", "--export-metrics-to-file-dir", str(folder / "exports")]
    env = {"OMP_NUM_THREADS": "1"}  # the two share their cores
    with (
        Served(model, flags, log=folder / "target.log", env=env) as target,
        Served(small, [*config, *SMALL_POOL], log=folder / "drafter.log", env=env) as drafter,
    ):
        for server, count in ((target, 2), (drafter, workers)):
            server.wait_ready()
            eventually(lambda s=server, n=count: s.log.read_text().count("ready to roll") == n)
        eventually(target.drafters_up)
        yield target, drafter


@pytest.fixture
def target(pair):
    return pair[0]


@pytest.fixture
def drafter(pair):
    return pair[1]
