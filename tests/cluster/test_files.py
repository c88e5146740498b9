"""The cluster files, against Ray's schema and the providers' own."""

import json
import re
from pathlib import Path

import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv

from raydp.cluster.inventory import limits_from
from tests.support.helpers import ROOT


def load(name):
    return yaml.safe_load((ROOT / f"clusters/{name}.yaml").read_text())


@pytest.mark.parametrize("name", ["ssh", "aws", "aws-efa", "gcp-gpu", "gcp-tpu"])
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


@pytest.mark.slow
def test_kuberay():
    import kubernetes_validate

    claim, job = yaml.safe_load_all((ROOT / "clusters/kuberay.yaml").read_text())
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(claim, version, strict=True)
    cluster = job["spec"]["rayClusterSpec"]
    assert (cluster["rayVersion"], cluster["authOptions"]) == (ray.__version__, {"mode": "token"})
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, version, strict=True)
        assert any(mount["mountPath"] == "/dev/shm" for mount in pod["spec"]["containers"][0]["volumeMounts"])


def test_runtime_env():
    assert RuntimeEnv(**load("runtime-env")).pip_config()["packages"][-1] == "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"


def test_the_two_sets_of_pins_differ_in_torch_alone():
    main, xla = (set((ROOT / name).read_text().splitlines()[1:]) for name in ("constraints.txt", "constraints-xla.txt"))
    assert all(line.startswith("torch") for line in main ^ xla)
