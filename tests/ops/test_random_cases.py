"""A few small draws of each family on the `torch` route. `make stress` runs all on the kernels."""

import pytest

from tests.support import random_cases


def test_there_are_2000_cases_over_all_the_ops():
    assert len(random_cases.FAMILIES) * random_cases.DRAWS >= 2000
    assert len({family.op for family in random_cases.FAMILIES}) == 8


@pytest.mark.parametrize("family", random_cases.FAMILIES, ids=str)
def test_within_the_accuracy_rule(family):
    for index in range(2):
        random_cases.check(family, index, "cpu", small=True)
