"""Where the planner and the backend choose the GEMM for few rows, and what they then launch."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import normfuse
from normfuse.compiler.fuse import fuse_norms
from normfuse.compiler.policy import Policy
from normfuse.planning import heuristics, tuned
from normfuse.planning.hardware import H100
from normfuse.planning.problem import Problem
from normfuse.protocol.config import FewRowsConfig
from tests.support import fusions, harness
from tests.support.planning import planned_specs

problems = st.builds(
    lambda **fields: Problem(**fields),
    rows=st.integers(0, 300),
    k=st.integers(1, 2048).map(lambda n: 8 * n),
    widths=st.tuples(st.integers(1, 16384)),
    scan=st.sampled_from([None, "rms", "layer"]),
    paired=st.booleans(),
)


def planned(op, arguments, training=False):
    return [harness.Launch.of(spec).name for spec in planned_specs(op, arguments, training)]


@given(problems)
def test_any_row_counts_share_five_tilings_that_can_be_pinned(problem):
    plans = [heuristics.choose(problem._replace(rows=rows), H100) for rows in range(1, 300, 13)]
    configs = {plan.config for plan in plans if isinstance(plan.config, FewRowsConfig)}
    assert len(configs) <= 5
    assert all(heuristics.pin(problem, H100, config).config == config for config in configs)


@pytest.mark.parametrize(
    ("rows", "width"), [(1, 1536), (16, 1536), (32, 1536), (1, 4096), (16, 4096)]
)
def test_decoding_takes_one_launch_for_each_gemm_and_folds_nothing(rows, width):
    before = harness.norm_linear_inputs("meta", rows, width, (8960, 8960), extras=harness.AFFINE)
    before |= {"norm": "layer", "activation": "swiglu"}
    assert planned(normfuse.norm_linear, before) == ["few_rows_norm"]
    after = harness.linear_norm_inputs("meta", rows, width, width, extras=["residual"])
    assert planned(normfuse.linear_norm, after) == ["few_rows", "norm_forward"]
    chain = harness.chain_inputs("meta", rows, (width, width, 2048), extras=["residual"])
    assert planned(normfuse.linear_norm_linear, chain) == ["few_rows", "few_rows_norm"]


def test_at_64_rows_the_norm_is_faster_in_a_kernel_of_its_own():
    arguments = harness.norm_linear_inputs("meta", 64, 1536, 2048, extras=["norm_weight"])
    assert planned(normfuse.norm_linear, arguments) == ["norm_forward", "few_rows"]


@pytest.mark.parametrize(
    ("op", "arguments", "cause"),
    [
        (normfuse.norm_linear, harness.norm_linear_inputs("meta", 4, 1001), "multiple of 8"),
        (normfuse.norm_linear, harness.norm_linear_inputs("meta", 4, 192), "no 4 even parts"),
        (normfuse.norm_linear, harness.norm_linear_inputs("meta", 4, 32768), "shared memory"),
        (normfuse.linear_norm, harness.linear_norm_inputs("meta", 4, 512), "none after"),
        (normfuse.gemm, fusions.centre_inputs("meta"), "only the built-in fusions"),
    ],
)
def test_a_pin_that_cannot_be_served_names_the_cause(op, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        planned(op, arguments | {"config": FewRowsConfig()})


@pytest.mark.parametrize("fields", [{"tile_m": 48}, {"cluster_k": 1}, {"cluster_k": 9}])
def test_a_config_that_no_kernel_has_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        FewRowsConfig(**fields)


def test_a_tuned_tiling_is_read_as_it_was_stored(cache_folder):
    problem = {"dtype": "bfloat16", "rows": 16, "depth": 512, "widths": [64]}
    asked, config = tuned.question(H100.name, "gemm", problem), FewRowsConfig(32, 5)
    tuned.store(asked, config)
    (path,) = tuned.directory().iterdir()
    assert tuned.parse(json.loads(path.read_bytes())) == (asked, config)


@pytest.mark.parametrize("has_cuda_graphs", [False, True])
def test_the_backend_rewrites_few_rows_only_for_cuda_graphs(has_cuda_graphs):
    with torch.device("meta"):
        model, x = nn.Sequential(nn.RMSNorm(2048), nn.Linear(2048, 3072)), torch.empty(16, 2048)
    norms = []

    def backend(graph, _):
        norms.extend(fuse_norms(graph, Policy(False, True, serves_few_rows=has_cuda_graphs)))
        return graph

    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(model, backend=backend)(x)
    assert [(norm.op, norm.rewritten) for norm in norms] == [("norm_linear", has_cuda_graphs)]
