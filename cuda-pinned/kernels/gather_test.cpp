// Runs gather.cu on the CPU, one thread after another, and watches every access that it makes.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

using std::max;
using std::min;

struct uint4 {
    unsigned x, y, z, w;
};
struct {
    unsigned x;
} gridDim, blockDim, blockIdx, threadIdx;

#define CHECK(fact) ((fact) ? void() : (std::printf("line %d: not so: %s\n", __LINE__, #fact), std::exit(1)))

// Host memory and then device memory. An address is an index, counted from far above 32 bits.
constexpr uint64_t BASE = 0x7f00'ffff'0000, SIDE = 2 << 20;
enum Use : uint8_t { NONE, TO_READ, TO_WRITE };
std::vector<uint8_t> memory(2 * SIDE), owed(2 * SIDE);
size_t narrow_host_accesses;

// Each byte of a piece is to be read once and written once, and no other byte at all.
uint8_t *touch(uint64_t address, size_t bytes, Use use) {
    uint64_t at = address - BASE;
    CHECK(address % bytes == 0 && at < 2 * SIDE);
    for (size_t i = at; i < at + bytes; i++) {
        CHECK(owed[i] == use);
        owed[i] = NONE;
    }
    narrow_host_accesses += at < SIDE && bytes < sizeof(uint4);
    return &memory[at];
}

template <class T> T load(uint64_t address) {
    T value;
    std::memcpy(&value, touch(address, sizeof value, TO_READ), sizeof value);
    return value;
}

template <class T> void store(uint64_t address, T value) {
    std::memcpy(touch(address, sizeof value, TO_WRITE), &value, sizeof value);
}

#define INLINE inline
#define KERNEL
#define __grid_constant__
#include "gather.cu"

std::mt19937 random_bits(1);

// Copies the pieces, whose addresses are offsets into each side, and checks the result.
void run(std::vector<Entry> pieces, bool down, u32 blocks, u32 threads) {
    u32 tiles = 0;
    size_t edge_bytes = 0;
    for (Entry &piece : pieces) {
        CHECK(max(piece.host, piece.device) + piece.bytes <= SIDE);
        piece.host += BASE, piece.device += BASE + SIDE;
        piece.tiles_end = tiles += (piece.host % LINE + piece.bytes + TILE - 1) / TILE;
        edge_bytes += min<u64>(piece.bytes, -piece.host % WORD + (piece.host + piece.bytes) % WORD);
        u64 from = (down ? piece.device : piece.host) - BASE, to = (down ? piece.host : piece.device) - BASE;
        for (u32 i = 0; i < piece.bytes; i++) {
            memory[from + i] = random_bits(), memory[to + i] = ~memory[from + i];
            owed[from + i] = TO_READ, owed[to + i] = TO_WRITE;
        }
    }

    static Table<TINY_TABLE> tiny;
    static Table<SMALL_TABLE> small;
    static Table<LARGE_TABLE> large;
    bool is_tiny = pieces.size() <= TINY_TABLE, is_small = pieces.size() <= SMALL_TABLE;
    std::copy(pieces.begin(), pieces.end(), is_tiny ? tiny.entries : is_small ? small.entries : large.entries);
    narrow_host_accesses = 0, gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
            if (is_tiny) cuda_pinned_gather_tiny(tiny, pieces.size(), down);
            else if (is_small) cuda_pinned_gather_small(small, pieces.size(), down);
            else cuda_pinned_gather_large(large, pieces.size(), down);
        }
    }

    for (const Entry &piece : pieces) {
        CHECK(std::memcmp(&memory[piece.host - BASE], &memory[piece.device - BASE], piece.bytes) == 0);
    }
    CHECK(narrow_host_accesses == edge_bytes);
}

void every_alignment_is_copied(bool down) {
    for (u32 bytes : {1, 2, 14, 15, 16, 17, 31, 32, 33, 127, 1921, 2047, 2048, 2049, 4111}) {
        for (u64 host = 0; host < LINE; host += host < 17 || host > 109 ? 1 : 31) {
            for (u64 device = 0; device < WORD; device++) run({{host, device, bytes, 0}}, down, 2, LANES);
        }
    }
}

void any_mix_of_sizes_is_copied_by_any_grid(bool down) {
    for (u32 count : {2u, 3u, TINY_TABLE, TINY_TABLE + 1, 50u, SMALL_TABLE, SMALL_TABLE + 1, LARGE_TABLE}) {
        for (u32 round = 0; round < 6; round++) {
            std::vector<Entry> pieces;
            u64 host = 0, device = 0;
            for (u32 i = 0; i < count; i++) {
                bool is_large = random_bits() % count < 3;
                u32 bytes = round == 0 ? 1024 : 1 + random_bits() % (is_large ? 100'000 : 1 << random_bits() % 13);
                if (round > 0) host += random_bits() % 3, device += random_bits() % 3;
                pieces.push_back({host, device, bytes, 0});
                host += bytes, device += bytes;
            }
            std::shuffle(pieces.begin(), pieces.end(), random_bits);
            run(pieces, down, 1 + random_bits() % 9, LANES * (1 + random_bits() % (MAX_THREADS / LANES)));
        }
    }
}

int main() {
    for (bool down : {false, true}) {
        every_alignment_is_copied(down);
        any_mix_of_sizes_is_copied_by_any_grid(down);
    }
    std::puts("the gather kernel copies each byte once, and touches no other");
}
