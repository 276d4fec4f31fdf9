// What Python calls, and what a kernel's launcher calls in place of CUDA's runtime.
#include <map>

#include "machine.h"

struct LaunchAttribute { u32 id, padding, value[16]; };
struct LaunchConfig {
    std::array<u32, 3> grid, block;
    u64 shared_bytes, stream;
    LaunchAttribute* attributes;
    u32 attribute_count;
};
constexpr u32 COOPERATIVE = 2, CLUSTER_DIMENSION = 4;

// The same layout is in `launcher.py`.
struct Call {
    std::map<std::string, Program>* kernels;
    u64 *bounds, allocation_count, *resident_clusters, most_shared_bytes, seed;
};

static Call call;
static std::string failure;

static int reporting(auto work) {
    try {
        return work(), 0;
    } catch (const std::exception& error) {
        return failure = error.what(), 1;
    }
}

static void launch(const LaunchConfig& config, const Program& program, void** arguments) {
    Launch launch{config.grid, config.block, 1, u32(config.shared_bytes)};
    bool is_cooperative = false;
    for (u32 i = 0; i < config.attribute_count; i++) {
        auto& [id, _, value] = config.attributes[i];
        if (id == CLUSTER_DIMENSION) launch.cluster_size = value[0] * value[1] * value[2];
        is_cooperative |= id == COOPERATIVE && value[0];
    }
    launch.resident_clusters = call.resident_clusters[launch.cluster_size - 1];
    u64 blocks = u64(config.grid[0]) * config.grid[1] * config.grid[2];
    require(blocks && config.grid[0] % launch.cluster_size == 0, "the grid is empty, or splits a cluster");
    require(!is_cooperative || blocks <= launch.resident_clusters * launch.cluster_size, "the grid does not fit");
    require(config.shared_bytes <= call.most_shared_bytes, "the kernel asks for too much shared memory");
    for (u32 size : program.parameter_sizes) {
        launch.parameters.resize(launch.parameters.size() + PARAMETER_BYTES);
        std::memcpy(&*(launch.parameters.end() - PARAMETER_BYTES), *arguments++, size);
    }
    for (u64 i = 0; i < call.allocation_count; i++)
        launch.allocations.emplace_back(call.bounds[2 * i], call.bounds[2 * i + 1]);
    launch.random.seed(call.seed);
    run(program, launch);
}

extern "C" {
void* emulator_new_module() { return new std::map<std::string, Program>; }
int emulator_add_kernel(std::map<std::string, Program>* kernels, char* name, char* listing) {
    return reporting([&] { (*kernels)[name] = read_program(listing); });
}
void emulator_prepare(Call* next) { call = *next, failure = ""; }
const char* emulator_failure() { return failure.c_str(); }
int emulator_launch(LaunchConfig* config, char* name, void** arguments) {
    if (failure.empty() && reporting([&] { launch(*config, call.kernels->at(name), arguments); }))
        failure = std::string(name).substr(0, 48) + ": " + failure;
    return 0;
}
}
