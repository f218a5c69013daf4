"""Runs the docs' queries from the page itself, and holds the three tools against each other and the analyzer."""

import re
import shutil

import duckdb
import pytest

from harness import ROOT, report

PAGE = (ROOT / "docs" / "queries.md").read_text()
ANSWERS = ("loss", "gradients", "first_bad", "ratios")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.usefixtures("in_a_folder_of_its_own")
def test_pandas_polars_and_duckdb_give_the_same_answers():
    shutil.copy(ROOT / "samples" / "traces" / "tch-non-finite.parquet", "trace.parquet")
    with_pandas, with_polars = {}, {}
    for code, names in zip(blocks("python"), (with_pandas, with_polars), strict=True):
        exec(code, names)
    [sql] = blocks("sql")
    with_duckdb = [duckdb.sql(query).fetchall() for query in sql.split(";")[:-1]]

    for answer, expected in zip(ANSWERS, with_duckdb, strict=True):
        assert expected, answer
        for rows in (list(with_pandas[answer].itertuples(index=False)), with_polars[answer].rows()):
            assert [tuple(row) for row in rows] == [pytest.approx(row, nan_ok=True) for row in expected], answer
    found = report("trace.parquet")
    assert with_duckdb[0][0] == (0, found["run"]["losses"][0]["first"])
    assert with_duckdb[2][0][0] == found["findings"][0]["first_step"]
