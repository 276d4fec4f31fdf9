// Runs a launch: as many clusters as fit at once, their warps in turns of random length.
#include <list>
#include <map>

#include "machine.h"

constexpr int MOST_IDLE_ROUNDS = 3000;

static void preset(Warp& warp, const Program& program, u32 block_index) {
    Launch& launch = *warp.block->launch;
    auto along = [](const std::array<u32, 3>& shape, u32 index, char axis) {
        for (int d = 0; d < axis - 'x'; d++) index /= shape[d];
        return index % shape[axis - 'x'];
    };
    for (auto& [index, name] : program.presets) {
        Register& value = warp[index];
        char axis = name.back();
        if (isdigit(name[0])) value.fill(std::stoull(name));
        else if (name == "%shared_base") value.fill(SHARED_START | warp.block->rank << RANK_SHIFT);
        else if (name == "%cluster_ctarank") value.fill(warp.block->rank);
        else if (name.starts_with("%ctaid.")) value.fill(along(launch.grid, block_index, axis));
        else if (name.starts_with("%nctaid.")) value.fill(launch.grid[axis - 'x']);
        else if (name.starts_with("%ntid.")) value.fill(launch.block[axis - 'x']);
        else if (name == "%laneid") for (u32 l = 0; l < 32; l++) value[l] = l;
        else if (name.starts_with("%tid."))
            for (u32 l = 0; l < 32; l++) value[l] = along(launch.block, 32 * warp.index + l, axis);
        else throw std::runtime_error(name + " is not emulated");
    }
}

static void start(Cluster& cluster, u32 index, const Program& program, Launch& launch) {
    u32 threads = launch.block[0] * launch.block[1] * launch.block[2], warps = (threads + 31) / 32;
    Register unknown;
    unknown.fill(~0ull);
    cluster.live_warps = warps * launch.cluster_size;
    for (u32 rank = 0; rank < launch.cluster_size; rank++) {
        Block& block = cluster.blocks.emplace_back(Block{&launch, &cluster, rank, warps});
        block.shared.assign(launch.shared_bytes, POISON);
        block.last_writes.resize(launch.shared_bytes / GRANULE + 1), block.last_fences.resize(warps);
        for (u32 w = 0; w < warps; w++) {
            Warp& warp = cluster.warps.emplace_back();
            warp.block = &block, warp.index = w, warp.alive = ~0u >> (32 - std::min(32u, threads - 32 * w));
            warp.registers.assign(program.register_count, unknown), warp.strands = {{0, warp.alive}};
            preset(warp, program, index * launch.cluster_size + rank);
        }
    }
}

static void retire(Warp& warp) {
    Block& block = *warp.block;
    block.launch->time++, block.cluster->live_warps--;
    if (--block.live_warps) return;
    for (Warp& each : block.cluster->warps)  // A store that has yet to read its tile fails here.
        if (each.block == &block)
            for (auto& groups : each.bulk_copies) groups.commit(), groups.wait(0, false);
}

// Lanes that branched apart are *strands*. They join again where they meet.
static void join(std::vector<Warp::Strand>& strands) {
    std::erase_if(strands, [](auto& strand) { return !strand.lanes; });
    std::sort(strands.begin(), strands.end(), [](auto& a, auto& b) { return a.next < b.next; });
    for (size_t i = strands.size(); i-- > 1;)
        if (strands[i].next == strands[i - 1].next)
            strands[i - 1].lanes |= strands[i].lanes, strands.erase(strands.begin() + i);
}

static Flow step(Warp& warp, Warp::Strand& strand, const Instruction& it) {
    Lanes lanes = strand.lanes;
    if (it.kind == Instruction::Converging && lanes != warp.alive) return Flow::Retry;
    if (it.guard >= 0) {
        Lanes ayes = 0;
        for (int l = 0; l < 32; l++) ayes |= u32(warp[it.guard][l] & 1) << l;
        lanes &= it.is_negated ? ~ayes : ayes;
    }
    if (it.kind == Instruction::Branch || it.kind == Instruction::Exit) {
        strand.lanes &= ~lanes, strand.next++;
        if (it.kind == Instruction::Exit) warp.alive &= ~lanes;
        else warp.strands.push_back({u32(it.at(0)), lanes});
        join(warp.strands);
        return Flow::Next;
    }
    Flow flow = lanes ? it.run(warp, lanes) : Flow::Next;
    strand.next += flow != Flow::Retry;
    if (warp.strands.size() > 1) join(warp.strands);
    return flow;
}

static std::string where(const Warp& warp, const Program& program, u32 next) {
    return "rank " + std::to_string(warp.block->rank) + ", warp " + std::to_string(warp.index) +
           " at instruction " + std::to_string(next) + ", " + program.instructions[next].opcode;
}

static void take_turn(Warp& warp, const Program& program, u32 steps) {
    for (Lanes resting = 0; steps--;) {
        auto strand = std::find_if(warp.strands.begin(), warp.strands.end(),
                                   [&](auto& each) { return each.lanes & ~resting; });
        if (strand == warp.strands.end()) break;
        auto [next, lanes] = *strand;
        try {
            if (step(warp, *strand, program.instructions[next]) != Flow::Next) resting |= lanes;
        } catch (const std::exception& error) {
            throw std::runtime_error(error.what() + (": " + where(warp, program, next)));
        }
    }
    if (!warp.alive) retire(warp);
}

static std::string stalls(const std::list<Cluster>& resident, const Program& program) {
    std::map<u32, std::string> places;
    for (auto& cluster : resident)
        for (auto& warp : cluster.warps)
            for (auto& strand : warp.strands) places.emplace(strand.next, where(warp, program, strand.next));
    std::string text = "the kernel stalled";
    for (auto& [_, place] : places) text += "\n  " + place;
    return text;
}

static void land_some(Launch& launch, bool all) {
    for (auto& land : std::exchange(launch.in_flight, {}))
        if (all || launch.random() % 4 == 0) land();
        else launch.in_flight.push_back(std::move(land));
}

void run(const Program& program, Launch& launch) {
    u32 clusters = launch.grid[0] * launch.grid[1] * launch.grid[2] / launch.cluster_size, started = 0;
    std::list<Cluster> resident;
    for (int idle = 0; started < clusters || !resident.empty();) {
        while (started < clusters && resident.size() < launch.resident_clusters)
            start(resident.emplace_back(), started++, program, launch);
        u64 before = launch.time;
        for (Cluster& cluster : resident)
            for (Warp& warp : cluster.warps) {
                if (launch.random() % 64 == 0) warp.sloth = launch.random() % 2 * (launch.random() % 32);
                if (warp.alive && launch.random() % (1 + warp.sloth) == 0)
                    take_turn(warp, program, 1 + launch.random() % 600);
            }
        auto is_done = [](auto& cluster) { return !cluster.live_warps; };
        land_some(launch, std::any_of(resident.begin(), resident.end(), is_done));
        resident.remove_if(is_done);
        idle = launch.time == before ? idle + 1 : 0;
        if (idle > MOST_IDLE_ROUNDS) throw std::runtime_error(stalls(resident, program));
    }
}
