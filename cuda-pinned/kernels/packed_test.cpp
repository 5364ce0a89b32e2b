// Runs packed.cu on the CPU, and watches every access that it makes to device and host memory.
//
// Each thread is a coroutine. A warp runs alone from one barrier to the next, and warps and blocks
// go in random order, so a missing barrier gives wrong bytes.
//
//   packed_test CASES [BF16_FILE]...
//
// CASES receives each source and its packed form, for a test in src/sim/codec.rs to compare.

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

using std::min;
using Bytes = std::vector<uint8_t>;

#define CHECK(fact) ((fact) ? void() : (std::printf("line %d: not so: %s\n", __LINE__, #fact), std::exit(1)))

struct uint4 {
    unsigned x, y, z, w;
};
struct {
    unsigned x;
} gridDim, blockIdx, threadIdx;

// An address is an index into one side, counted from far above 32 bits.
constexpr uint64_t HOST = 0x7f00'ffff'0000, DEVICE = 0x7e00'ffff'0000;
enum Use : uint8_t { NONE, READ_ONCE, WRITE_ONCE, READ_FREELY };
struct Side {
    Bytes bytes, allowed;
} host, device;

// The spare lines follow the others in `host`, but their addresses are this much further on.
constexpr uint64_t GAP = 1 << 30;
uint64_t spare_at;

uint8_t *touch(uint64_t address, size_t bytes, Use use) {
    CHECK(address < spare_at - GAP || address >= spare_at);
    if (address >= spare_at) address -= GAP;
    Side &side = address >= HOST ? host : device;
    uint64_t at = address - (address >= HOST ? HOST : DEVICE);
    CHECK(address % bytes == 0 && at < side.bytes.size() && at + bytes <= side.bytes.size());
    CHECK(&side == &device || bytes >= 8);
    for (size_t i = at; i < at + bytes; i++) {
        if (use == READ_ONCE && side.allowed[i] == READ_FREELY) continue;
        CHECK(side.allowed[i] == use);
        side.allowed[i] = NONE;
    }
    return &side.bytes[at];
}

template <class T> T load(uint64_t address) {
    T value;
    std::memcpy(&value, touch(address, sizeof value, READ_ONCE), sizeof value);
    return value;
}

template <class T> void store(uint64_t address, T value) {
    std::memcpy(touch(address, sizeof value, WRITE_ONCE), &value, sizeof value);
}

enum Stop { SHUFFLE, BARRIER, END };
struct Thread {
    ucontext_t context;
    Stop stop;
    unsigned offered, received, distance;
    char stack[64 << 10];
} threads[256];
ucontext_t scheduler;

unsigned pause_at(Stop stop, unsigned offered, unsigned distance) {
    Thread &thread = threads[threadIdx.x];
    thread.stop = stop, thread.offered = offered, thread.distance = distance;
    swapcontext(&thread.context, &scheduler);
    return thread.received;
}

unsigned __shfl_up_sync(unsigned, unsigned value, unsigned distance) { return pause_at(SHUFFLE, value, distance); }
int __syncthreads_or(int value) { return pause_at(BARRIER, value, 0); }
void __syncthreads() { __syncthreads_or(0); }
int __popc(unsigned bits) { return __builtin_popcount(bits); }
unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= unsigned((uint64_t{high} << 32 | low) >> (choice >> 4 * i & 7) * 8 & 255) << 8 * i;
    return result;
}
template <class T> T atomicExch(T *at, T value) { return std::exchange(*at, value); }
template <class T> T atomicAdd(T *at, T value) { return atomicExch(at, *at + value); }
template <class T> T atomicOr(T *at, T value) { return atomicExch(at, *at | value); }
template <class T> T atomicMax(T *at, T value) { return atomicExch(at, std::max(*at, value)); }

#define INLINE inline
#define CALLED
#define KERNEL
#define __device__ static
#define __shared__ static
#define __grid_constant__
#include "packed.cu"

std::mt19937 random_bits(1);
Job job;
void (*kernel)(Job);

std::vector<u32> shuffled(u32 count) {
    std::vector<u32> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_bits);
    return order;
}

void run_to_barrier(Thread *warp) {
    do {
        for (u32 lane : shuffled(LANES)) {
            threadIdx.x = warp - threads + lane;
            swapcontext(&scheduler, &warp[lane].context);
        }
        for (u32 lane = 0; lane < LANES; lane++) {
            CHECK(warp[lane].stop == warp->stop);
            warp[lane].received = warp[lane < warp->distance ? lane : lane - warp->distance].offered;
        }
    } while (warp->stop == SHUFFLE);
}

void run_block() {
    std::memset(&image, 0xa5, sizeof image), std::memset(counts, 0xa5, sizeof counts), best_score = ~0u;
    for (Thread &thread : threads) {
        getcontext(&thread.context);
        thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
        makecontext(&thread.context, [] { kernel(job), pause_at(END, 0, 0); }, 0);
    }
    do {
        for (u32 warp : shuffled(WARPS)) run_to_barrier(&threads[warp * LANES]);
        bool any = false;
        for (Thread &thread : threads) CHECK(thread.stop == threads[0].stop), any |= thread.offered;
        for (Thread &thread : threads) thread.received = any;
    } while (threads[0].stop != END);
}

// Scatters pieces over fresh device memory, and runs a kernel on them in launches of random length.
// Gives the bytes that the pieces then hold.
Bytes run(void (*which)(Job), Bytes bytes, u64 piece_bytes, u32 skew, u32 blocks) {
    u32 pieces = bytes.size() / piece_bytes, tiles = (bytes.size() + TILE - 1) / TILE;
    std::vector<u32> places = shuffled(pieces + 1);
    auto at = [&](u64 i) { return skew + places[i / piece_bytes] * piece_bytes + i % piece_bytes; };
    device.bytes = device.allowed = Bytes(skew + bytes.size() + piece_bytes);
    for (u64 i = 0; i < bytes.size(); i++) {
        device.bytes[at(i)] = bytes[i], device.allowed[at(i)] = which == cuda_pinned_pack ? READ_ONCE : WRITE_ONCE;
    }
    kernel = which, job.device = DEVICE + skew, job.piece_bytes = piece_bytes;
    for (job.first_tile = 0; job.first_tile < tiles; job.first_tile = job.end_tile) {
        job.end_tile = tiles > THREADS ? tiles : min<u32>(tiles, job.first_tile + 1 + random_bits() % 8);
        job.first_piece = u64{job.first_tile} * TILE / piece_bytes;
        u64 count = (min<u64>(u64{job.end_tile} * TILE, bytes.size()) - 1) / piece_bytes + 1 - job.first_piece;
        CHECK(count <= TABLE);
        std::fill(std::copy_n(&places[job.first_piece], count, job.places), std::end(job.places), ~0u);
        gridDim.x = min(blocks, job.end_tile - job.first_tile);
        for (u32 block : shuffled(gridDim.x)) blockIdx.x = block, run_block();
    }
    for (u64 i = 0; i < bytes.size(); i++) CHECK(device.allowed[at(i)] == NONE), bytes[i] = device.bytes[at(i)];
    return bytes;
}

std::ofstream cases;

// Packs and unpacks, and gives the packed size.
u64 round_trip(const Bytes &source, bool is_f32, u64 piece_bytes, u32 skew, u32 blocks) {
    u64 table = (8 + (source.size() + TILE - 1) / TILE * 8 + LINE - 1) / LINE * LINE, used;
    job.entries = HOST, job.data = HOST + table, job.bytes = source.size(), job.is_f32 = is_f32;
    job.part_tiles = (source.size() + TILE - 1) / TILE;
    job.lines = (source.size() + LINE - 1) / LINE, job.near_lines = random_bits() % (job.lines + 1);
    job.spare = job.data + job.near_lines * LINE + GAP, spare_at = job.spare, job.cursor = random_bits() % CURSORS;
    host.bytes = Bytes(table + job.lines * LINE, 0xee), host.allowed = Bytes(host.bytes.size(), WRITE_ONCE);
    run(cuda_pinned_pack, source, piece_bytes, skew, blocks);
    std::memcpy(&used, host.bytes.data(), 8);
    CHECK(cursors[job.cursor] == 0 && used <= job.lines);
    for (u64 i = table; i < host.bytes.size(); i++) CHECK((host.allowed[i] == NONE) == (i < table + used * LINE));

    job.lines = used, host.bytes.resize(table + used * LINE), host.allowed = Bytes(host.bytes.size(), READ_ONCE);
    u64 header[] = {is_f32, source.size(), host.bytes.size()};
    cases.write((const char *)header, sizeof header).write((const char *)source.data(), source.size());
    cases.write((const char *)host.bytes.data(), host.bytes.size());
    Bytes wrong = source;
    for (u8 &byte : wrong) byte = ~byte;
    CHECK(run(cuda_pinned_unpack, wrong, random_bits() % 2 ? piece_bytes : source.size(), skew, blocks) == source);
    return host.bytes.size();
}

// Unpacks the last round trip's bytes again, with some of them overwritten.
void damage_stays_in_bounds() {
    u64 table = job.data - HOST, size = host.bytes.size();
    for (u64 tile = 0; tile * TILE < job.bytes; tile++) host.bytes[8 + 8 * tile + random_bits() % 8] = random_bits();
    bool all_ones = random_bits() % 2;
    for (u64 i = table; i < size; i++) host.bytes[i] = all_ones ? 255 : random_bits();
    host.allowed = Bytes(size, READ_FREELY);
    run(cuda_pinned_unpack, Bytes(job.bytes), job.bytes, 0, 2);
}

// Each tile is zeros, noise, or values whose exponents lie more or less close to one, of any size.
Bytes mixed(u64 length, u32 size) {
    Bytes bytes(length + TILE);
    for (u64 tile = 0; tile < length; tile += TILE) {
        u32 kind = random_bits() % 8, middle = random_bits() % 3 ? random_bits() : random_bits() % 8 - 4;
        for (u32 at = 0; kind > 0 && at < TILE; at += size) {
            u32 value = random_bits(), offset = random_bits() % 64 < kind ? random_bits() : random_bits() % (2 * kind - 1);
            if (kind < 7) value = (value & 0x807fffff) | ((middle + offset) & 255) << 23;
            value >>= 32 - 8 * size;
            std::memcpy(&bytes[tile + at], &value, size);
        }
    }
    bytes.resize(length);
    return bytes;
}

int main(int count, char **arguments) {
    CHECK(count >= 2);
    cases.open(arguments[1], std::ios::binary);
    for (u32 size : {2, 4}) {
        for (u64 length : {1u, 15u, 17u, 129u, TILE - 1, TILE, TILE + 1, 2 * TILE - 130, 9 * TILE + 2}) {
            for (u32 skew : {0, 1, 8}) round_trip(mixed(length, size), size == 4, length, skew, 1 + random_bits() % 3);
            damage_stays_in_bounds();
        }
        for (u64 piece : {33u, 48u, 4096u, TILE + 2, 2 * TILE}) {
            round_trip(mixed((5 * TILE / piece + 1) * piece, size), size == 4, piece, 0, 2);
        }
    }
    // One block, with more tiles than it fetches entries for at once.
    Bytes sparse(TILE * (THREADS - 2)), end = mixed(6 * TILE, 2);
    sparse.insert(sparse.end(), end.begin(), end.end());
    round_trip(sparse, false, sparse.size(), 0, 1);

    for (int i = 2; i < count; i++) {
        std::ifstream file(arguments[i], std::ios::binary);
        Bytes bytes(std::istreambuf_iterator<char>(file), {});
        CHECK(!bytes.empty());
        std::printf("%s packs to %.4f\n", arguments[i], 1.0 * round_trip(bytes, false, bytes.size(), 0, 64) / bytes.size());
    }
    CHECK(cases.flush().good());
    std::puts("the packing kernels give back every byte, read each once, and touch no other");
}
