import pytest

from raydp.cluster import inventory
from raydp.cluster.inventory import AutoscalerLimits, Inventory, limits_from
from raydp.cluster.placement import place, shortfall
from raydp.cluster.pool import _configs
from raydp.core.errors import InputError
from raydp.core.resources import Node, ResourceRequest
from raydp.core.settings import Settings
from raydp.training.tpu import part_of_host


def gpus(name, count, model="A"):
    return Node(id=name, host=name, resources={"CPU": 16, "GPU": count, f"accelerator_type:{model}": 1})


def hosts(nodes, devices, avoid=(), warm=None, **options):
    layout = place(
        ResourceRequest(accelerator="cuda", resource="GPU", devices=devices, **options), nodes, avoid=avoid, warm=warm
    )
    return layout and "".join(node.host for node in layout.nodes)


def test_packs_onto_the_fewest_nodes_with_ranks_in_node_order():
    nodes = [gpus("a", 2), gpus("b", 4), gpus("c", 2)]
    assert [hosts(nodes, count, warm={"c": 2}) for count in (2, 3, 6, 8, 9)] == [
        "cc",
        "bbb",
        "bbbbcc",
        "bbbbccaa",
        None,
    ]


def test_devices_per_node_spreads():
    nodes = [gpus("a", 4), gpus("b", 4), gpus("c", 1)]
    assert [hosts(nodes, 3, devices_per_node=each) for each in (1, 2, 4)] == ["abc", "aab", "aaa"]
    assert hosts(nodes, 6, devices_per_node=2) is None


def test_occupied_nodes_and_mixed_models_are_last_resorts():
    nodes = [gpus("a", 2, "T4"), gpus("b", 2), gpus("c", 2)]
    assert [hosts(nodes, count) for count in (1, 4, 5)] == ["b", "bbcc", "aabbc"]
    assert (hosts(nodes, 2, avoid={"b"}), hosts(nodes[1:], 4, avoid={"b"})) == ("cc", "bbcc")


def test_sharing_only_as_much_as_needed():
    node = gpus("a", 2)
    layouts = [
        place(need := ResourceRequest(accelerator="cuda", resource="GPU", devices=count, may_share=True), [node])
        for count in (2, 3, 6)
    ]
    assert [need.bundle(node, layout.sharing)["GPU"] for layout in layouts] == [1, 0.5, 0.3333]


def test_cores_on_different_nodes_do_not_make_a_replica():
    nodes, need = (
        [Node(id=name, host=name, resources={"CPU": 1}) for name in "ab"],
        ResourceRequest(accelerator="cpu", resource="CPU", devices=1, cpus_per_device=2),
    )
    assert place(need, nodes) is None and "2 CPU cores (a: 1, b: 1)" in shortfall(need, nodes)


def test_auto_counts_the_nodes_that_can_be_started(monkeypatch):
    monkeypatch.setattr(inventory, "live_nodes", lambda: [Node(id="head", host="head", resources={"CPU": 4})])
    types = {"gpu": {"max_workers": 5, "resources": {"CPU": 8, "GPU": 4}}}
    cluster = Inventory(limits_from({"max_workers": 2, "available_node_types": types}))
    assert cluster.request(Settings()).accelerator == "cuda"
    assert cluster.shortfall(cluster.request(Settings(devices=8))) is None
    assert "has 8 GPUs" in cluster.shortfall(cluster.request(Settings(devices=9)))
    with pytest.raises(InputError, match="auto cannot tell"):
        Inventory(AutoscalerLimits(unknown=True)).request(Settings())


def test_deterministic_gpu_replicas_all_start_with_the_same_nccl_algorithms(monkeypatch):
    monkeypatch.setattr(inventory, "live_nodes", lambda: [gpus("a", 4)])

    def algorithms(**settings):
        return dict(Inventory(AutoscalerLimits()).request(Settings(**settings)).env).get("NCCL_ALGO")

    assert (algorithms(), algorithms(deterministic=True)) == (None, "^NVLS")
    assert algorithms(deterministic=True, env={"NCCL_ALGO": "Ring"}) == "Ring"
    assert algorithms(deterministic=True, accelerator="cpu") is None


def test_only_deterministic_replicas_get_the_cublas_variable_that_slows_each_matrix_product(monkeypatch):
    monkeypatch.setattr(inventory, "live_nodes", lambda: [gpus("a", 1)])
    requests = (Inventory(AutoscalerLimits()).request(Settings(deterministic=each)) for each in (False, True))
    assert [dict(each.env).get("CUBLAS_WORKSPACE_CONFIG") for each in requests] == [None, ":4096:8"]


def test_each_tpu_count_is_a_mesh_of_its_own():
    node = Node(id="a", host="a", resources={"CPU": 16, "TPU": 4})
    two, four = (
        _configs(need := ResourceRequest(accelerator="xla", resource="TPU", devices=count), place(need, [node]))
        for count in (2, 4)
    )
    assert [kind.mesh for kind in two] == [(0, 2, 1), (1, 2, 1)] and not set(two) & set(four)
    variables = part_of_host(1, 2)
    assert variables["TPU_PROCESS_ADDRESSES"].split(",")[1].endswith(variables["TPU_PROCESS_PORT"])
    with pytest.raises(InputError, match="do not form a mesh"):
        part_of_host(0, 3)


def test_a_tpu_trial_stays_within_one_slice():
    names = ("a0", "b0", "a1", "b1")
    nodes = [Node(id=name, host=name, resources={"CPU": 16, "TPU": 4}, tpu_slice=name[0]) for name in names]
    eight, twelve = (ResourceRequest(accelerator="xla", resource="TPU", devices=count) for count in (8, 12))
    assert {node.id for node in place(eight, nodes).nodes} == {"a0", "a1"}
    assert {node.id for node in place(eight, nodes, avoid={"a1"}).nodes} == {"b0", "b1"}
    assert place(twelve, nodes) is None and "within one TPU slice" in shortfall(twelve, nodes)
