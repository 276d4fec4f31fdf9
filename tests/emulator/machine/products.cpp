// The tensor cores' products. Each warp computes its own 16 rows.
#include "machine.h"

template <int WIDTH> using Matrix = float[32][WIDTH];

// It is an operand's type, such as "bf16" or "e4m3".
struct Format {
    bool is_fp8, has_wide_range;
    Format(const std::string& name) : is_fp8(name[0] == 'e'), has_wide_range(name == "bf16" || name == "e5m2") {}
    u32 per_granule() const { return is_fp8 ? 16 : 8; }
    float element(const void* granule, int index) const {
        return is_fp8 ? widen_fp8(((const u8*)granule)[index], has_wide_range)
                      : widen(((const u16*)granule)[index], has_wide_range);
    }
};

static void read_left(Warp& warp, const Operand& registers, bool is_bf16, Matrix<16>& by_k) {
    for (int i = 0; i < 4; i++)
        for (int l = 0; l < 32; l++)
            for (int half = 0; half < 2; half++)
                by_k[i / 2 * 8 + l % 4 * 2 + half][i % 2 * 8 + l / 4] =
                    widen(warp[registers[i]][l] >> 16 * half, is_bf16);
}

template <int WIDTH>
static void read_shared(Warp& warp, u64 descriptor, bool is_transposed, Format format, u32 first,
                        u32 count, Matrix<WIDTH>& by_k) {
    auto field = [&](int shift) { return u32(descriptor >> shift & 0x3FFF) * 16; };
    u32 start = field(0) | warp.block->rank << RANK_SHIFT, leading = field(16), stride = field(32);
    u32 span = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
    if (span == 16 && is_transposed) std::swap(leading, stride);
    for (u32 granule = 0; granule < 2 * count; granule++) {
        u32 k = is_transposed ? granule % 16 : granule % 2 * format.per_granule();
        u32 n = first + (is_transposed ? granule / 16 * 8 : granule / 2);
        u32 offset = is_transposed ? 2 * n % span + 2 * n / span * leading + k % 8 * span + k / 8 * stride
                                   : n / 8 * stride + n % 8 * span + granule % 2 * (span == 16 ? leading : 16);
        u32 address = swizzled(start + offset, span);
        auto* values = warp.block->read_asynchronously(address, GRANULE);
        warp.products.back().back().granules.push_back((address % (1 << RANK_SHIFT) - SHARED_START) / GRANULE);
        for (u32 i = 0; i < format.per_granule(); i++)
            (is_transposed ? by_k[k][n - first + i] : by_k[k + i][n - first]) = format.element(values, i);
    }
}

template <int WIDTH>
static void multiply(Warp& warp, const Matrix<16>& left, const Matrix<WIDTH>& right,
                     const Operand& targets, const Operand* addends, bool is_fp8 = false) {
    // A rough model of FP8's short accumulator, which keeps 13 bits of the mantissa.
    u32 kept = is_fp8 ? ~0u << 10 : ~0u;
    for (int row = 0; row < 16; row++) {
        float sums[WIDTH] = {};
        for (int k = 0; k < (is_fp8 ? 32 : 16); k++)
            for (size_t n = 0; n < 2 * targets.size(); n++) sums[n] += left[k][row] * right[k][n];
        for (size_t n = 0; n < 2 * targets.size(); n++) {
            int i = n / 8 * 4 + row / 8 * 2 + n % 2, l = row % 8 * 4 + n % 8 / 2;
            warp[targets[i]][l] = kept & bits_of(sums[n] + (addends ? as<float>(warp[(*addends)[i]][l]) : 0));
        }
    }
}

static Behaviour of_a_warpgroup(const Instruction& it) {
    return [&it, a = Format(it.words.end()[-2]), b = Format(it.words.back())](Warp& warp, Lanes) {
        auto scalar = [&](int operand) { return warp[it.at(operand)][0]; };
        auto& targets = it.operands[0];
        require(scalar(4) == 1 && scalar(5) == 1, "a negated operand is not emulated");
        for (int l = 1; l < 32; l++) require(warp[it.at(2)][l] == scalar(2), "a descriptor is not uniform");
        warp.products.back().push_back({warp.block->launch->time});
        Matrix<16> left;
        Matrix<256> right;
        if (it.operands[1].size() > 1) read_left(warp, it.operands[1], a.has_wide_range, left);
        else read_shared(warp, scalar(1), !a.is_fp8 && scalar(6), a, warp.index % 4 * 16, 16, left);
        read_shared(warp, scalar(2), !b.is_fp8 && scalar(7), b, 0, 2 * targets.size(), right);
        multiply(warp, left, right, targets, scalar(3) & 1 ? &targets : nullptr, a.is_fp8);
        return Flow::Next;
    };
}

static Behaviour of_a_warp(const Instruction& it) {
    return [&it, is_bf16 = it.has("bf16")](Warp& warp, Lanes) {
        Matrix<16> left;
        Matrix<8> right;
        read_left(warp, it.operands[1], is_bf16, left);
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 8; n++)
                right[k][n] = widen(warp[it.operands[2][k / 8]][n * 4 + k % 8 / 2] >> k % 2 * 16, is_bf16);
        multiply(warp, left, right, it.operands[0], &it.operands[3]);
        return Flow::Next;
    };
}

Behaviour matrix_product(const Instruction& it) {
    if (it.is("mma") && it.has("m16n8k16") && it.has("f32")) return of_a_warp(it);
    if (it.is("wgmma.mma_async") && (it.words.back().ends_with("f16") || it.has("e4m3"))) return of_a_warpgroup(it);
    if (it.is("wgmma.fence")) return [](Warp&, Lanes) { return Flow::Next; };
    if (it.is("wgmma.commit_group")) return [](Warp& warp, Lanes) { return warp.products.emplace_back(), Flow::Next; };
    if (it.is("wgmma.wait_group")) return [&it](Warp& warp, Lanes) {
        if (warp.block->launch->random() % 2) return Flow::Retry;
        for (; warp.products.size() > warp[it.at(0)][0] + 1; warp.products.pop_front())
            for (auto& [time, granules] : warp.products.front())
                for (u32 granule : granules)
                    require(warp.block->last_writes[granule].time <= time, "a WGMMA's tile changed in flight");
        return Flow::Next;
    };
    return {};
}
