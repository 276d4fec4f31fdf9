"""This is the frame of a warp-specialised kernel: each warpgroup takes a role, with its own
registers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

_REGISTERS_OF_THREE_THREADS = 504


class Role(NamedTuple):
    body: Callable[[], None]
    warpgroups: int
    registers: int
    """Each thread gets so many. All warpgroups together may have what the launch gave."""


def two_consumers(
    consumer: Callable[[], None], producer: Callable[[], None], producer_registers: int
) -> tuple[Role, Role]:
    consumer_registers = (_REGISTERS_OF_THREE_THREADS - producer_registers) // 2
    return Role(consumer, 2, consumer_registers), Role(producer, 1, producer_registers)


def launch_options(blocks: Int32, cluster_size: int, warpgroups: int = 3) -> dict[str, object]:
    return {
        "grid": (blocks, 1, 1),
        "block": (128 * warpgroups, 1, 1),
        "cluster": (cluster_size, 1, 1) if cluster_size > 1 else None,
        "min_blocks_per_mp": 1,  # Without it, setmaxnreg silently drops out.
    }


def run(
    roles: Sequence[Role], cluster_size: int, watchdog: bool, awaits_arrivals: bool = False
) -> None:
    """Publish the barriers that were initialised, and deal the warpgroups to `roles` in order."""
    at_launch = 512 // sum(role.warpgroups for role in roles) // 8 * 8

    def start(role: Role) -> None:
        if not watchdog:  # Its printf is a function call, which needs the usual limit.
            grows = role.registers > at_launch
            change = (
                cute.arch.setmaxregister_increase if grows else cute.arch.setmaxregister_decrease
            )
            change(role.registers)
        role.body()

    def choose(among: Sequence[Role]) -> None:
        *earlier, last = among
        if not earlier:
            return start(last)
        is_last = cute.arch.warp_idx() >= 4 * sum(role.warpgroups for role in earlier)
        cutlass.if_generate(is_last, lambda: start(last), lambda: choose(earlier))

    with in_cluster(cluster_size, awaits_arrivals):
        choose(roles)


@contextmanager
def in_cluster(cluster_size: int, awaits_arrivals: bool) -> Iterator[None]:
    """Inside, all the cluster's barriers are initialised, and all its shared memory is there.

    Arrivals on a peer's barriers must land before it exits. If each CTA `awaits_arrivals`, all of
    them, they have. Otherwise that takes a release, whose fence delays the kernel's end.
    """
    cute.arch.mbarrier_init_fence()
    if cluster_size > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    yield
    if cluster_size > 1:
        (cute.arch.cluster_arrive_relaxed if awaits_arrivals else cute.arch.cluster_arrive)()
        cute.arch.cluster_wait()


def synchronize_warpgroup() -> None:
    cute.arch.barrier(barrier_id=1 + cute.arch.warp_idx() // 4, number_of_threads=128)
