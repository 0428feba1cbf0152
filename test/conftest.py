import os
import sys

import pytest

from sglang_spec.cli import servers
from sglang_spec.srt.releases import version
from support import releases

LONGEST = ("serving", "families", "releases", "launch", "deploy", "srt")


def pytest_addoption(parser):
    parser.addoption("--requests", type=int, default=40, help="size of the differential test")
    parser.addoption("--seed", type=int, default=0, help="seed of the random requests")
    parser.addoption("--slow", action="store_true", help="also run tests that take many minutes")
    parser.addoption("--sglang", choices=version.SUPPORTED, help="run on this release of SGLang")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes on a CPU; runs with --slow")
    releases.use(config.getoption("--sglang") or releases.INSTALLED)
    if worker := getattr(config, "workerinput", None):  # so that no two choose the same port
        servers._PORTS = servers._PORTS[int(worker["workerid"][2:]) :: worker["workercount"]]
    # Servers keep the cores busy, so a thread that spins for another would wait a whole time slice.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_finish():
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the tests' tensors are too small to gain from more


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByFolder(LoadScopeScheduling):
        """A folder's tests share servers, so one process runs them all."""

        def _split_scope(self, nodeid):
            return nodeid.split("/")[1].partition("::")[0]

    config.option.loadscopereorder = False
    return ByFolder(config, log)


def pytest_collection_modifyitems(config, items):
    # The longest folders start first, so that both processes end at about the same time.
    items.sort(key=lambda item: (*LONGEST, item.path.parent.name).index(item.path.parent.name))
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="takes minutes on a CPU: pass --slow"))
