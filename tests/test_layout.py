"""What import-linter cannot hold."""

import ast

from helpers import ROOT

import tst_utils

PACKAGE = ROOT / "tst_utils"


def test_no_init_file_holds_logic_and_no_module_hides_a_public_name():
    for file in PACKAGE.rglob("__init__.py"):
        logic = ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.For, ast.While, ast.Try
        assert not any(isinstance(node, logic) for node in ast.walk(ast.parse(file.read_text()))), file
    assert not {path.stem for path in PACKAGE.iterdir()} & set(tst_utils.__all__)


def test_no_closure_stands_inside_a_closure():
    def depth(node):
        return isinstance(node, ast.FunctionDef | ast.Lambda) + max(map(depth, ast.iter_child_nodes(node)), default=0)

    assert [file.name for file in PACKAGE.rglob("*.py") if depth(ast.parse(file.read_text())) > 2] == []


def test_the_tests_have_the_packages_folders():
    ours, theirs = ({path.parent.name for path in root.glob("*/*.py")} for root in (ROOT / "tests", PACKAGE))
    assert ours - {"pretend_gpu"} == theirs


def test_the_light_install_is_a_part_of_the_ordinary_one():
    light, ordinary = (
        {line for line in (ROOT / name).read_text().splitlines() if not line.startswith("#")}
        for name in ("requirements-serve.txt", "requirements.txt")
    )
    assert light < ordinary
