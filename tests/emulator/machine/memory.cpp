// Loads and stores by threads, with checks of bounds and alignment.
#include "machine.h"

u8* Launch::global(u64 address, u64 size, u32 alignment) {
    require(address % alignment == 0, "a global address is misaligned");
    for (auto [start, end] : allocations)
        if (start <= address && address + size <= end) return reinterpret_cast<u8*>(address);
    throw std::runtime_error("a global address is outside every tensor");
}

Block& Block::owner_of(u32 address) {
    require(address >> RANK_SHIFT < cluster->blocks.size(), "a shared address is outside the cluster");
    Block& owner = cluster->blocks[address >> RANK_SHIFT];
    require(owner.live_warps, "a CTA's shared memory is used after its exit");
    return owner;
}

static u32 offset_of(u32 address) { return address % (1 << RANK_SHIFT) - SHARED_START; }

u8* Block::bytes(u32 address, u32 size) {
    require(u64(offset_of(address)) + size <= launch->shared_bytes, "a shared address is out of bounds");
    require(address % size == 0, "a shared address is misaligned");
    return &owner_of(address).shared[offset_of(address)];
}

u8* Block::written(u32 address, u32 size, int warp) {
    u8* found = bytes(address, size);
    owner_of(address).last_writes[offset_of(address) / GRANULE] = {++launch->time, warp};
    return found;
}

const u8* Block::read_asynchronously(u32 address, u32 size) {
    u8* found = bytes(address, size);
    auto [time, warp] = last_writes[offset_of(address) / GRANULE];
    require(warp < 0 || last_fences[warp] >= time, "TMA or WGMMA reads a store with no proxy fence");
    return found;
}

void CopyGroups::wait(size_t pending, bool only_reads) {
    for (size_t group = 0; group + pending < committed.size(); group++)
        for (auto& copy : committed[group]) {
            if (copy.read) std::exchange(copy.read, {})();
            if (!only_reads) copy.write();
        }
    while (!only_reads && committed.size() > pending) committed.pop_front();
}

enum class Space { Generic, Shared, Parameter };

static Space space_of(const Instruction& it) {
    bool is_shared = it.opcode.find(".shared") != it.opcode.npos;
    return is_shared ? Space::Shared : it.has("param") ? Space::Parameter : Space::Generic;
}

static u8* locate(Warp& warp, Space space, u64 address, u32 size, bool writes) {
    Block& block = *warp.block;
    if (space == Space::Parameter) return &block.launch->parameters.at(address);
    if (space == Space::Shared || address >= SHARED_WINDOW)
        return writes ? block.written(address, size, warp.index) : block.bytes(address, size);
    block.launch->time += writes;
    return block.launch->global(address, size, size);
}

static Behaviour load_or_store(const Instruction& it) {
    bool stores = it.is("st"), is_signed = it.words.back()[0] == 's';
    bool polls = !stores && (it.has("acquire") || it.has("relaxed") || it.has("volatile"));
    return [=, &it, space = space_of(it), size = it.type_bytes()](Warp& warp, Lanes lanes) {
        auto &values = it.operands[stores], &place = it.operands[!stores];
        FOR_EACH_LANE(l, lanes) {
            u8* bytes = locate(warp, space, warp.address(place, l), size * values.size(), stores);
            for (int index : values) {
                u64& value = warp[index][l];
                if (stores) std::memcpy(bytes, &value, size);
                else std::memcpy(&(value = is_signed && bytes[size - 1] >> 7 ? -1 : 0), bytes, size);
                bytes += size;
            }
        }
        return polls ? Flow::Yield : Flow::Next;
    };
}

static Behaviour atomic_sum(const Instruction& it) {
    return [&it, returns = it.is("atom"), size = it.type_bytes()](Warp& warp, Lanes lanes) {
        FOR_EACH_LANE(l, lanes) {
            u8* bytes = locate(warp, space_of(it), warp.address(it.operands[returns], l), size, true);
            u64 old = 0, term = warp[it.at(returns + 1)][l];
            std::memcpy(&old, bytes, size);
            u64 sum = it.has("f32") ? bits_of(as<float>(old) + as<float>(term)) : old + term;
            std::memcpy(bytes, &sum, size);
            if (returns) warp[it.at(0)][l] = old;
        }
        return Flow::Next;
    };
}

static Behaviour matrices(const Instruction& it) {
    return [&it, stores = it.is("stmatrix"), transposes = it.has("trans")](Warp& warp, Lanes) {
        auto &values = it.operands[stores], &place = it.operands[!stores];
        u16* rows[32];
        for (size_t l = 0; l < 8 * values.size(); l++)
            rows[l] = (u16*)locate(warp, Space::Shared, warp.address(place, l), GRANULE, stores);
        for (size_t m = 0; m < values.size(); m++)
            for (int l = 0; l < 32; l++)
                for (int half = 0; half < 2; half++) {
                    int row = l / 4, column = l % 4 * 2 + half;
                    u16& element = transposes ? rows[8 * m + column][row] : rows[8 * m + row][column];
                    u64& value = warp[values[m]][l];
                    if (stores) element = value >> 16 * half;
                    else value = half ? value | u32(element) << 16 : element;
                }
        return Flow::Next;
    };
}

static Behaviour asynchronous_load(const Instruction& it) {
    return [&it](Warp& warp, Lanes lanes) {
        FOR_EACH_LANE(l, lanes) {
            if (it.has("commit_group")) warp.copies[l].commit();
            else if (it.has("wait_group")) warp.copies[l].wait(warp[it.at(0)][l], false);
            else {
                u32 size = warp[it.at(2)][l], taken = warp[it.at(3)][l];
                if (it.has("unless")) taken = taken ? 0 : size;
                require(taken <= size, "cp.async takes more than it copies");
                u8* target = warp.block->written(warp.address(it.operands[0], l), size, warp.index);
                u64 address = warp.address(it.operands[1], l);
                // Like memcheck, it wants all of a piece inside the tensor, if any of it is taken.
                u8* source = taken ? warp.block->launch->global(address, size, size) : target;
                std::memset(target, POISON, size);
                auto land = [=] { std::memset(target, 0, size), std::memmove(target, source, taken); };
                warp.copies[l].open.push_back({{}, land});
            }
        }
        return Flow::Next;
    };
}

Behaviour memory_access(const Instruction& it) {
    if (it.is("ld") || it.is("st")) return it.has("local") ? Behaviour() : load_or_store(it);
    if ((it.is("atom") || it.is("red")) && it.has("add")) return atomic_sum(it);
    if (it.is("ldmatrix") || it.is("stmatrix")) return matrices(it);
    if (it.is("cp.async") && !it.has("mbarrier") && !it.has("wait_all")) return asynchronous_load(it);
    return {};
}
