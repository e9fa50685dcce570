import pytest

pytest.importorskip("tensorflow")
pytest.importorskip("ai_edge_litert")

from tests.targets import op_table


def test_the_manuals_op_table_is_current():
    written = op_table.PAGE.read_text(encoding="utf-8")
    assert written == op_table.render(), "Run: python -m tests.targets.op_table"
