import pytest

from tests.hook.preload.project import Project


@pytest.fixture
def project(tmp_path, two_cpus):
    return Project(tmp_path)
