"""Which libraries a program is found to import."""

import sys

import pytest

from cpulaunch.hook.preload.program import Program
from cpulaunch.hook.protocol import Brief

FILES = {
    "site-packages/first.py": "import third",
    "site-packages/second.py": "",
    "site-packages/third.py": "",
    "site-packages/product/__init__.py": "",
    "site-packages/product/__main__.py": "from product import cli",
    "site-packages/product/cli.py": "import first",
    "own.py": "import second, own",
    "broken.py": "import first\n(",
    "package/__init__.py": "import first",
    "package/part.py": "from . import inner\nfrom .... import nothing",
    "package/inner.py": "import second",
    "tool": "import sys\nfrom product.cli import main",
}
CODE = {
    "import second, os, first.part as part": ["second", "first.part"],
    "from first import anything": ["first"],
    "import own, first": ["second", "first"],
    "from package import part": ["first", "second"],
    "import package.inner": ["first", "second"],
    "if 0:\n import first\ntry:\n import missing\nexcept ImportError:\n import second": ["first", "second"],
    "def load():\n import first\nclass Model:\n import second\n async def load(self):\n  import own": ["second"],
    "def main():\n run('own:app')": ["second"],
    "import product.cli": ["product.cli"],
    "import broken, second\nfrom . import own": ["second"],
    "\0": [],
}
COMMANDS = [
    ("script", "own.py", [], ["second"]),
    ("script", "tool", [], ["first"]),
    ("script", "/dev/stdin", [], []),
    ("module", "package.part", [], ["first", "second"]),
    ("module", "product", [], ["first"]),
    ("module", "missing", ["own:app"], ["second"]),
    ("module", "missing", ["product.cli:make(1)"], ["first"]),
    ("module", "missing", ["package/inner.py", "http://host", "missing:app"], ["second"]),
    ("module", "missing", ["own.py:app"], ["second"]),
]


@pytest.mark.parametrize(
    ("kind", "target", "apps", "found"), [*(("code", code, [], found) for code, found in CODE.items()), *COMMANDS]
)
def test_the_imports_of_own_code_are_found_and_none_is_made(tmp_path, monkeypatch, kind, target, apps, found):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.syspath_prepend(tmp_path)
    assert [one.module for one in Program(Brief(kind=kind, target=target, apps=apps)).imports] == found
    assert not {"first", "own", "package", "product"} & sys.modules.keys()
