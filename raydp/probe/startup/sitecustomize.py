"""Starts the probe as Python starts, and then hands over to the `sitecustomize` that this file hides, if any."""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120  (every script would pay for importing pathlib)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    others = os.environ.pop("PYTHONPATH", "").partition(os.pathsep)[2]
    if others:  # the script and its children see the variable as it would be without raydp
        os.environ["PYTHONPATH"] = others

    spec = importlib.util.spec_from_file_location("_raydp_probe", f"{here.removesuffix('startup')}__init__.py")
    assert spec
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{spec.name}.waiting").wait_for_torch()

    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


_start()
