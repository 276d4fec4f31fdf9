"""Plans as for an architecture other than Hopper."""

import re
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from benchmarks.other_architectures import planning_as
from normfuse.planning import heuristics, portable
from normfuse.planning.hardware import H100

_HOPPER_S_OWN = {
    "attention": "attention|gdpa|with norms|test_softmax|one_kv_head|for_each_head",
    "other kernels": "test_few_rows.py|fp8|test_other_gpus.py",
    "norms in clusters": r"test_(widths|hard_rows)\[.*-(8200|\d{5,})-|too_wide_to_fuse|64-50257",
    "tilings in clusters": "does_not_fit_the_row|the_winner_is_used|never_wins",
    "forced ones too wide to fuse otherwise": r"ragged_backward_at_each.*-(872|2040)\]",
    "barriers": "names_a_stalled_barrier",
    "the planner's choices": "planning/|heuristics_decide|defers_the_statistics",
    "the backend's choices": "leave_large_ones_unfused|promised_range",
    "other processes, which fuse only where it pays": "test_examples.py|test_cli.py",
}


def is_hopper_s_own(test_id):
    """Such a test does not apply under `--arch`."""
    return any(re.search(pattern, test_id) for pattern in _HOPPER_S_OWN.values())


def fusing_where_an_h100_would():
    pays = heuristics.fusing_pays

    def pays_on_an_h100(problem, fused, split, gpu):
        if gpu == H100:
            return pays(problem, fused, split, gpu)
        return heuristics.choose(problem, H100).route == "fused"

    return mock.patch.object(heuristics, "fusing_pays", pays_on_an_h100)


@contextmanager
def in_hopper_s_place(architecture):
    """It fuses where an H100 would, and a pinned tiling becomes the nearest that it has."""
    pin = heuristics.pin

    def nearest_pin(problem, gpu, config):
        alone = replace(config, cluster_m=1, cluster_n=1)
        fits = heuristics.can_serve(problem, gpu, alone)
        return pin(problem, gpu, alone if fits else heuristics.fastest(problem, gpu) or alone)

    with (
        mock.patch.object(heuristics, "pin", nearest_pin),
        fusing_where_an_h100_would(),
        mock.patch.object(portable, "at_worst", lambda time, *_: time),
        planning_as(architecture),
    ):
        yield
