"""`map` with a real model."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support.running import PATIENCE, ROOT, UNPRIVILEGED, run

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("two_cpus")]
EXAMPLE = ROOT / "examples" / "minilm"


def output_of(script, text=""):
    command = [sys.executable, EXAMPLE / script]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout.splitlines(True)


def test_minilm_gives_the_vectors_that_it_gives_alone_and_loses_only_a_bad_line(tmp_path):
    texts = output_of("make_texts.py")[:100]
    alone = output_of("embed.py", "".join(texts))
    texts.insert(40, "no JSON\n")
    options = "map", "-n", "auto", "--preload", "--", sys.executable, EXAMPLE / "embed.py"
    env = {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": hub_folder()}
    result = run(*options, input="".join(texts), env=env, before=UNPRIVILEGED, timeout=4 * PATIENCE)
    answers = result.stdout.splitlines()
    assert (result.returncode, answers.pop(40), "line 41 failed" in result.stderr) == (1, "", True), result.stderr
    np.testing.assert_allclose([*map(json.loads, answers)], [*map(json.loads, alone)], atol=1e-6)


def hub_folder():
    from huggingface_hub.constants import HF_HOME

    return HF_HOME
