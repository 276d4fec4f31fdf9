"""2,000 seeded random cases on the kernels, forward and backward."""

import pytest

from tests.support import harness, random_cases


@pytest.mark.parametrize("family", random_cases.FAMILIES, ids=str)
def test_every_draw_is_within_the_accuracy_rule(family):
    failures = {}
    for index in range(random_cases.DRAWS):
        harness.launches.clear()
        try:
            random_cases.check(family, index, "cuda")
        except AssertionError as error:
            failures[index] = str(error)[:300]
    assert not failures, "\n".join(f"draw {index}: {text}" for index, text in failures.items())
