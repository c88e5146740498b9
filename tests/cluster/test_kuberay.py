"""clusters/kuberay.yaml, against KubeRay's schema, its operator's rules and the schemas of Kubernetes.

To check the file against a whole release, download that release's ray-operator/config/crd/bases/ray.io_rayjobs.yaml
from github.com/ray-project/kuberay and put its path in RAYDP_KUBERAY_CRD.
"""

import os
import re
from pathlib import Path

import pytest
import ray
import yaml
from jsonschema import Draft4Validator

from tests.support.helpers import ROOT

FILE = ROOT / "clusters/kuberay.yaml"


def fields(*required, **properties):
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


# The fields that the file uses, as ray.io/v1 defines them in ray.io_rayjobs.yaml at commit 1607fd99cdf6 of the fork
# github.com/git-jxj/kuberay. That is a development version with KubeRay 1.6's fields, not a tagged release.
# Look a field up in the definition before adding it here.
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
STRINGS = {"type": "object", "additionalProperties": STRING}
POD = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}  # left to test_the_claim_and_the_pods
HEAD = fields("template", serviceType=STRING, rayStartParams=STRINGS, template=POD)
WORKERS = fields(
    "groupName",
    "minReplicas",
    "maxReplicas",
    "template",
    groupName=STRING,
    replicas=INTEGER,
    minReplicas=INTEGER,
    maxReplicas=INTEGER,
    rayStartParams=STRINGS,
    template=POD,
)
CLUSTER = fields(
    "headGroupSpec",
    rayVersion=STRING,
    authOptions=fields(mode=STRING | {"enum": ["disabled", "token"]}),
    headGroupSpec=HEAD,
    workerGroupSpecs={"type": "array", "items": WORKERS},
)
RAY_JOB = fields(
    apiVersion=STRING,
    kind=STRING,
    metadata={"type": "object"},
    spec=fields(
        entrypoint=STRING,
        shutdownAfterJobFinishes={"type": "boolean"},
        ttlSecondsAfterFinished=INTEGER,
        rayClusterSpec=CLUSTER,
    ),
)


def closed(schema):
    """JSON Schema allows the fields that a schema does not list, whereas kubectl rejects them."""
    schema = dict(schema)
    if schema.get("type") == "object" and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    if "properties" in schema:
        schema["properties"] = {name: closed(each) for name, each in schema["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = closed(schema[key])
    return schema


@pytest.fixture(scope="module", params=["excerpt", "whole"])
def validator(request):
    schema = RAY_JOB
    if request.param == "whole":
        if not (path := os.environ.get("RAYDP_KUBERAY_CRD")):
            pytest.skip("RAYDP_KUBERAY_CRD does not name a copy of ray.io_rayjobs.yaml")
        definition = yaml.safe_load(Path(path).read_text())["spec"]
        assert (definition["group"], definition["names"]["kind"]) == ("ray.io", "RayJob")
        [schema] = (each["schema"]["openAPIV3Schema"] for each in definition["versions"] if each["name"] == "v1")
    schema = closed(schema)
    schema["properties"]["metadata"] = fields("name", name=STRING)  # its fields are Kubernetes', so no CRD lists them
    return Draft4Validator(schema)


def test_the_job_fits_the_schema(validator):
    _, job = yaml.safe_load_all(FILE.read_text())
    assert (job["apiVersion"], job["kind"]) == ("ray.io/v1", "RayJob")
    assert [f"{error.json_path}: {error.message}" for error in validator.iter_errors(job)] == []


@pytest.mark.parametrize(
    ("right", "wrong", "rule"),
    [
        ("shutdownAfterJobFinishes:", "shutdownAfterJobFinished:", "additionalProperties"),
        ("authOptions:", "authOption:", "additionalProperties"),
        ("serviceType:", "servicetype:", "additionalProperties"),
        (" replicas:", " replica:", "additionalProperties"),
        ("mode: token", "mode: Token", "enum"),
        ('num-cpus: "0"', "num-cpus: 0", "type"),
        ("groupName:", "# groupName:", "required"),
    ],
)
def test_a_mistake_does_not_fit_the_schema(validator, right, wrong, rule):
    _, job = yaml.safe_load_all(FILE.read_text().replace(right, wrong))
    assert [error.validator for error in validator.iter_errors(job)] == [rule]


def test_the_operators_rules():
    """The operator checks these after kubectl has accepted the file (controllers/ray/utils/validation.go)."""
    _, job = yaml.safe_load_all(FILE.read_text())
    assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", job["metadata"]["name"]) and len(job["metadata"]["name"]) <= 47
    assert job["spec"]["shutdownAfterJobFinishes"] and job["spec"]["ttlSecondsAfterFinished"] >= 0
    cluster = job["spec"]["rayClusterSpec"]
    assert tuple(map(int, cluster["rayVersion"].split("."))) >= (2, 52, 0)  # the first with tokens
    for group in cluster["workerGroupSpecs"]:
        assert 0 <= group["minReplicas"] <= group["maxReplicas"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group["template"]["spec"]["containers"]
        assert not {"labels", "redis-username"} & group["rayStartParams"].keys()


@pytest.mark.slow
def test_the_claim_and_the_pods():
    import kubernetes_validate

    claim, job = yaml.safe_load_all(FILE.read_text())
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(claim, version, strict=True)
    cluster = job["spec"]["rayClusterSpec"]
    assert (cluster["rayVersion"], cluster["authOptions"]) == (ray.__version__, {"mode": "token"})
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, version, strict=True)
        assert any(mount["mountPath"] == "/dev/shm" for mount in pod["spec"]["containers"][0]["volumeMounts"])
