"""A new framework takes one file, which can replace the source of the parameters."""

import pytest
from polars.testing import assert_frame_equal

from harness import PROGRAMS, Trace, python


@pytest.mark.usefixtures("in_a_folder_of_its_own")
def test_one_file_makes_a_library_with_flat_parameters_give_the_rows_of_a_plain_run():
    python(PROGRAMS / "with_new_integration.py")
    plain, flat = Trace("plain.parquet"), Trace("flat.parquet")
    for kind, name in [("grad", None), ("weight", None), ("update", None), ("grad_output", "0")]:
        assert_frame_equal(*(trace.of(kind, name).select("step", "name", "numel", "l2") for trace in (plain, flat)))
    assert (flat.steps, len(flat.of("update", "0.weight")), flat.unseen) == (3, 3, set())
    for norm in ("grad_before", "grad_after"):
        assert flat.values(norm, "signal") == pytest.approx(plain.values(norm, "signal"))
    last_description = flat.details("tensor", "0.weight")[-1]["parameter"]
    assert last_description == {"requires_grad": True, "optimizer": "SGD", "group": 0, "shard": 0}
    assert flat.details("probe", "differentiable") == plain.details("probe", "differentiable")
    assert flat.values("done") == [1]
