import pytest


def pytest_addoption(parser):
    parser.addoption("--requests", type=int, default=60, help="size of the differential test")
    parser.addoption("--seed", type=int, default=0, help="seed of the random requests")
    parser.addoption("--slow", action="store_true", help="also run tests that take many minutes")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes on a CPU; runs with --slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="takes minutes on a CPU: pass --slow"))
