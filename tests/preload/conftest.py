import pytest

from tests.preload.project import Project


@pytest.fixture
def project(tmp_path, two_cpus):
    return Project(tmp_path)
