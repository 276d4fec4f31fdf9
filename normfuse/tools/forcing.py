"""Overrules the planner, so that kernels can be proven and timed where they may not pay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from normfuse.launch.start import recording
from normfuse.planning import tuned
from normfuse.runtime.compiling import Spec


@contextmanager
def fusing_everything(run: Callable[[], object]) -> Iterator[bool]:
    """Inside, each GEMM of `run` is fused if it can be. Yields whether that changes its kernels."""

    def kernels() -> list[Spec]:
        with recording(dry=True) as launches:
            run()
        return [launch.kernel.spec for launch in launches]

    # Backward must run on this thread, to take part.
    with tuned.experimenting() as experiment, torch.autograd.set_multithreading_enabled(False):
        planned = forced = kernels()
        while unanswered := experiment.options.keys() - experiment.answers.keys():
            for question in unanswered:
                options = experiment.options[question]
                experiment.answers[question] = next(filter(None, options), None)
            forced = kernels()
        yield forced != planned
