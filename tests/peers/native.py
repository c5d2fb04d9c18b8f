"""Native programs and libraries for the tests of --hide-other-cpus, each installed beside this Python on first use."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.peers import pools
from tests.support.installing import own_folder, package_folder
from tests.support.running import PATIENCE, reports, require

HERE = Path(__file__).parent
NPM_PACKAGES = (
    "onnxruntime-node@1.19.2",
    # what it depends on
    "tar@7.5.24",
    "@isaacs/fs-minipass@4.0.1",
    "chownr@3.0.0",
    "minipass@7.1.3",
    "minizlib@3.1.0",
    "yallist@5.0.0",
)


def openvino_folder():
    """Without its dependencies, one of which reports usage over the network."""
    return package_folder("openvino", "openvino==2026.5.1")


def onnx_programs():
    """Return a folder that holds Node, npm's ONNX Runtime 1.19.2, a C and a Node program on it, and a model."""
    sources = [*HERE.glob("onnx_pool.*"), HERE / "pools.py", HERE.parent / "jobs" / "libraries" / "count_cpus.c"]
    with own_folder("native-onnx") as folder:
        last = folder / "relu.onnx"
        if not last.exists() or any(source.stat().st_mtime > last.stat().st_mtime for source in sources):
            build_onnx_programs(folder)
    return folder


def build_onnx_programs(folder):
    if not (folder / "node_modules" / "onnxruntime-node").exists():
        # Its install script would download CUDA libraries.
        install = ["install", "--silent", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", folder]
        subprocess.run(["npm", *install, *NPM_PACKAGES], check=True)
    shutil.copy(shutil.which("node"), folder)
    shutil.copy(HERE / "onnx_pool.js", folder)
    counting_program(folder)
    subprocess.run(["cc", "-o", folder / "onnx_pool", HERE / "onnx_pool.c", "-ldl"], check=True)
    (folder / "relu.onnx").write_bytes(pools.relu_model())


def onnx_library(folder):
    return f"{folder}/node_modules/onnxruntime-node/bin/napi-v3/linux/x64/libonnxruntime.so.1"


def both_onnx_programs(folder):
    """Return a command that runs the C program and then the Node program."""
    model = f"{folder}/relu.onnx"
    in_c, in_node = f"{folder}/onnx_pool {onnx_library(folder)} {model}", f"{folder}/node {folder}/onnx_pool.js {model}"
    return "sh", "-ec", f"{in_c}; {in_node}"


def counting_program(folder, *flags):
    """Compile tests/jobs/libraries/count_cpus.c into `folder`."""
    program = Path(folder, "count_cpus")
    subprocess.run(
        [require("cc"), *flags, "-o", program, HERE.parent / "jobs" / "libraries" / "count_cpus.c", "-pthread"],
        check=True,
    )
    return program


def results_with_the_flag(options, libraries, **details):
    """Return what results.py reports under --hide-other-cpus, having checked that only its count of CPUs differs."""
    command = sys.executable, HERE / "results.py", *libraries
    env = {"PYTHONPATH": openvino_folder()}
    details |= {"command": command, "env": env, "timeout": 4 * PATIENCE}
    (seen,), (hidden,) = reports(*options, **details), reports(*options, "--hide-other-cpus", **details)
    assert hidden | {"count": seen["count"]} == seen
    return hidden
