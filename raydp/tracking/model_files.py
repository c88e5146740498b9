"""Lays out a saved PyTorch model in MLflow's model format, so that `mlflow.pytorch.load_model` opens it.

`mlflow.pytorch.save_model` does the same, but needs the model itself. The driver would then spend seconds on importing
torch, and every library that the model uses.
"""

from collections.abc import Mapping
from importlib import metadata

import yaml
from mlflow import pyfunc
from mlflow.models import Model

_PICKLE_MODULE = "mlflow.pytorch.pickle_module"
_DATA, _CONDA, _PYTHON, _REQUIREMENTS = "data", "conda.yaml", "python_env.yaml", "requirements.txt"


def model_files(saved: bytes, versions: Mapping[str, str]) -> dict[str, bytes]:
    """Returns the files of a model by their paths. `saved` is from `torch.save`, in a process with those `versions`.

    It is a pickle, which unlike an exported graph takes any batch size, nesting and control flow.
    """
    model = Model(model_size_bytes=len(saved))
    model.add_flavor("pytorch", model_data=_DATA, pytorch_version=versions["torch"], code=None)
    pyfunc.add_to_model(
        model,
        loader_module="mlflow.pytorch",
        data=_DATA,
        pickle_module_name=_PICKLE_MODULE,
        conda_env=_CONDA,
        python_env=_PYTHON,
        model_config={"device": None},
    )
    pins = {"mlflow": metadata.version("mlflow"), "torch": versions["torch"].partition("+")[0]}
    pins["cloudpickle"] = metadata.version("cloudpickle")
    requirements = [f"{name}=={version}" for name, version in pins.items()]
    requirements += ["torchvision"] if b"torchvision" in saved else []
    conda = [f"python={versions['python']}", "pip", {"pip": requirements}]
    texts = {
        "MLmodel": model.to_yaml(),
        _REQUIREMENTS: "\n".join(requirements),
        _CONDA: yaml.safe_dump({"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": conda}),
        _PYTHON: yaml.safe_dump(
            {
                "python": versions["python"],
                "build_dependencies": ["pip", "setuptools", "wheel"],
                "dependencies": [f"-r {_REQUIREMENTS}"],
            }
        ),
        f"{_DATA}/pickle_module_info.txt": _PICKLE_MODULE,
    }
    return {name: text.encode() for name, text in texts.items()} | {f"{_DATA}/model.pth": saved}
