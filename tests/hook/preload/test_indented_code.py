"""Python 3.14 runs indented -c code. This test is quick, so that it runs on every Python of CI."""

import sys

from tests.support.running import parse_reports


def test_indented_code_is_forked(project):
    result = project.run(command=("python", "-c", "\n    import tokenizers, telling\n\n    telling.report()\n  "))
    assert "--preload has imported tokenizers" in result.stderr
    if sys.version_info >= (3, 14):
        assert [worker["preloaded"] for worker in parse_reports(result.stdout)] == [["tokenizers"]] * 2
    else:
        assert "IndentationError" in result.stderr
