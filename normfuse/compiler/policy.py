"""This is what the rewrites before autograd and after it are both told."""

from typing import NamedTuple

FEWEST_ROWS = 4096
"""Below this a call is bound by the host, where Inductor's launches are the cheaper ones."""


class Policy(NamedTuple):
    rewrite_all: bool
    only_report: bool = False
    """The graph will not be compiled. Tensors that are not on a GPU count as an H100's."""
    serves_few_rows: bool = False
    """CUDA graphs will replay the launches, so that the GEMM for few rows can show its gain."""
