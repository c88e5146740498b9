"""Ray may change its private names in any release, so raydp keeps them in one module and checks them here."""

import ast
import pkgutil
import re

import pytest

from tests.support.helpers import ROOT

MODULE = ROOT / "raydp/cluster/ray_private.py"


def private_names():
    """Returns the dotted name of all that the module imports from Ray, reads from those imports, or patches in them."""
    nodes = list(ast.walk(ast.parse(MODULE.read_text())))
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ray.")
        for alias in node.names
    }
    used = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "mock.patch.object":
            used.append(f"{ast.unparse(node.args[0])}.{node.args[1].value}")
    parts = (name.partition(".") for name in used)
    return sorted({*imported.values(), *(f"{imported[first]}.{rest}" for first, _, rest in parts if first in imported)})


@pytest.mark.parametrize("name", private_names())
def test_the_installed_ray_has_the_name(name):
    pkgutil.resolve_name(name)


def test_the_patches_that_keep_ray_on_loopback_are_among_the_names():
    assert {
        "ray._private.node.Node.start_api_server",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR",
    } <= set(private_names())


def test_no_other_module_mentions_rays_private_packages():
    private = re.compile(r"\bray(\.\w+)*\._private\b|\bfrom ray\S* import .*\b_private\b")
    assert [path for path in (ROOT / "raydp").rglob("*.py") if private.search(path.read_text())] == [MODULE]
