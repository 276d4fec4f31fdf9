// Barriers, fences, and exchanges within a warp.
#include "machine.h"

struct MemoryBarrier {
    static constexpr u32 INITIALISED = 0x2A5;
    u64 mark : 11, phase : 1, expected : 14, pending : 14;
    int64_t bytes_awaited : 24;
};

static MemoryBarrier& barrier_at(Block& block, u32 address) {
    auto& barrier = *reinterpret_cast<MemoryBarrier*>(block.bytes(address, 8));
    require(barrier.mark == barrier.INITIALISED, "an mbarrier is not initialised");
    return barrier;
}

void Block::change_barrier(u32 address, int arrivals, int bytes_awaited) {
    auto& barrier = barrier_at(*this, address);
    require(int(barrier.pending) >= arrivals, "an mbarrier has too many arrivals in one phase");
    barrier.pending -= arrivals, barrier.bytes_awaited += bytes_awaited, launch->time++;
    if (!barrier.pending && !barrier.bytes_awaited) barrier.phase ^= 1, barrier.pending = barrier.expected;
}

static Behaviour memory_barrier(const Instruction& it) {
    if (it.has("init")) return [&it](Warp& warp, Lanes lanes) {
        FOR_EACH_LANE(l, lanes) {
            u32 count = warp[it.at(1)][l];
            u8* place = warp.block->written(warp.address(it.operands[0], l), 8, warp.index);
            new (place) MemoryBarrier{MemoryBarrier::INITIALISED, 0, count, count, 0};
        }
        return Flow::Next;
    };
    if (it.has("arrive")) return [&it, expects = it.has("expect_tx")](Warp& warp, Lanes lanes) {
        FOR_EACH_LANE(l, lanes) {
            u32 number = it.operands.size() > 2 ? warp[it.at(2)][l] : 1;
            u32 address = warp.address(it.operands[1], l);
            warp.block->change_barrier(address, expects ? 1 : number, expects ? number : 0);
        }
        return Flow::Next;
    };
    if (it.has("parity")) return [&it](Warp& warp, Lanes lanes) {
        bool all_pass = true;
        FOR_EACH_LANE(l, lanes) {
            auto& barrier = barrier_at(*warp.block, warp.address(it.operands[1], l));
            all_pass &= warp[it.at(0)][l] = barrier.phase != (warp[it.at(2)][l] & 1);
        }
        return all_pass ? Flow::Next : Flow::Yield;
    };
    return {};
}

static void arrive(Warp& warp, Barrier& barrier) { barrier.arrived++, warp.block->launch->time++; }

// Warps that have left no longer count, so each waiting one checks whether it is complete.
static bool has_passed(Barrier& barrier, u32 generation, u32 warps) {
    if (barrier.arrived >= warps) barrier.arrived -= warps, barrier.generation++;
    return barrier.generation != generation;
}

static Behaviour named_barrier(const Instruction& it) {
    return [&it, waits = it.has("sync")](Warp& warp, Lanes) {
        Barrier& barrier = warp.block->barriers.at(u32(warp[it.at(0)][0]));
        u32 warps = it.operands.size() > 1 ? u32(warp[it.at(1)][0]) / 32 : warp.block->live_warps;
        if (warp.awaited_generation < 0) warp.awaited_generation = barrier.generation, arrive(warp, barrier);
        if (!has_passed(barrier, warp.awaited_generation, warps) && waits) return Flow::Retry;
        warp.awaited_generation = -1;
        return Flow::Next;
    };
}

static Behaviour cluster_barrier(const Instruction& it) {
    return [waits = it.has("wait")](Warp& warp, Lanes) {
        Cluster& cluster = *warp.block->cluster;
        if (!waits) warp.cluster_generation = cluster.barrier.generation, arrive(warp, cluster.barrier);
        bool passed = has_passed(cluster.barrier, warp.cluster_generation, cluster.live_warps);
        return passed || !waits ? Flow::Next : Flow::Retry;
    };
}

static Behaviour shuffle(const Instruction& it) {
    if (!it.has("bfly") && !it.has("idx")) return {};
    return [&it, is_butterfly = it.has("bfly")](Warp& warp, Lanes lanes) {
        Register values = warp[it.at(1)];
        FOR_EACH_LANE(l, lanes) {
            require(u32(warp[it.at(3)][l]) == 31, "a shuffle in segments is not emulated");
            warp[it.at(0)][l] = values[(warp[it.at(2)][l] ^ (is_butterfly ? l : 0)) % 32];
        }
        return Flow::Next;
    };
}

static Behaviour vote(const Instruction& it) {
    return [&it](Warp& warp, Lanes lanes) {
        Lanes ayes = 0;
        FOR_EACH_LANE(l, lanes) ayes |= (warp[it.at(1)][l] & 1) << l;
        warp[it.at(0)].fill(it.has("all") ? ayes == lanes : it.has("any") ? ayes != 0 : ayes);
        return Flow::Next;
    };
}

Behaviour synchronization(const Instruction& it) {
    if (it.is("fence.proxy")) return [](Warp& warp, Lanes) {
        warp.block->last_fences[warp.index] = warp.block->launch->time;
        return Flow::Next;
    };
    for (auto start : {"bar.warp", "fence", "membar", "setmaxnreg", "griddepcontrol", "nanosleep", "prefetch"})
        if (it.is(start)) return [](Warp&, Lanes) { return Flow::Next; };
    if (it.is("elect")) return [&it](Warp& warp, Lanes lanes) {
        FOR_EACH_LANE(l, lanes) warp[it.operands[0][1]][l] = l == std::countr_zero(lanes);
        return Flow::Next;
    };
    if (it.is("mbarrier")) return memory_barrier(it);
    if (it.is("barrier.cluster")) return cluster_barrier(it);
    if (it.is("bar") || it.is("barrier")) return named_barrier(it);
    if (it.is("shfl")) return shuffle(it);
    return it.is("vote") ? vote(it) : Behaviour();
}
