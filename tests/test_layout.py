"""The import graph is layered and acyclic. Imports in functions and under TYPE_CHECKING count."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "cfspark"
# A layer may import only from the layers after it.
LAYERS = [
    "__main__",
    "cli",
    "commands",
    "api",
    "config",
    "report",
    "storage",
    "evaluation",
    "recommendation",
    "models",
    "data",
    "ingest",
    "distributed",
    "kernels",
    "common",
]


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def get_layer(module):
    """Return the layer of a cfspark module, or None for the root and for other packages."""
    package, *parts = module.split(".")
    return parts[0] if package == "cfspark" and parts else None


def find_imports(source, package, modules):
    """Yield the name of each module that `source` imports. `modules` are the known submodules."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = f"{parent}.{alias.name}"
                yield name if name in modules else parent


@pytest.fixture(scope="module")
def import_graph():
    """{module: the modules that it imports}"""
    paths = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    return {
        module: set(find_imports(path.read_text("utf-8"), get_module_name(path.parent), paths))
        for module, path in paths.items()
    }


def test_relative_deferred_and_type_checking_imports_are_found():
    source = """
import pyspark.sql
from . import base
if TYPE_CHECKING:
    from ..data.events import EventTable
def load():
    from cfspark import ALS
"""
    assert sorted(find_imports(source, "cfspark.models", {"cfspark.models.base"})) == [
        "cfspark",
        "cfspark.data.events",
        "cfspark.models.base",
        "pyspark.sql",
    ]


def test_every_module_belongs_to_a_layer(import_graph):
    assert {get_layer(module) for module in import_graph} == {None, *LAYERS}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_does_not_import_from_higher_layers(import_graph, layer):
    higher_layers = LAYERS[: LAYERS.index(layer)]
    violations = [
        f"{module} imports {imported}"
        for module, imports in import_graph.items()
        for imported in imports
        if get_layer(module) == layer and get_layer(imported) in higher_layers
    ]
    assert violations == []


def test_import_graph_is_acyclic(import_graph):
    # Raises CycleError, which lists the modules of one cycle.
    order = list(TopologicalSorter(import_graph).static_order())
    assert order.index("cfspark.kernels.csr") < order.index("cfspark.api")


def test_kernels_do_not_import_spark_even_transitively(import_graph):
    pending = {module for module in import_graph if get_layer(module) == "kernels"}
    reachable = set()
    while pending:
        module = pending.pop()
        reachable.add(module)
        pending |= import_graph.get(module, set()) - reachable
    packages = {module.partition(".")[0] for module in reachable}
    assert "numba" in packages
    assert not packages & {"pyspark", "py4j"}
