import pytest
from dspark import heads


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    return heads.write_samples(tmp_path_factory.mktemp("samples"), 24)


@pytest.fixture
def scrambled(files):
    return heads.objective(files, scrambled=True)


@pytest.fixture
def saved(scrambled, tmp_path):
    return heads.save(scrambled, tmp_path / "head")
