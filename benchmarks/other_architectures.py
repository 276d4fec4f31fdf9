"""Sets `NORMFUSE_ARCH` for a while, although a process reads it only once."""

import os
from contextlib import contextmanager
from unittest import mock

from normfuse.planning import tuned


@contextmanager
def planning_as(architecture):
    tuned.forget_plans()
    try:
        with mock.patch.dict(os.environ, NORMFUSE_ARCH=architecture):
            yield
    finally:
        tuned.forget_plans()
