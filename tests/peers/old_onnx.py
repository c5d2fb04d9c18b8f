"""ONNX Runtime 1.19.2, which has no thread variable, in a folder beside the current release."""

from tests.support.installing import package_folder


def old_onnx_folder():
    return package_folder("old-onnx", "onnxruntime==1.19.2")
