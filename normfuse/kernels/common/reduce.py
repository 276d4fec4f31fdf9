"""These reduce along a row: within a lane, across a quad, and across the CTAs that share it.

A warp trades row values only with the same warp of its peer CTAs, so no warp waits for another in
its own CTA. Each exchange alternates between two buffers. That is enough: a peer cannot send
message `i + 2` before it has my `i + 1`, which I send only after reading its `i`.
"""

import operator
from collections.abc import Callable, Iterator, Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers, wait_until
from normfuse.kernels.common.control import Variable, only_if, opaque
from normfuse.kernels.common.fragment import (
    QUAD,
    Fragment,
    first_column,
    from_scalars,
    pinned,
    row_values,
)

_QUADS = 8
_POLL_BATCH = 8


Combine = Callable[[Float32, Float32], Float32]


def larger(first: Float32, second: Float32) -> Float32:
    """Returns a NaN if either is one, as `torch.maximum` does."""
    return cute.arch.fmax(first, second, nan=True)


def smaller(first: Float32, second: Float32) -> Float32:
    return cute.arch.fmin(first, second, nan=True)


class LaneChains:
    """It combines the elements that this lane holds of each row, a fragment at a time."""

    def __init__(self, combine: Combine = operator.add) -> None:
        # Even and odd columns go apart: four independent chains cover the adder's latency.
        self._combine, self._chains = combine, list[Float32]()

    def add(self, fragment: Fragment) -> None:
        chains = self._chains
        for index in range(cute.size(fragment.shape)):
            if len(chains) < 4:
                chains.append(fragment[index])
            else:
                chains[index % 4] = self._combine(chains[index % 4], fragment[index])

    def pin(self) -> None:
        """Keeps the optimiser from putting off what was added so far, and holding its terms."""
        chains = pinned(from_scalars(self._chains, (2, 2, 1)))
        self._chains = [chains[index] for index in range(4)]

    def result(self) -> Fragment:
        upper_even, upper_odd, lower_even, lower_odd = self._chains
        return row_values(
            self._combine(upper_even, upper_odd), self._combine(lower_even, lower_odd)
        )


def lane_reduce(fragments: Sequence[Fragment], combine: Combine) -> Fragment:
    chains = LaneChains(combine)
    for fragment in fragments:
        chains.add(fragment)
    return chains.result()


def lane_sums(fragments: Sequence[Fragment]) -> Fragment:
    """Returns the sum of the elements that this lane holds of each row."""
    return lane_reduce(fragments, operator.add)


def lane_maxima(fragments: Sequence[Fragment]) -> Fragment:
    """Returns the largest of the elements that this lane holds of each row. A NaN wins."""
    return lane_reduce(fragments, larger)


def quad_reduce(values: Fragment, combine: Combine = operator.add) -> Fragment:
    """Combine row values across the four lanes that share the rows. All four get the result."""
    rows = [values[0], values[1]]
    for distance in (1, 2):
        rows = [combine(row, cute.arch.shuffle_sync_bfly(row, distance)) for row in rows]
    return row_values(*rows)


def quad_maxima(values: Fragment) -> Fragment:
    """Completes `lane_maxima` over the columns of one tile, such as a head's."""
    return quad_reduce(values, larger)


def quad_broadcast(values: Fragment) -> Fragment:
    """Returns the row values of the quad's first lane."""
    return row_values(_from_quad_lane(values[0], 0), _from_quad_lane(values[1], 0))


def column_sums(values: Fragment) -> Float32:
    """Add up the 16 rows of 32 columns. Each lane gets one column's sum: see `summed_column`."""
    sums = [values[4 * j + c] + values[4 * j + 2 + c] for j in range(4) for c in range(2)]
    # In each round a lane gives away half of its columns, and takes its partner's other half.
    for distance in (16, 8, 4):
        upper, half = (cute.arch.lane_idx() & distance) != 0, len(sums) // 2
        sums = [
            Float32(cutlass.select_(upper, high, low))
            + cute.arch.shuffle_sync_bfly(Float32(cutlass.select_(upper, low, high)), distance)
            for low, high in zip(sums[:half], sums[half:], strict=True)
        ]
    return sums[0]


def summed_column() -> Int32:
    quad = cute.arch.lane_idx() // QUAD
    return quad // 2 * 8 + first_column() + quad % 2


def _from_quad_lane(value: Float32, lane: int) -> Float32:
    return cute.arch.shuffle_sync(value, cute.arch.lane_idx() // QUAD * QUAD + lane)


def _flatten(values: Sequence[Fragment]) -> list[Float32]:
    return [value[row] for value in values for row in range(2)]


def _unflatten(words: Sequence[Float32]) -> list[Fragment]:
    return [row_values(words[i], words[i + 1]) for i in range(0, len(words), 2)]


class ClusterExchange:
    """Peers in one cluster write into each other's shared memory."""

    def __init__(
        self,
        smem: SmemAllocator,
        warps: int,
        peers: int,
        values: int,
        watchdog: bool,
        per_cta: int = 1,
    ) -> None:
        """A CTA may hold several of the `peers`, which then share its inboxes."""
        self._peers, self._ctas = peers, peers // per_cta
        layout = cute.make_layout((2 * values, _QUADS, peers, 2 * warps))
        self._inbox = smem.allocate_tensor(Float32, layout, byte_alignment=16)
        self._arrived = Barriers(smem, "row exchange", 2 * warps, watchdog)
        self._arrived.initialize(lambda _: per_cta)

    def join(self, warp: Int32, peer: Int32, first_rank: Int32) -> None:
        """Take part as `warp` of `peer`, whose row is shared by the ranks from `first_rank` on."""
        self._warp, self._peer, self._first_rank = warp, peer, first_rank
        self._round = Variable(Int32(0))

    def gather(self, values: Sequence[Fragment]) -> Iterator[list[Fragment]]:
        """Yields every peer's `values` in column order. It sends now, and waits at the first."""
        count = self._round.value
        self._round.value = count + 1
        buffer = 2 * self._warp + (count & 1)
        quad, lane = cute.arch.lane_idx() // QUAD, cute.arch.lane_idx() % QUAD
        # The instruction takes integers, and would convert a float instead of reinterpreting it.
        words = tuple(word.bitcast(Int32) for word in _flatten(values))

        cute.arch.sync_warp()
        self._arrived.expect(buffer, self._ctas * _QUADS * 4 * len(words))
        slot = self._inbox[None, quad, self._peer, buffer].iterator
        for first in range(0, self._ctas, QUAD):
            is_full = first + QUAD <= self._ctas
            with only_if(is_full or lane < self._ctas - first):
                rank = self._first_rank + first + lane
                if first and not is_full:  # Kept across tiles, its address can cause a spill.
                    rank = opaque(rank)
                cute.arch.store_async_dsmem(slot, words, self._arrived[buffer], rank)

        def receive() -> Iterator[list[Fragment]]:
            self._arrived.wait(buffer, (count >> 1) & 1)
            for peer in range(self._peers):
                message = self._inbox[None, quad, peer, buffer].load()
                yield _unflatten([message[i] for i in range(len(words))])

        return receive()


class GridExchange:
    """Peers anywhere on the GPU trade through L2. A cooperative launch keeps them all resident.

    Each 64-bit word carries a value and the number of its round, so it announces itself and needs
    no fence. The mailboxes must be zero at launch.
    """

    def __init__(self, mailboxes: cute.Tensor, warps: int, peers: int, watchdog: bool) -> None:
        self._memory, self._warps, self._peers, self._watchdog = mailboxes, warps, peers, watchdog

    def join(self, warp: Int32, peer: Int32, team: Int32) -> None:
        """Take part as `warp` of `peer`, among the CTAs that share the number `team`."""
        mailbox = (team * self._warps + warp) * (2 * self._peers * 32)
        self._lane_words = self._memory.iterator + mailbox + cute.arch.lane_idx()
        self._peer = peer
        self._round = Variable(Int32(0))

    def gather(self, values: Sequence[Fragment]) -> Iterator[list[Fragment]]:
        """Yields every peer's `values`, in column order."""
        count = self._round.value + 1
        self._round.value = count
        buffer = self._lane_words + (count & 1) * (self._peers * 32)

        # Lane q of a quad carries word q.
        words = _flatten(values)
        mine = Variable(words[0])
        for lane in range(1, len(words)):
            with only_if(cute.arch.lane_idx() % QUAD == lane):
                mine.value = words[lane]
        tagged = (Int64(mine.value.bitcast(Int32)) << 32) | Int64(count)
        cute.arch.sync_warp()
        cute.arch.store(buffer + self._peer * 32, tagged, sem="relaxed", scope="gpu")

        for first in range(0, self._peers, _POLL_BATCH):
            for word in self._receive(buffer, first, count):
                yield _unflatten([_from_quad_lane(word, lane) for lane in range(len(words))])

    def _receive(self, buffer: cute.Pointer, first: int, count: Int32) -> list[Float32]:
        peers = range(first, min(first + _POLL_BATCH, self._peers))
        received = [Variable(Int32(0)) for _ in peers]

        def all_arrived() -> Boolean:
            arrived = Boolean(True)
            for peer, word in zip(peers, received, strict=True):
                tagged = cute.arch.load(buffer + peer * 32, Int64, sem="relaxed", scope="gpu")
                word.value = Int32(tagged >> 32)
                arrived &= Int32(tagged) == count
            return cute.arch.vote_all_sync(arrived)

        wait_until(all_arrived, "mailbox", first, self._watchdog)
        return [word.value.bitcast(Float32) for word in received]


class BlockReduction:
    """It sums over all the threads that share a row: part of a warp, several, or a cluster."""

    _WORDS = 4

    def __init__(self, block_threads: int, row_threads: int, peers: int, watchdog: bool) -> None:
        """`row_threads` consecutive threads in each of `peers` CTAs share a row."""
        self._row_threads, self._peers = row_threads, peers
        self._senders = row_threads // 32 * peers
        if self._senders <= 1:
            return
        smem = SmemAllocator()
        layout = cute.make_layout((self._WORDS, self._senders, block_threads // row_threads, 2))
        self._inbox = smem.allocate_tensor(Float32, layout, byte_alignment=16)
        self._round = Variable(Int32(0))
        if peers > 1:
            self._arrived = Barriers(smem, "row exchange", 2, watchdog)
            self._arrived.initialize(lambda _: 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()

    def join(self) -> None:
        """Call once before any `sum`, and best after starting the first loads."""
        if self._peers > 1:
            cute.arch.cluster_wait()

    def sum(self, *values: Float32) -> list[Float32]:
        """Every thread of the block must call. All that share a row get the same bits."""
        totals = butterfly(values, min(self._row_threads, 32))
        if self._senders <= 1:
            return totals
        count = self._round.value
        self._round.value = count + 1
        thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
        inbox = self._inbox[None, None, thread // self._row_threads, count & 1]
        warp = thread % self._row_threads // 32
        if self._peers > 1:
            self._send_to_cluster(totals, inbox, warp, count)
        else:
            with only_if(lane == 0):
                for index, total in enumerate(totals):
                    inbox[index, warp] = total
            cute.arch.sync_threads()

        lanes = min(self._senders, 32)
        messages = [inbox[None, lane % lanes + n].load() for n in range(0, self._senders, 32)]
        parts = [sum((m[i] for m in messages[1:]), messages[0][i]) for i in range(len(values))]
        return butterfly(parts, lanes)

    def _send_to_cluster(
        self, totals: Sequence[Float32], inbox: cute.Tensor, warp: Int32, count: Int32
    ) -> None:
        # No CTA can leave while a message is on its way to it, as it waits for them all.
        with only_if(warp == 0):
            self._arrived.expect(count & 1, self._senders * self._WORDS * 4)
        words = [total.bitcast(Int32) for total in totals] + [Int32(0)] * (
            self._WORDS - len(totals)
        )
        sender = cute.arch.block_idx_in_cluster() * (self._row_threads // 32) + warp
        lane = cute.arch.lane_idx()
        with only_if(lane < self._peers):
            slot = inbox[None, sender].iterator
            cute.arch.store_async_dsmem(slot, tuple(words), self._arrived[count & 1], lane)
        self._arrived.wait(count & 1, (count >> 1) & 1)


def butterfly(values: Sequence[Float32], lanes: int) -> list[Float32]:
    """Sums over each aligned group of `lanes`, a power of two."""
    totals = list(values)
    for bit in range(lanes.bit_length() - 1):
        totals = [total + cute.arch.shuffle_sync_bfly(total, 1 << bit) for total in totals]
    return totals
