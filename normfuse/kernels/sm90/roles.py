"""The frame of a warp-specialised kernel: two consumer warpgroups, then one that produces."""

from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from normfuse.kernels.sm90.spec import CONSUMER_WARPS

_THREADS = 3 * 128
_REGISTERS_OF_THREE_THREADS = 504


def launch_options(blocks: Int32, cluster_size: int) -> dict[str, Any]:
    return {
        "grid": (blocks, 1, 1),
        "block": (_THREADS, 1, 1),
        "cluster": (cluster_size, 1, 1) if cluster_size > 1 else None,
        "min_blocks_per_mp": 1,  # Without it, setmaxnreg silently drops out.
    }


def run(
    producer: Callable[[], None],
    consumer: Callable[[], None],
    producer_registers: int,
    cluster_size: int,
    watchdog: bool,
) -> None:
    """Publish the barriers that were initialised, and send each warp to its role."""

    def role(body: Callable[[], None], set_registers: Any, count: int) -> Callable[[], None]:
        def start() -> None:
            if not watchdog:  # Its printf is a function call, which needs the usual limit.
                set_registers(count)
            body()

        return start

    cute.arch.mbarrier_init_fence()
    _synchronize(cluster_size)
    consumer_registers = (_REGISTERS_OF_THREE_THREADS - producer_registers) // 2
    cutlass.if_generate(
        cute.arch.warp_idx() >= CONSUMER_WARPS,
        role(producer, cute.arch.setmaxregister_decrease, producer_registers),
        role(consumer, cute.arch.setmaxregister_increase, consumer_registers),
    )
    if cluster_size > 1:
        _synchronize(cluster_size)  # Peers may still be writing to this CTA's barriers.


def _synchronize(cluster_size: int) -> None:
    if cluster_size > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
