import shutil
import subprocess

import pytest

from tests.support.helpers import ROOT


def build_nvml(folder):
    """Builds a stand-in for the NVIDIA driver's management library, with two GPUs, and returns its path."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, ROOT / "tests/support/nvml.c"], check=True)
    return path
