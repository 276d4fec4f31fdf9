"""A cut is a part of what has grown that could be one kernel, lowered and with its outputs."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from normfuse.compiler.regions import aten
from normfuse.compiler.regions.aten import Writes, source_of
from normfuse.compiler.regions.excerpt import Excerpt
from normfuse.compiler.regions.growth import Growth, Member
from normfuse.compiler.regions.inputs import Inputs
from normfuse.extend.tracing.nodes import arguments_of, name_of
from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.extend.tracing.placement import same
from normfuse.extend.tracing.region import Kernel, Region, fuse

Members = Mapping[Node, Member]


class Cut(NamedTuple):
    growth: Growth
    members: Members
    outputs: dict[Node, list[Node]]
    """For each node that is replaced, these are the members that lie side by side in it."""
    region: Region
    inputs: list[Node]
    """The region's placeholders stand for these."""

    @property
    def kernel(self) -> Kernel:
        (kernel,) = self.region.kernels
        return kernel


def selections(growth: Growth) -> Iterator[Members]:
    """Yields all the members, and then fewer, for which registers or an exchange may suffice."""
    everything = growth.members
    for rounds in reversed(range(max(each.rounds for each in everything.values()) + 1)):
        members = {node: each for node, each in everything.items() if each.rounds <= rounds}
        yield members
        if any(each.sums_rows for each in members.values()):
            yield {node: each for node, each in members.items() if not each.sums_rows}


def outputs_of(growth: Growth, members: Members) -> dict[Node, list[Node]]:
    """What only rearranges or widens a value is left to its readers."""
    seed = growth.seed
    products = [product.node for product in seed.products]

    def passes_on(node: Node) -> bool:
        # The kernel stores a number for each row in fp32 anyway.
        widens = aten.is_widening(node) and not same(aten.value(node).numel(), seed.rows)
        is_copy = aten.is_view(node) or widens or name_of(node) == "clone"
        return is_copy and node not in products

    outputs: dict[Node, list[Node]] = {}
    for node in members:
        if any(user not in members for user in node.users):
            stored = aten.origin(node, passes_on)
            is_join = members[stored].is_join
            outputs[stored] = list(arguments_of(stored)["tensors"]) if is_join else [stored]
    if seed.packed and (outputs.keys() & set(products) or _is_read_whole(seed.packed, products)):
        outputs = {node: parts for node, parts in outputs.items() if node not in products}
        outputs[seed.packed] = products
    return outputs


def _is_read_whole(node: Node, halves: list[Node]) -> bool:
    users = (user for user in node.users if user not in halves)
    return any(not aten.is_view(user) or _is_read_whole(user, halves) for user in users)


def lower(growth: Growth, members: Members, writes: Writes) -> Cut:
    """Raises `Unfusable` if an output cannot be stored."""
    outputs, excerpt = outputs_of(growth, members), Excerpt(growth.seed)
    stored = [part for parts in outputs.values() for part in parts]
    if len(set(stored)) < len(stored):
        raise Unfusable("a value is needed both alone and beside another")
    if not all(map(aten.is_tensor, stored)):
        raise Unfusable(f"`{name_of(source_of(stored[0]))}` is needed whole")
    copied = [n for n, each in members.items() if n not in excerpt.copies and not each.is_join]
    read = {each for n in copied if not members[n].mask for each in n.all_input_nodes}
    starts = [node for node in read if node not in members and aten.is_tensor(node)]
    for node in Inputs(members, growth.seed.first.node, writes).drawn_in(sorted(starts)):
        excerpt.copy(node)
    for node in copied:
        if mask := members[node].mask:
            excerpt.copy_mask(node, mask)
        else:
            excerpt.copy(node)
    region = fuse(excerpt.graph, excerpt.products, [excerpt.copies[n] for n in stored], launch)
    kernel, *others = region.kernels
    if others or kernel.program.parts != len(growth.seed.products):
        raise Unfusable("its two products do not meet")
    return Cut(growth, members, outputs, region, excerpt.inputs)


def launch() -> list[Tensor]:
    """This marks the kernel among a region's steps."""
    raise AssertionError("a region was run without being spliced")
