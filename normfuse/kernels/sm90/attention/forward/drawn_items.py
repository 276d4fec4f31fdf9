"""For long keys, one warp draws the forward kernel's items by ticket, and tells the others."""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.sm90.attention.pipeline.channel import Channel
from normfuse.kernels.sm90.attention.scheduler.items import Item, item_count, make_item
from normfuse.kernels.sm90.attention.scheduler.plan import Entry, Place
from normfuse.kernels.sm90.attention.scheduler.tickets import tickets
from normfuse.kernels.sm90.attention.spec import AttentionSpec, neighbours
from normfuse.kernels.sm90.attention.tensors import Scalars

_NEIGHBOURS = 8


class DrawnItems:
    def __init__(
        self, spec: AttentionSpec, smem: SmemAllocator, scalars: Scalars[Int32], warps: int
    ) -> None:
        self._spec, self._scalars = spec, scalars
        length = len(Entry._fields) + len(Place._fields) + 1
        self._channel = Channel(smem, "items", length, 1, warps, spec.watchdog)

    def draw(self, plan: cute.Tensor) -> None:
        spec, end = self._spec, self._channel.end()
        for ticket in tickets(plan, self._scalars.batch):
            count = item_count(ticket.entry)
            rank, index = ticket.head_and_tile(count, neighbours(spec.team_size, _NEIGHBOURS))
            # Under a causal mask the last items take longest, so they go first.
            end.send(count - 1 - index, ticket.sequence, rank * spec.cta_heads, *ticket.entry)
            end.wait_for_room()  # A ticket that is drawn early is missed by an idle CTA.
        end.close()

    def __iter__(self) -> Iterator[Item]:
        for index, sequence, first_head, *entry in self._channel.end().receive():
            place = Place(sequence, first_head)
            yield make_item(self._spec, self._scalars, Entry(*entry), place, index)
