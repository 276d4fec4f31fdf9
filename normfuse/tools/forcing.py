"""Overrules the planner, so that kernels can be proven and timed where they may not pay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from normfuse.launch.start import recording
from normfuse.planning import tuned
from normfuse.runtime.compiling import Spec


class AllFused:
    """These answers fuse each GEMM of `run` that can be. Finding them runs all but our kernels."""

    def __init__(self, run: Callable[[], object]) -> None:
        def kernels() -> list[Spec]:
            with recording(dry=True) as launches:
                run()
            return [launch.kernel.spec for launch in launches]

        self._answers: dict[tuned.Question, tuned.Answer] = {}
        with self.applied() as experiment:
            planned = forced = kernels()
            while unanswered := experiment.options.keys() - experiment.answers.keys():
                for question in unanswered:
                    options = experiment.options[question]
                    experiment.answers[question] = next(filter(None, options), None)
                forced = kernels()
        self._answers, self.changes_kernels = experiment.answers, forced != planned

    @contextmanager
    def applied(self) -> Iterator[tuned.Experiment]:
        # Backward must run on this thread, to take part.
        with tuned.experimenting() as experiment, torch.autograd.set_multithreading_enabled(False):
            experiment.answers.update(self._answers)
            yield experiment
