import pytest
from training import logs

from sglang_spec.cli.main import main
from support import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_models.qwen3(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def train(tiny, tmp_path, monkeypatch, capsys):
    """Runs the command in a scratch folder. Gives its status, and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(records, output, *flags):
        status = main(logs.command(tiny, records, tmp_path, output, *flags))
        return status, "".join(capsys.readouterr())

    return run
