"""A program in a folder, with libraries of its own that tell where they were imported."""

import textwrap

from tests.support.running import UNPRIVILEGED, parse_reports, run

LIBRARY = "import os\nPID, SAW, MASK = os.getpid(), os.environ.get('CHOICE'), sorted(os.sched_getaffinity(0))\n"
REPORT = """
import json, os, sys

def report(event="report", **facts):
    libraries = {name: module for name, module in list(sys.modules.items()) if hasattr(module, "SAW")}
    facts = {
        **facts,
        "rank": int(os.environ["CPULAUNCH_WORKER_RANK"]),
        "pid": os.getpid(),
        "preloaded": sorted(name for name, module in libraries.items() if module.PID != os.getpid()),
        "saw": {name: module.SAW for name, module in libraries.items()},
    }
    os.write(1, json.dumps({"event": event, **facts}).encode() + b"\\n")
"""


class Project:
    """Installed are a stand-in for `tokenizers`, which is listed, `other`, which is not, and `telling`, to report."""

    def __init__(self, folder):
        self.folder, self.installed, self.cache = folder / "app", folder / "site-packages", folder / "cache"
        self.install("tokenizers.py")
        self.install("other.py")
        self._write(self.installed / "telling.py", REPORT)
        self.folder.mkdir()
        env = {"PYTHONPATH": str(self.installed), "XDG_CACHE_HOME": str(self.cache), "PYTHONDONTWRITEBYTECODE": "1"}
        self.details = {"cwd": self.folder, "before": UNPRIVILEGED, "env": env}

    def _write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def install(self, name, code=""):
        return self._write(self.installed / name, LIBRARY + textwrap.dedent(code))

    def write(self, name, code):
        return self._write(self.folder / name, textwrap.dedent(code))

    def program(self, code, facts=""):
        self.write("main.py", f"{textwrap.dedent(code)}\nimport telling\ntelling.report({facts})\n")

    def run(self, *options, command=("python", "main.py"), flag=("--preload",)):
        return run("-n", 2, *flag, *options, "--", *command, **self.details)

    def workers(self, *options, **details):
        """Return the two workers' reports. The launcher's lines are in `said`."""
        result = self.run(*options, **details)
        assert result.returncode == 0, result.stderr
        self.said = result.stderr
        reports = parse_reports(result.stdout)
        assert [report["rank"] for report in reports] == [0, 1]
        return reports

    def preloaded(self, *options, **details):
        first, second = self.workers(*options, **details)
        assert first["preloaded"] == second["preloaded"]
        return first["preloaded"]
