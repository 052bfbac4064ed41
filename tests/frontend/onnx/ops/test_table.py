"""Each operator has one home."""

import ast
from collections import Counter
from pathlib import Path

import onnx

from tensorize.frontend.onnx import ops
from tensorize.frontend.onnx.ops.table import FAMILIES, OPERATORS

FOLDER = Path(ops.__file__).parent
STANDARD = {schema.name for schema in onnx.defs.get_all_schemas_with_history()}


def operators_named_in(tree):
    constants = (x.value for x in ast.walk(tree) if isinstance(x, ast.Constant))
    return [x for x in constants if x in STANDARD]


def table_in(path):
    """Its text, since a dict forgets a key that is written twice."""
    assignments = (x for x in ast.parse(path.read_text()).body if isinstance(x, ast.Assign))
    return next((x for x in assignments if ast.unparse(x.targets[0]) == "OPERATORS"), None)


def test_no_operator_has_two_homes():
    families = [family for members in FAMILIES.values() for family in members]
    assert sum(len(family.OPERATORS) for family in families) == len(OPERATORS)
    for family in families:
        counts = Counter(operators_named_in(table_in(Path(family.__file__))))
        assert all(counts[name] <= 1 for name in family.OPERATORS), family.__name__


def test_every_family_is_in_the_table():
    listed = {Path(family.__file__) for members in FAMILIES.values() for family in members}
    assert {path for path in FOLDER.glob("*.py") if table_in(path)} == listed


def test_the_standard_has_every_operator_that_is_listed_as_its():
    listed = {name for domain, name in OPERATORS if domain == "ai.onnx"}
    assert listed - STANDARD == {"SimplifiedLayerNormalization"}  # where ONNX Runtime puts it


def test_the_importer_knows_no_operator_by_name():
    # These look at several nodes together, and convert none on its own.
    of_patterns = {"deciding.py", "inputs.py", "qdq.py"}
    others = [path for path in FOLDER.parent.glob("*.py") if path.name not in of_patterns]
    named = {path.name: operators_named_in(ast.parse(path.read_text())) for path in others}
    assert "importer.py" in named and not any(named.values()), named
