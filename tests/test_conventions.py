"""Rules for the source that ruff, mypy and the import linter cannot check."""

import ast

from tests.support.helpers import ROOT


def nodes(folder, kind):
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield f"{path.relative_to(ROOT)}:{node.lineno}", node


def test_records_are_built_with_keywords():
    classes = (node for _, node in nodes("raydp", ast.ClassDef))
    records = {node.name for node in classes if any("dataclass" in ast.unparse(each) for each in node.decorator_list)}
    calls = [(place, node) for place, node in nodes("raydp", ast.Call) if ast.unparse(node.func) in records]
    assert calls and [place for place, node in calls if len(node.args) > 2] == []


def test_nothing_is_multiplied_by_a_condition():
    def is_condition(node):
        negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
        return negation or isinstance(node, ast.Compare) or ast.unparse(node).startswith("bool(")

    products = [(place, node) for place, node in nodes("raydp", ast.BinOp) if isinstance(node.op, ast.Mult)]
    assert products and [place for place, node in products if is_condition(node.left) or is_condition(node.right)] == []


def test_private_classes_have_docstrings_too():
    assert [place for place, node in nodes("raydp", ast.ClassDef) if not ast.get_docstring(node)] == []


def test_benchmarks_import_only_the_support_package_from_the_tests():
    imports = [ast.unparse(node) for _, node in nodes("benchmarks", ast.Import | ast.ImportFrom)]
    of_tests = [line for line in imports if line.split()[1].partition(".")[0] == "tests"]
    assert of_tests and [line for line in of_tests if not line.split()[1].startswith("tests.support")] == []
