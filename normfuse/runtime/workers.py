"""Compiles kernels in other processes, because the DSL compiles one at a time in each.

The workers only fill the cache, while the caller goes on. A kernel's first launch waits for its
worker. If that has failed, the launch builds the kernel itself, and raises the error.
"""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from normfuse.runtime import jit

_MOST_WORKERS = 8
_log = logging.getLogger("normfuse")

# Unlike `multiprocessing`, this does not run the user's script again. It also skips the package's
# root and torch, which no kernel needs and which would take longer to import than one to compile.
_WORKER = f"""
import pickle, sys, types
package = sys.modules["normfuse"] = types.ModuleType("normfuse")
package.__path__, sys.modules["torch"] = [{str(Path(__file__).parent.parent)!r}], None
from normfuse.runtime import jit
jit.kernel(pickle.load(sys.stdin.buffer)).save()
"""


def compile_in_background(kernels: Iterable[jit.Kernel]) -> None:
    missing = [kernel for kernel in dict.fromkeys(kernels) if kernel.may_be_built_elsewhere()]
    if not missing:
        return
    count = min(len(missing), len(os.sched_getaffinity(0)), _MOST_WORKERS)
    _log.warning("normfuse: compiling %d kernels, %d at a time", len(missing), count)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    finished: list[jit.Kernel] = []

    def build(kernel: jit.Kernel) -> None:
        command, spec = [sys.executable, "-c", _WORKER], pickle.dumps(kernel.spec)
        subprocess.run(command, input=spec, env=environment, capture_output=True, check=True)
        finished.append(kernel)
        _log.warning("normfuse: compiled %d of %d", len(finished), len(missing))

    threads = ThreadPoolExecutor(count)
    for kernel in missing:
        kernel.expect(threads.submit(build, kernel))
    threads.shutdown(wait=False)
