"""ONNX Runtime 1.19.2, which has no thread variable, in a folder beside the current release."""

import subprocess
import sys
from pathlib import Path


def old_onnx_folder():
    folder = Path(sys.prefix, "old-onnx")
    if not (folder / "onnxruntime").exists():
        install = ["install", "--quiet", "--no-deps", "--target", folder, "onnxruntime==1.19.2"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return str(folder)
