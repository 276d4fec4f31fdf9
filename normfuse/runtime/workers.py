"""Compiles kernels in other processes, because the DSL compiles one at a time in each.

The workers only fill the cache. A kernel that one of them fails to build is built again at its
first launch, which raises the error.
"""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

from normfuse.runtime import jit
from normfuse.runtime.compiling import Spec

_FEWEST_KERNELS = 3  # A worker takes as long to start as one takes to compile.
_MOST_WORKERS = 8
_log = logging.getLogger("normfuse")
_WORKER = "from normfuse.runtime.workers import serve; serve()"


def compile_in_parallel(kernels: Iterable[jit.Kernel]) -> None:
    specs = [kernel.spec for kernel in dict.fromkeys(kernels) if kernel.may_be_built_elsewhere()]
    count = min(len(specs), len(os.sched_getaffinity(0)), _MOST_WORKERS)
    if len(specs) < _FEWEST_KERNELS or count < 2:
        return
    _log.warning("normfuse: compiling %d kernels in %d processes", len(specs), count)
    with ThreadPoolExecutor(count) as threads:
        shares = {threads.submit(_run_worker, specs[first::count]) for first in range(count)}
        done = 0
        for share in as_completed(shares):
            done += share.result()
            _log.warning("normfuse: compiled %d of %d", done, len(specs))


def _run_worker(specs: list[Spec]) -> int:
    """Unlike `multiprocessing`, this does not run the user's script again."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _WORKER]
    worker = subprocess.run(
        command, input=pickle.dumps(specs), env=environment, capture_output=True, check=False
    )
    return 0 if worker.returncode else len(specs)


def serve() -> None:
    for spec in pickle.load(sys.stdin.buffer):
        jit.kernel(spec).save()
