import pytest
from srt import process


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    with process.rig(tmp_path_factory.mktemp("rig")) as call:
        yield call
