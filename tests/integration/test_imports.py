"""The package's imports run one way."""

import ast
import graphlib
from pathlib import Path

import jax_fused_bert as fb

ROOT = Path(fb.__file__).parent
# Each may import only from those after it.
LAYERS = ["cli", "text", "bert", "ops", "_fusion", "_primitive", "_extension"]


def module_of(name):
    """The path, as a tuple, of the module that a dotted name is or lies in."""
    path = ROOT.joinpath(*name.split(".")[1:])
    if path.is_dir():
        return (*path.relative_to(ROOT).parts, "__init__")
    if path.with_suffix(".py").is_file():
        return path.relative_to(ROOT).parts
    return module_of(name.rpartition(".")[0])


def imports():
    """Each pair of a module and one of ours that it imports, even inside a function."""
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            assert not getattr(node, "level", 0), f"{path} has a relative import."
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (start + alias.name for alias in node.names):
                if name.partition(".")[0] == fb.__name__:
                    yield path.relative_to(ROOT).with_suffix("").parts, module_of(name)


def test_no_layer_imports_from_one_above_it():
    between = [(own, other) for own, other in imports() if {own[0], other[0]} <= set(LAYERS)]
    assert {own[0] for own, _ in between} >= set(LAYERS[:-1])
    assert [x for x in between if LAYERS.index(x[1][0]) < LAYERS.index(x[0][0])] == []


def test_the_modules_and_subpackages_of_a_folder_form_no_circle():
    graph = graphlib.TopologicalSorter()
    for own, other in imports():
        depth = next(i for i in range(1, len(own) + 1) if own[:i] != other[:i])
        graph.add(own[:depth], other[:depth])
    assert ("bert", "checkpoint") in list(graph.static_order())  # A circle raises CycleError.
