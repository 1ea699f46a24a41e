"""Algorithms could be written outside the library, and only accel leans on torch's insides."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

import rlweave.policies

ROOT = Path(rlweave.policies.__file__).parent


def nodes(file):
    return ast.walk(ast.parse(file.read_text(encoding="utf-8")))


@pytest.mark.parametrize("file", sorted(ROOT.glob("algorithms/[a-z]*.py")), ids=lambda x: x.stem)
def test_an_algorithm_uses_only_public_names(file):
    own = {node.name for node in nodes(file) if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in nodes(file) if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    assert {node.attr for node in attributes if node.attr.startswith("_")} <= own
    for node in nodes(file):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rlweave"):
            public = import_module(node.module.removesuffix(".core")).__all__
            assert {alias.name for alias in node.names} <= set(public)


def test_no_private_name_of_torch_is_used_outside_accel():
    for file in (file for file in ROOT.rglob("*.py") if "accel" not in file.parts):
        names = [ast.unparse(node) for node in nodes(file) if isinstance(node, ast.Attribute)]
        names += [node.module for node in nodes(file) if isinstance(node, ast.ImportFrom)]
        private = re.compile(r"(torch|nn|Tensor)(\.\w+)*\._[A-Za-z]")
        assert not list(filter(private.match, names)), file
