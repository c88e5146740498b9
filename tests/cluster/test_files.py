"""The cluster files, against Ray's schema and the providers' own."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv

from raydp.cluster.inventory import limits_from
from tests.support.helpers import ROOT

CLOUDS = ["aws", "aws-efa", "gcp-gpu", "gcp-tpu"]


def load(name):
    return yaml.safe_load((ROOT / f"clusters/{name}.yaml").read_text())


@pytest.mark.parametrize("name", ["ssh", *CLOUDS])
def test_ray_up_files(name):
    config = prepare_config(load(name))  # with Ray's defaults filled in
    validate_config(config)
    commands = " ".join(each for key, value in config.items() if key.endswith("_commands") for each in value)
    assert "clusters/install.sh" in commands and "--dashboard-host=127.0.0.1" in commands
    assert not re.search(r"0\.0\.0\.0|ray-wheels|mlflow|RAY_AUTH_MODE", commands)
    assert all("-c ~/raydp-src/constraints.txt" in each for each in re.findall(r"pip install.*", commands))
    assert config["auth_mode"] == "token" and "security_group" not in config["provider"]
    limits = limits_from(config)
    assert (
        limits.expected == 2 if name == "ssh" else all({"GPU", "TPU"} & node.resources.keys() for node in limits.nodes)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aws", "aws-efa"])
def test_ec2_requests(name):
    import botocore.session
    from botocore.validate import validate_parameters
    from moto.ec2.models.instance_types import INSTANCE_TYPES

    ec2 = botocore.session.get_session().get_service_model("ec2")
    for kind, node in load(name)["available_node_types"].items():
        config = node["node_config"]
        validate_parameters(config | {"MinCount": 1, "MaxCount": 1}, ec2.operation_model("RunInstances").input_shape)
        assert config["InstanceType"] in ec2.shape_for("InstanceType").enum
        facts = INSTANCE_TYPES[config["InstanceType"]]
        if kind == "gpu":
            assert node["resources"] == {
                "CPU": facts["VCpuInfo"]["DefaultVCpus"],
                "GPU": facts["GpuInfo"]["Gpus"][0]["Count"],
            }
        if (name, kind) == ("aws-efa", "gpu"):
            cards = [each["NetworkCardIndex"] for each in config["NetworkInterfaces"] if each["InterfaceType"] == "efa"]
            assert cards == list(range(facts["NetworkInfo"]["EfaInfo"]["MaximumEfaInterfaces"])) and config["Placement"]


def conforms(value, schema, schemas):
    schema = schemas.get(schema.get("$ref"), schema)
    if schema["type"] == "object":
        return all(conforms(item, schema["properties"][key], schemas) for key, item in value.items())
    if schema["type"] == "array":
        return isinstance(value, list) and all(conforms(item, schema["items"], schemas) for item in value)
    kind = int if schema.get("format") == "int64" else {"string": str, "boolean": bool, "integer": int}[schema["type"]]
    return isinstance(value, kind) and value in schema.get("enum", [value])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcp-gpu", "gcp-tpu"])
def test_google_requests(name):
    import googleapiclient

    documents = Path(googleapiclient.__file__).parent / "discovery_cache/documents"
    for node in load(name)["available_node_types"].values():
        api, resource = ("compute.v1", "Instance") if "machineType" in node["node_config"] else ("tpu.v2alpha1", "Node")
        schemas = json.loads((documents / f"{api}.json").read_text())["schemas"]
        assert conforms(node["node_config"], schemas[resource], schemas)
        with pytest.raises(KeyError):
            conforms({"junk": 1}, schemas[resource], schemas)


@pytest.mark.parametrize("name", CLOUDS)
def test_apt_opens_no_dialog(name):
    steps = [step for line in load(name)["setup_commands"] for step in line.split("&&") if "apt" in step]
    assert steps and all(each.startswith("sudo DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l ") for each in steps)


def environment_of_worker(name, folder, **image):
    """Runs a file's command that starts a worker, where `ray` only prints its environment."""
    (folder / "ray").write_text("#!/bin/sh\nenv\n")
    (folder / "ray").chmod(0o755)
    line, variables = load(name)["worker_start_ray_commands"][-1], image | {"PATH": f"{folder}:{os.defpath}"}
    printed = subprocess.run(["bash", "-c", line], env=variables, capture_output=True, text=True, check=True).stdout
    return dict(line.split("=", 1) for line in printed.splitlines())


def test_googles_settings_for_another_network_do_not_reach_nccl(tmp_path):
    image = {"NCCL_NET": "gIB", "NCCL_TUNER_CONFIG_PATH": "/x", "LD_LIBRARY_PATH": "/a:/usr/local/gib/lib64:/b"}
    found = environment_of_worker("gcp-gpu", tmp_path, **image)
    assert found["LD_LIBRARY_PATH"] == "/a:/b" and not [name for name in found if name.startswith("NCCL")]


def test_the_efa_plugin_goes_before_the_images_own_libraries(tmp_path):
    first, *_, last = environment_of_worker("aws-efa", tmp_path, LD_LIBRARY_PATH="/cuda")["LD_LIBRARY_PATH"].split(":")
    assert (first, last) == ("/opt/amazon/ofi-nccl/lib", "/cuda")
    assert all(environment_of_worker("aws-efa", tmp_path)["LD_LIBRARY_PATH"].split(":"))


def test_the_image_finds_gkes_driver():
    assert "\nENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 " in (ROOT / "clusters/Dockerfile").read_text()


def pins(lines):
    return {canonicalize_name(each.name): each.specifier for each in map(Requirement, lines)}


def pins_in(name):
    return pins((ROOT / name).read_text().splitlines()[1:])


ALLOWED = pins(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


def test_the_runtime_env_has_the_pin_of_each_dependency():
    *packages, last = RuntimeEnv(**load("runtime-env")).pip_config()["packages"]
    assert last == "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"
    assert pins(packages) == {name: pins_in("constraints.txt")[name] for name in ALLOWED}


def test_the_lowest_pins_are_the_lower_bounds():
    bounds = {name: next(each.version for each in ends if each.operator == ">=") for name, ends in ALLOWED.items()}
    assert pins_in("constraints-lowest.txt") == {name: f"=={version}" for name, version in bounds.items()}


def test_only_the_tested_minor_version_of_ray_is_allowed():
    (tested,) = (Version(each.version) for each in pins_in("constraints.txt")["ray"])
    allowed = [f"{tested.major}.{tested.minor + step}.0" in ALLOWED["ray"] for step in (-1, 0, 1)]
    assert allowed == [False, True, False]


def test_the_two_sets_of_pins_differ_in_torch_alone():
    main, xla = (set((ROOT / name).read_text().splitlines()[1:]) for name in ("constraints.txt", "constraints-xla.txt"))
    assert all(line.startswith("torch") for line in main ^ xla)
