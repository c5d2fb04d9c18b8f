"""The tutorial's commands, with its real model."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.manual import PAGES, TUTORIAL, check_console
from tests.support.running import ROOT

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("two_cpus")]


def test_the_commands_print_what_is_shown(tmp_path, monkeypatch):
    from huggingface_hub.constants import HF_HOME

    shutil.copytree(ROOT / "examples" / "minilm", tmp_path, dirs_exist_ok=True)
    subprocess.run([sys.executable, "-c", "import model"], cwd=tmp_path, check=True)
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # The commands run with no network.
    check_console("".join(re.findall(r"```console\n(.*?)```", PAGES[TUTORIAL], re.S)), tmp_path)
