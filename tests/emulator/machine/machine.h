// The state of an emulated GPU. Warps take turns at random, and asynchronous work finishes late.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using Lanes = u32;
using Register = std::array<u64, 32>;
using Operand = std::vector<int>;
using Deferred = std::function<void()>;

constexpr u32 SHARED_START = 1024, RANK_SHIFT = 24, GRANULE = 16, PARAMETER_BYTES = 256;
constexpr u64 SHARED_WINDOW = 0x7ull << 60;
constexpr u8 POISON = 0xFF;  // It is a NaN in every format.

#define FOR_EACH_LANE(lane, lanes) \
    for (u32 rest = (lanes), lane; rest && (lane = std::countr_zero(rest), true); rest &= rest - 1)

inline void require(bool holds, const char* otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
}

struct Warp;
enum class Flow { Next, Yield, Retry };
using Behaviour = std::function<Flow(Warp&, Lanes)>;

struct Instruction {
    std::string opcode;
    std::vector<std::string> words;
    int guard, is_negated;
    std::vector<Operand> operands;
    enum { Plain, Converging, Branch, Exit } kind = Plain;
    Behaviour run;

    bool is(const char* start) const { return (opcode + ".").starts_with(std::string(start) + "."); }
    bool has(const char* word) const { return std::count(words.begin(), words.end(), word); }
    int at(size_t operand) const { return operands[std::min(operand, operands.size() - 1)][0]; }
    u32 type_bytes() const { return std::stoi(words.back().substr(1 + (words.back()[1] == 'f'))) / 8; }
};

struct Program {
    int register_count;
    std::vector<u32> parameter_sizes;
    std::vector<std::pair<int, std::string>> presets;
    std::vector<Instruction> instructions;
};

// A thread's asynchronous copies, which finish only when it waits for them.
struct CopyGroups {
    struct Copy { Deferred read, write; };
    std::vector<Copy> open;
    std::deque<std::vector<Copy>> committed;

    void commit() { committed.push_back(std::exchange(open, {})); }
    void wait(size_t pending, bool only_reads);
};

struct Barrier { u32 arrived = 0, generation = 0; };
struct Launch;
struct Cluster;

struct Block {
    struct Write { u64 time = 0; int warp = -1; };  // An asynchronous one has no warp.
    Launch* launch;
    Cluster* cluster;
    u32 rank, live_warps;
    std::vector<u8> shared;
    std::vector<Write> last_writes;
    std::vector<u64> last_fences;
    std::array<Barrier, 16> barriers;

    Block& owner_of(u32 address);
    u8* bytes(u32 address, u32 size);
    u8* written(u32 address, u32 size, int warp);
    const u8* read_asynchronously(u32 address, u32 size);
    void change_barrier(u32 address, int arrivals, int bytes_awaited);
};

struct Warp {
    struct Strand { u32 next; Lanes lanes; };
    struct Product { u64 time; std::vector<u32> granules; };
    Block* block;
    u32 index, sloth = 0;
    Lanes alive;
    std::vector<Register> registers;
    std::vector<Strand> strands;
    int64_t awaited_generation = -1, cluster_generation = 0;
    std::array<CopyGroups, 32> copies, bulk_copies;
    std::deque<std::vector<Product>> products = {{}};

    Register& operator[](int index) { return registers[index]; }
    u64 address(const Operand& at, int lane) { return registers[at[0]][lane] + registers[at[1]][lane]; }
};

struct Cluster {
    std::deque<Block> blocks;
    std::deque<Warp> warps;
    Barrier barrier;
    u32 live_warps;
};

struct Launch {
    std::array<u32, 3> grid, block;
    u32 cluster_size, shared_bytes, resident_clusters;
    std::vector<u8> parameters;
    std::vector<std::pair<u64, u64>> allocations;
    std::vector<Deferred> in_flight;
    std::mt19937 random;
    u64 time = 1;  // It counts effects that another warp could see.

    u8* global(u64 address, u64 size, u32 alignment);
};

template <class T> inline T as(u64 bits) {
    if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(u32(bits));
    else if constexpr (std::is_same_v<T, bool>) return bits & 1;
    else return T(bits);
}
template <class T> inline u64 bits_of(T value) {
    if constexpr (std::is_same_v<T, float>) return std::bit_cast<u32>(value);
    else return u64(value);
}
inline float widen(u16 bits, bool is_bf16) {
    return is_bf16 ? as<float>(u32(bits) << 16) : float(std::bit_cast<_Float16>(bits));
}
inline u16 narrow(float value, bool is_bf16) {
    u32 bits = bits_of(value);
    if (!is_bf16) return std::bit_cast<u16>(_Float16(value));
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
inline float widen_fp8(u8 bits, bool is_e5m2) {
    if (is_e5m2) return widen(bits << 8, false);
    // As fp16, its exponent's bias is 8 too large.
    return (bits & 0x7F) == 0x7F ? as<float>(0x7FFFFFFFu) : 256 * widen((bits & 0x80) << 8 | (bits & 0x7F) << 7, false);
}
inline u32 swizzled(u32 address, u32 span) { return address ^ (address >> 7 & (span / 16 - 1)) << 4; }

// Each returns nothing for an instruction that is not of its kind.
Behaviour arithmetic(const Instruction&), memory_access(const Instruction&);
Behaviour synchronization(const Instruction&), bulk_copy(const Instruction&);
Behaviour matrix_product(const Instruction&);

Program read_program(const char* listing);
void run(const Program&, Launch&);
