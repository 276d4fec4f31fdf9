"""A role follows a ring of slots by counting those that it has passed."""

from cutlass import Int32, Uint32

from normfuse.kernels.common.control import Variable


class PipelineState:
    """This is one role's position in a ring."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count, self.count = slot_count, Variable(Int32(0))

    def slot(self, back: int = 0) -> Int32:
        return Int32(Uint32(self.count.value - back) % self._slot_count)

    def phase(self) -> Int32:
        return Int32(Uint32(self.count.value) // self._slot_count) & 1

    def zero(self) -> Int32:
        """What depends on it stays inside the ring's loop, and so holds no registers across it."""
        return Int32(Uint32(self.count.value) >> 31)

    def advance(self) -> None:
        self.count.value += 1
