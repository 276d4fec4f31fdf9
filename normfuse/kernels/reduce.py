"""Reductions along a row: within a lane, across a quad's lanes, and across the CTAs that share it.

A warp trades row values only with the same warp of its peer CTAs, so no warp waits for another in
its own CTA. Each exchange alternates between two buffers. That is enough: a peer cannot send
message `i + 2` before it has my `i + 1`, which I send only after reading its `i`.
"""

import operator
from collections.abc import Callable, Iterator, Sequence

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from normfuse.kernels.barrier import Barriers, wait_until
from normfuse.kernels.control import Variable, only_if
from normfuse.kernels.fragment import QUAD, Fragment, row_values

_QUADS = 8
_POLL_BATCH = 8


def lane_sums(fragments: Sequence[Fragment]) -> Fragment:
    """The sum of the elements that this lane holds of each row."""
    # Even and odd columns add up apart: four independent chains cover the adder's latency.
    chains: list[Float32] = []
    for fragment in fragments:
        for index in range(cute.size(fragment.shape)):
            if len(chains) < 4:
                chains.append(fragment[index])
            else:
                chains[index % 4] += fragment[index]
    return row_values(chains[0] + chains[1], chains[2] + chains[3])


def quad_reduce(
    values: Fragment, combine: Callable[[Float32, Float32], Float32] = operator.add
) -> Fragment:
    """Combine row values across the four lanes that share the rows. All four get the result."""
    rows = [values[0], values[1]]
    for distance in (1, 2):
        rows = [combine(row, cute.arch.shuffle_sync_bfly(row, distance)) for row in rows]
    return row_values(*rows)


def quad_broadcast(values: Fragment) -> Fragment:
    """The row values of the quad's first lane."""
    return row_values(_from_quad_lane(values[0], 0), _from_quad_lane(values[1], 0))


def _from_quad_lane(value: Float32, lane: int) -> Float32:
    return cute.arch.shuffle_sync(value, cute.arch.lane_idx() // QUAD * QUAD + lane)


def _flatten(values: Sequence[Fragment]) -> list[Float32]:
    return [value[row] for value in values for row in range(2)]


def _unflatten(words: Sequence[Float32]) -> list[Fragment]:
    return [row_values(words[i], words[i + 1]) for i in range(0, len(words), 2)]


class ClusterExchange:
    """Peers in one cluster write into each other's shared memory."""

    def __init__(
        self, smem: SmemAllocator, warps: int, peers: int, values: int, watchdog: bool
    ) -> None:
        self._peers = peers
        layout = cute.make_layout((2 * values, _QUADS, peers, 2 * warps))
        self._inbox = smem.allocate_tensor(Float32, layout, byte_alignment=16)
        self._arrived = Barriers(smem, "row exchange", 2 * warps, watchdog)
        self._arrived.initialize(lambda _: 1)

    def join(self, warp: Int32, peer: Int32, first_rank: Int32) -> None:
        """Take part as `warp` of `peer`, whose row is shared by the ranks from `first_rank` on."""
        self._warp, self._peer, self._first_rank = warp, peer, first_rank
        self._round = Variable(Int32(0))

    def gather(self, values: Sequence[Fragment]) -> Iterator[list[Fragment]]:
        """Every peer's `values`, in column order."""
        count = self._round.value
        self._round.value = count + 1
        buffer = 2 * self._warp + (count & 1)
        quad, lane = cute.arch.lane_idx() // QUAD, cute.arch.lane_idx() % QUAD
        # The instruction takes integers, and would convert a float instead of reinterpreting it.
        words = tuple(word.bitcast(Int32) for word in _flatten(values))

        cute.arch.sync_warp()
        self._arrived.expect(buffer, self._peers * _QUADS * 4 * len(words))
        slot = self._inbox[None, quad, self._peer, buffer].iterator
        for first in range(0, self._peers, QUAD):
            with only_if(first + QUAD <= self._peers or lane < self._peers - first):
                rank = self._first_rank + first + lane
                cute.arch.store_async_dsmem(slot, words, self._arrived[buffer], rank)
        self._arrived.wait(buffer, (count >> 1) & 1)

        for peer in range(self._peers):
            message = self._inbox[None, quad, peer, buffer].load()
            yield _unflatten([message[i] for i in range(len(words))])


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
        """Every peer's `values`, in column order."""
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
