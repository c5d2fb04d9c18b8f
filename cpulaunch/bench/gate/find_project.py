"""Print where the installed packages of the project in a folder would be imported from, and import none of them.

same_install.py has the user's own Python, of 3.8 or later, run this text. So it uses the standard library alone.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path
from urllib.parse import unquote, urlparse


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _packages(project: Path) -> Iterator[str]:
    """Yield the packages of each distribution that was installed from the folder, or that its build files name."""
    folders = project, *project.parents
    files = [folder / name for folder in folders for name in ("pyproject.toml", "setup.cfg", "setup.py")]
    text = "\n".join(file.read_text(errors="replace") for file in files if file.is_file())
    names = set(map(_plain, re.findall(r"\bname *= *['\"]?([\w.-]+)", text)))
    for installed in metadata.distributions():
        name = _plain(installed.metadata["Name"] or "")
        source = urlparse(json.loads(installed.read_text("direct_url.json") or "{}").get("url", ""))
        if name in names or (source.scheme == "file" and Path(unquote(source.path)) in folders):
            yield name
            yield from (installed.read_text("top_level.txt") or "").split()
            for file in installed.files or ():
                if file.suffix == ".py":
                    yield Path(file.parts[0]).stem
                elif file.suffix == ".pth":  # An editable install names the folders of its packages.
                    lines = filter(os.path.isdir, file.read_text().splitlines())
                    yield from (found.parent.name for line in lines for found in Path(line).glob("*/__init__.py"))


if __name__ == "__main__":
    first_on_path, project_folder = sys.argv[1:]
    packages = {name for name in _packages(Path(project_folder)) if name.isidentifier() and name[0] != "_"}
    sys.path.insert(0, first_on_path)
    specs = filter(None, map(util.find_spec, packages))
    print(json.dumps({spec.name: os.path.realpath(spec.origin) for spec in specs if spec.origin}))
