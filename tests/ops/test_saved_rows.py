"""`linear_norm_linear` saves `x_hat` only where many rows repay its passes over the weights."""

import pytest
import torch

from normfuse import linear_norm_linear
from tests.support import harness
from tests.support.harness import AFFINE, chain_inputs
from tests.support.planning import planned_specs


@pytest.mark.parametrize(("rows", "folds"), [(4096, False), (16384, True)])
def test_only_many_rows_repay_folding(rows, folds):
    arguments = chain_inputs("meta", rows, (1024, 1024, 1024), extras=AFFINE)
    specs = planned_specs(linear_norm_linear, arguments, training=True)
    assert any(harness.Launch.of(spec).name == "unfold" for spec in specs) == folds


@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_with_few_rows_a_step_makes_no_pass_over_the_weights(device, norm):
    arguments = chain_inputs(device, extras=[*AFFINE, "residual"]) | {"norm": norm}
    harness.check(linear_norm_linear, arguments, backward="NormBackward")
    assert not harness.launched() & {"fold", "unfold"}


def test_one_graph_for_dynamic_rows_is_right_on_both_sides_of_the_limit(device):
    torch.compiler.reset()
    compiled = torch.compile(linear_norm_linear, dynamic=True, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2):  # With gradients, and without.
        for rows in (300, 50000):
            arguments = chain_inputs(device, rows, (16, 72, 24), extras=AFFINE)
            harness.check(linear_norm_linear, arguments, harness.AS_PLANNED, call=compiled)
