// Instructions that stay within a thread's registers.
#include <cmath>

#include "machine.h"

template <class T, class Function> static Behaviour each_lane(const Instruction& it, Function f) {
    return [f, d = it.at(0), a = it.at(1), b = it.at(2), c = it.at(3)](Warp& warp, Lanes lanes) {
        Register results, &target = warp[d];
        const Register &x = warp[a], &y = warp[b], &z = warp[c];
        for (int l = 0; l < 32; l++) results[l] = bits_of(f(as<T>(x[l]), as<T>(y[l]), z[l], y[l]));
        if (!~lanes) target = results;
        else FOR_EACH_LANE(l, lanes) target[l] = results[l];
        return Flow::Next;
    };
}

// `a` and `b` have the instruction's type. `c` and `raw_b` are bits.
#define DEFINE(condition, value) \
    if (condition) return each_lane<T>(it, [=](T a, T b, u64 c, u64 raw_b) { return value; })

template <class T, class Value = std::identity>
static Behaviour comparison(const Instruction& it, Value of = {}) {
    auto test = it.words[1];
    if (it.operands.size() != 3 || it.operands[0].size() != 1) return {};
    if (test == "nan" || test == "num") test = test == "nan" ? "..u" : "all";
    bool is_unordered = test.size() == 3 && test[2] == 'u';
    auto among = [&](std::string tests) { return tests.find(test.substr(0, 2)) != tests.npos; };
    bool less = among("lt le lo ls ne al"), same = among("eq le ls ge hs al");
    bool more = among("gt ge hi hs ne al");
    DEFINE(true, of(a) < of(b) ? less : of(a) == of(b) ? same : of(a) > of(b) ? more : is_unordered);
}

template <class T> static Behaviour integer(const Instruction& it) {
    using Unsigned = std::make_unsigned_t<T>;
    using Wide = std::conditional_t<sizeof(T) == 8, __int128, int64_t>;
    constexpr u32 BITS = 8 * sizeof(T);
    if (it.is("setp")) return comparison<T>(it);
    DEFINE(it.is("add") && it.words.size() == 2, u64(a) + b);
    DEFINE(it.is("sub") && it.words.size() == 2, u64(a) - b);
    DEFINE(it.is("mul.lo") || it.is("mul.wide"), u64(a) * b);
    DEFINE(it.is("mad.lo") || it.is("mad.wide"), u64(a) * b + c);
    DEFINE(it.is("mul.hi"), T(Wide(a) * b >> BITS));
    DEFINE(it.is("div"), b ? T(__int128(a) / b) : T(-1));
    DEFINE(it.is("rem"), b ? T(__int128(a) % b) : a);
    DEFINE(it.is("min"), std::min(a, b));
    DEFINE(it.is("max"), std::max(a, b));
    DEFINE(it.is("neg"), -u64(a));
    DEFINE(it.is("abs"), a < 0 ? -u64(a) : a);
    DEFINE(it.is("shl"), u32(raw_b) < BITS ? u64(a) << u32(raw_b) : 0);
    DEFINE(it.is("shr"), T(u32(raw_b) < BITS ? a >> u32(raw_b) : -T(a < 0)));
    DEFINE(it.is("popc"), std::popcount(Unsigned(a)));
    DEFINE(it.is("clz"), std::countl_zero(Unsigned(a)));
    DEFINE(it.is("bfe"), T(T(u64(a) << (BITS - u8(b) - u8(c))) >> (BITS - u8(c))));
    return {};
}

static Behaviour insertion(const Instruction& it) {
    return [&it](Warp& warp, Lanes lanes) {
        FOR_EACH_LANE(l, lanes) {
            auto operand = [&](int index) { return warp[it.at(index)][l]; };
            u64 field = ((1ull << u8(operand(4))) - 1) << u8(operand(3));
            warp[it.at(0)][l] = (operand(1) << u8(operand(3)) & field) | (operand(2) & ~field);
        }
        return Flow::Next;
    };
}

static Behaviour bitwise(const Instruction& it) {
    using T = u64;
    if (it.opcode == "bfi.b32") return insertion(it);
    DEFINE(it.is("mov") || it.is("cvta.param") || it.is("cvta.to.global") || it.is("cvta.global"), a);
    DEFINE(it.is("cvta.shared"), SHARED_WINDOW + u32(a));
    DEFINE(it.is("cvta.to"), u32(a));
    DEFINE(it.is("mapa"), (a & ~(0xFFull << RANK_SHIFT)) | u64(u8(b)) << RANK_SHIFT);
    DEFINE(it.is("and"), a & b);
    DEFINE(it.is("or"), a | b);
    DEFINE(it.is("xor"), a ^ b);
    DEFINE(it.is("not"), ~a);
    DEFINE(it.is("selp"), c & 1 ? a : b);
    DEFINE(it.is("shf.l.wrap"), (b << 32 | u32(a)) << (c & 31) >> 32);
    DEFINE(it.is("shf.r.wrap"), (b << 32 | u32(a)) >> (c & 31));
    auto permuted = [](u64 bytes, u64 selectors) {
        u32 result = 0;
        for (int i = 0; i < 4; i++, selectors >>= 4) {
            u8 byte = bytes >> 8 * (selectors & 7);
            result |= u32(u8(selectors & 8 ? -(byte >> 7) : byte)) << 8 * i;
        }
        return result;
    };
    DEFINE(it.opcode == "prmt.b32", permuted(b << 32 | u32(a), c));
    return {};
}

static Behaviour floating(const Instruction& it) {
    using T = float;
    if (it.is("setp")) return comparison<T>(it);
    bool spreads_nan = it.has("NaN"), rounds_down = it.has("rm"), flushes = it.has("ftz");
    auto flushed = [=](float x) { return flushes && std::fabs(x) < 0x1p-126f ? x * 0 : x; };
    auto fma_down = [](float a, float b, float c) {
        long double exact = (long double)a * b + c;
        return float(exact) > exact ? std::nextafter(float(exact), -INFINITY) : float(exact);
    };
    DEFINE(it.is("add"), a + b);
    DEFINE(it.is("sub"), a - b);
    DEFINE(it.is("mul"), a * b);
    DEFINE(it.is("div"), a / b);
    DEFINE(it.is("fma") && rounds_down, fma_down(a, b, as<T>(c)));
    DEFINE(it.is("fma"), std::fma(a, b, as<T>(c)));
    DEFINE(it.is("min"), spreads_nan && b != b ? b : b < a || (a != a && !spreads_nan) ? b : a);
    DEFINE(it.is("max"), spreads_nan && b != b ? b : b > a || (a != a && !spreads_nan) ? b : a);
    DEFINE(it.is("neg"), -a);
    DEFINE(it.is("abs"), std::fabs(a));
    DEFINE(it.is("copysign"), std::copysign(b, a));
    DEFINE(it.is("rcp"), flushed(1 / flushed(a)));
    DEFINE(it.is("sqrt"), std::sqrt(a));
    DEFINE(it.is("rsqrt"), 1 / std::sqrt(flushed(a)));
    DEFINE(it.is("ex2"), flushed(std::exp2(a)));
    DEFINE(it.is("lg2"), std::log2(flushed(a)));
    DEFINE(it.is("sin"), std::sin(a));
    DEFINE(it.is("cos"), std::cos(a));
    DEFINE(it.is("tanh"), std::tanh(a));
    return {};
}

static Behaviour halves(const Instruction& it) {
    using T = u32;
    bool bf = it.words.back()[0] == 'b';
    if (it.is("setp")) return comparison<u16>(it, [bf](u16 bits) { return widen(bits, bf); });
    auto both = [bf](T a, T b, T c, auto f) {
        auto half = [&](int s) { return f(widen(a >> s, bf), widen(b >> s, bf), widen(c >> s, bf)); };
        return narrow(half(0), bf) | u32(narrow(half(16), bf)) << 16;
    };
#define PAIRS(name, value) DEFINE(it.is(name), both(a, b, c, [](float x, float y, float z) { return value; }))
    PAIRS("add", x + y);
    PAIRS("sub", x - y);
    PAIRS("mul", x * y);
    PAIRS("fma", std::fma(x, y, z));
    PAIRS("neg", -x);
    PAIRS("abs", std::fabs(x));
    return {};
}

// It rounds to the nearest even code, and saturates.
static u8 narrow_fp8(float value, bool is_e5m2) {
    if (value != value) return 0x7F;
    int bits = is_e5m2 ? 2 : 3, least = is_e5m2 ? -14 : -6;
    float size = std::min(std::fabs(value), is_e5m2 ? 57344.f : 448.f);
    int exponent = std::max(std::ilogb(size), least);
    int steps = std::nearbyint(std::ldexp(size, bits - exponent));
    return std::signbit(value) << 7 | (((exponent - least) << bits) + steps);
}

static Behaviour fp8_conversion(const Instruction& it) {
    using T = u32;
    bool e5 = it.has("e5m2x2");
    auto from = it.words.back();
    DEFINE(from == "f32" && it.has("satfinite"), narrow_fp8(as<float>(a), e5) << 8 | narrow_fp8(as<float>(b), e5));
    DEFINE(from[0] == 'e' && it.has("f16x2"),
           u32(narrow(widen_fp8(a >> 8, e5), false)) << 16 | narrow(widen_fp8(a, e5), false));
    return {};
}

template <class T> static Behaviour conversion(const Instruction& it) {
    auto to = it.words[it.words.size() - 2], from = it.words.back();
    bool bf = to[0] == 'b';
    if constexpr (std::is_same_v<T, float>) {
        DEFINE(to.ends_with("16x2"), u32(narrow(a, bf)) << 16 | narrow(b, bf));
        DEFINE(to.ends_with("f16"), narrow(a, bf));
        char mode = it.words[1].size() == 3 && it.words[1][2] == 'i' ? it.words[1][1] : 0;
        auto whole = [mode](float x) {
            return mode == 'z' ? std::trunc(x) : mode == 'm' ? std::floor(x)
                 : mode == 'p' ? std::ceil(x) : std::nearbyint(x);
        };
        DEFINE(to == "f32" && it.has("sat"), a > 0 ? std::min(a, 1.f) : 0.f);
        DEFINE(to == "f32" && mode, whole(a));
        if (!mode) return {};
        double span = std::ldexp(1, std::stoi(to.substr(1))), low = to[0] == 's' ? -span / 2 : 0;
        DEFINE(true, a != a ? 0 : int64_t(std::clamp<double>(whole(a), low, low + span - 1)));
    } else {
        bool is_from_bf = from[0] == 'b';
        DEFINE(to == "f32" && from.ends_with("f16"), widen(a, is_from_bf));
        DEFINE(to == "f32", float(a));
        DEFINE(to.ends_with("f16") && !from.ends_with("f16"), narrow(float(a), bf));
        DEFINE(to[0] == 's' || to[0] == 'u', a);
    }
    return {};
}

// `mov` may pack registers into one, or unpack one.
static Behaviour repacking(const Instruction& it) {
    return [&it, bits = 8 * it.type_bytes()](Warp& warp, Lanes lanes) {
        auto &targets = it.operands[0], &sources = it.operands[1];
        u32 in = bits / sources.size(), out = bits / targets.size();
        FOR_EACH_LANE(l, lanes) {
            u64 whole = 0;
            for (size_t i = 0; i < sources.size(); i++)
                whole |= (warp[sources[i]][l] & ~0ull >> (64 - in)) << i * in;
            for (size_t i = 0; i < targets.size(); i++) warp[targets[i]][l] = whole >> i * out;
        }
        return Flow::Next;
    };
}

Behaviour arithmetic(const Instruction& it) {
    auto type = it.words.back();
    if (it.operands.size() < 2) return {};
    if (it.is("mov") && it.operands[0].size() != it.operands[1].size()) return repacking(it);
    if (auto found = bitwise(it)) return found;
    if (it.has("e4m3x2") || it.has("e5m2x2")) return fp8_conversion(it);
    if (type == "f32") return it.is("cvt") ? conversion<float>(it) : floating(it);
    if (type.find("f16") != type.npos) return it.is("cvt") ? conversion<u16>(it) : halves(it);
    if (type[0] == 'b') type[0] = 'u';
#define TYPE(name, T) if (type == name) return it.is("cvt") ? conversion<T>(it) : integer<T>(it)
    TYPE("u16", u16); TYPE("u32", u32); TYPE("u64", u64);
    TYPE("s16", int16_t); TYPE("s32", int32_t); TYPE("s64", int64_t);
    if (it.is("cvt")) return type == "u8" ? conversion<u8>(it) : conversion<int8_t>(it);
    return {};
}
