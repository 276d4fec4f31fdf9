// TMA, and stores to a peer's shared memory.
#include "machine.h"

// One box of a tensor, from the descriptor as the DSL's launcher encodes it.
class Box {
    u64 base;
    std::array<u64, 5> strides;
    std::array<int64_t, 5> extents, corner{};
    std::array<u32, 5> sizes;
    u32 span, slot, rank;

public:
    u32 element_bytes, count = 1;
    bool is_fp32;

    Box(Warp& warp, int lane, const Operand& place, u32 slot, bool stores) : slot(slot) {
        u32 words[16];
        std::memcpy(words, &warp.block->launch->parameters.at(warp.address(place, lane)), sizeof words);
        base = words[0] | u64(words[1]) << 32, rank = (words[2] >> 4 & 7) + 1;
        u32 type = words[2] >> 7 & 15;
        is_fp32 = type == 7, span = 16 << (words[2] >> 13 & 3);
        strides[0] = element_bytes = type == 0 ? 1 : type == 1 || type == 6 || type == 10 ? 2 : 4;
        require(rank == place.size() - 2, "TMA has the wrong number of coordinates");
        for (u32 d = 0; d < rank; d++) {
            if (d) strides[d] = (words[2 + d] | u64(words[7] >> 4 * (d - 1) & 15) << 32) * 16;
            extents[d] = words[8 + d] + 1ll, corner[d] = int32_t(warp[place[2 + d]][lane]);
            count *= sizes[d] = reinterpret_cast<u8*>(words)[55 + d] + 1;
            require(!stores || corner[d] >= 0, "TMA stores from a negative coordinate");
        }
        require(slot % 128 == 0 && corner[0] * element_bytes % 16 == 0, "a TMA box is misaligned");
        require(span == 16 || span == sizes[0] * element_bytes, "a TMA box is not as wide as its swizzle");
    }

    u32 bytes() const { return count * element_bytes; }

    // Visits each granule with its shared address, its global one, and how much is in bounds.
    void for_each(auto visit) const {
        for (u32 offset = 0; offset < bytes(); offset += GRANULE) {
            u64 address = base;
            int64_t inside = GRANULE;
            for (u32 d = 0, rest = offset / element_bytes; d < rank; rest /= sizes[d++]) {
                int64_t index = corner[d] + rest % sizes[d];
                if (index < 0 || index >= extents[d]) inside = 0;
                else if (!d) inside = std::min<int64_t>(inside, (extents[d] - index) * element_bytes);
                address += index * strides[d];
            }
            visit(swizzled(slot + offset, span), address, inside);
        }
    }
};

static void load(Block& block, const Box& box, u32 barrier) {
    auto data = std::make_shared<std::vector<u8>>();
    box.for_each([&](u32 shared, u64 global, u32 inside) {
        std::memset(block.written(shared, GRANULE, -1), POISON, GRANULE);
        data->resize(data->size() + GRANULE);
        if (inside) std::memcpy(&data->end()[-16], block.launch->global(global, inside, GRANULE), inside);
    });
    block.launch->in_flight.push_back([=, &block] {
        const u8* next = data->data();
        box.for_each([&](u32 shared, u64, u32) {
            std::memcpy(block.written(shared, GRANULE, -1), std::exchange(next, next + GRANULE), GRANULE);
        });
        block.change_barrier(barrier, 0, -box.bytes());
    });
}

static Behaviour loads(const Instruction& it) {
    return [&it, is_multicast = it.has("multicast::cluster")](Warp& warp, Lanes lanes) {
        FOR_EACH_LANE(l, lanes) {
            u32 slot = warp.address(it.operands[0], l), barrier = warp.address(it.operands[2], l);
            FOR_EACH_LANE(rank, is_multicast ? u16(warp[it.at(3)][l]) : 1 << (slot >> RANK_SHIFT)) {
                auto there = [&](u32 address) { return address % (1 << RANK_SHIFT) | rank << RANK_SHIFT; };
                load(*warp.block, Box(warp, l, it.operands[1], there(slot), false), there(barrier));
            }
        }
        return Flow::Next;
    };
}

static CopyGroups::Copy store(Block& block, const Box& box, bool adds) {
    require(!adds || box.is_fp32, "only sums in fp32 are emulated");
    auto data = std::make_shared<std::vector<float>>();
    box.for_each([&](u32 shared, u64, u32) {
        auto* granule = (const float*)block.read_asynchronously(shared, GRANULE);
        data->insert(data->end(), granule, granule + 4);
    });
    auto each = [=](auto visit) {
        float* next = data->data();
        box.for_each([&](u32 shared, u64 global, u32 inside) { visit(shared, global, inside, next), next += 4; });
    };
    auto read = [=, &block] {
        each([&](u32 shared, u64, u32 inside, float* held) {
            require(!std::memcmp(block.bytes(shared, GRANULE), held, inside), "a TMA store's tile changed");
        });
    };
    auto write = [=, launch = block.launch] {
        launch->time++;
        each([&](u32, u64 global, u32 inside, float* held) {
            if (!inside) return;
            auto* target = (float*)launch->global(global, inside, GRANULE);
            for (u32 i = 0; adds && i < inside / 4; i++) held[i] += target[i];
            std::memcpy(target, held, inside);
        });
    };
    return {read, write};
}

static Behaviour stores(const Instruction& it) {
    return [&it](Warp& warp, Lanes lanes) {
        FOR_EACH_LANE(l, lanes) {
            CopyGroups& groups = warp.bulk_copies[l];
            if (it.words[3] == "commit_group") groups.commit();
            else if (it.words[3] == "wait_group") groups.wait(warp[it.at(0)][l], it.words.size() > 4);
            else {
                Box box(warp, l, it.operands[0], warp.address(it.operands[1], l), true);
                groups.open.push_back(store(*warp.block, box, it.has("add")));
            }
        }
        return Flow::Next;
    };
}

static Behaviour stores_to_a_peer(const Instruction& it) {
    return [&it](Warp& warp, Lanes lanes) {
        FOR_EACH_LANE(l, lanes) {
            u32 target = warp.address(it.operands[0], l), barrier = warp.address(it.operands[2], l);
            require(target >> RANK_SHIFT == barrier >> RANK_SHIFT, "st.async's barrier is in another CTA");
            std::vector<u32> words;
            for (int index : it.operands[1]) words.push_back(warp[index][l]);
            warp.block->launch->in_flight.push_back([=, &block = *warp.block, size = 4 * words.size()] {
                std::memcpy(block.written(target, size, -1), words.data(), size);
                block.change_barrier(barrier, 0, -size);
            });
        }
        return Flow::Next;
    };
}

Behaviour bulk_copy(const Instruction& it) {
    if (it.is("st.async") && it.type_bytes() == 4) return stores_to_a_peer(it);
    if (!it.has("bulk")) return {};
    if (it.has("prefetch")) return [](Warp&, Lanes) { return Flow::Next; };
    if (it.has("tensor") && !it.has("bulk_group")) return loads(it);
    return it.has("tensor") || it.words[3].ends_with("_group") ? stores(it) : Behaviour();
}
