// Copies many pieces between mapped host memory and device memory, at any alignment.
//
// Needs PTX ISA 8.1, for parameters of more than 4 KiB.
//
// Each piece is cut into tiles, and the warps take the tiles of all pieces in turn, so a large piece
// is shared out and a tiny one costs a single turn. Tiles are laid over the host address, because
// PCIe is the slow side: it sees aligned 16-byte words in whole cache lines, and the device side
// takes whatever alignment is left.
//
// src/runtime/gather.rs has the same constants and layout. gather_test.cpp runs this file on a CPU.

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 LINE = 128;
constexpr u32 TILE = 2048;
constexpr u32 TINY_TABLE = 16;
constexpr u32 SMALL_TABLE = 128;
constexpr u32 LARGE_TABLE = 1360;
constexpr u32 MAX_THREADS = 1024;

constexpr u32 LANES = 32;
constexpr u32 WORD = 16;
constexpr u32 WORDS_PER_LANE = TILE / (LANES * WORD);

struct Entry {
    u64 host;
    u64 device;
    u32 bytes;
    // The tiles of this piece and of all before it.
    u32 tiles_end;
};

template <u32 N> struct Table {
    Entry entries[N];
};

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(MAX_THREADS)

template <class T> INLINE T *global(u64 address) { return static_cast<T *>(__cvta_global_to_generic(address)); }
template <class T> INLINE T load(u64 address) { return *global<T>(address); }
template <class T> INLINE void store(u64 address, T value) { *global<T>(address) = value; }
#endif

// A word at an address that is a multiple of ALIGN.
template <u32 ALIGN> INLINE uint4 load_word(u64 at) {
    if constexpr (ALIGN == WORD) {
        return load<uint4>(at);
    } else {
        auto part = [](u64 at) -> u32 {
            if constexpr (ALIGN == 4) return load<u32>(at);
            else return load<u8>(at) | load<u8>(at + 1) << 8 | load<u8>(at + 2) << 16 | u32{load<u8>(at + 3)} << 24;
        };
        return {part(at), part(at + 4), part(at + 8), part(at + 12)};
    }
}

template <u32 ALIGN> INLINE void store_word(u64 at, uint4 word) {
    if constexpr (ALIGN == WORD) {
        store(at, word);
    } else {
        auto part = [](u64 at, u32 value) {
            if constexpr (ALIGN == 4) store(at, value);
            else for (u32 i = 0; i < 4; i++) store(at + i, u8(value >> 8 * i));
        };
        part(at, word.x), part(at + 4, word.y), part(at + 8, word.z), part(at + 12, word.w);
    }
}

// One lane's share of the words at offsets `begin..end` of a tile. All its loads are issued before
// the first store waits for one.
template <u32 FROM_ALIGN, u32 TO_ALIGN> INLINE void copy_words(u64 from, u64 to, u32 begin, u32 end, u32 lane) {
    uint4 words[WORDS_PER_LANE] = {};
#pragma unroll
    for (u32 i = 0; i < WORDS_PER_LANE; i++) {
        u32 at = (i * LANES + lane) * WORD;
        if (at >= begin && at < end) words[i] = load_word<FROM_ALIGN>(from + at);
    }
#pragma unroll
    for (u32 i = 0; i < WORDS_PER_LANE; i++) {
        u32 at = (i * LANES + lane) * WORD;
        if (at >= begin && at < end) store_word<TO_ALIGN>(to + at, words[i]);
    }
}

// One lane's share of the bytes at offsets `begin..end` of a tile. The host address is on a line.
INLINE void copy_tile(u64 from, u64 to, u32 begin, u32 end, u32 lane, bool down) {
    u32 words_begin = min((begin + WORD - 1) / WORD * WORD, end);
    u32 words_end = max(end / WORD * WORD, words_begin);

    // Half of the lanes take the bytes before the first word, and half those after the last.
    u32 edge = lane < WORD ? begin + lane : words_end + lane - WORD;
    bool has_edge = edge < (lane < WORD ? words_begin : end);
    u8 edge_byte = has_edge ? load<u8>(from + edge) : 0;

    u64 skew = from | to;
    if (skew % WORD == 0) copy_words<WORD, WORD>(from, to, words_begin, words_end, lane);
    else if (skew % 4 == 0 && down) copy_words<4, WORD>(from, to, words_begin, words_end, lane);
    else if (skew % 4 == 0) copy_words<WORD, 4>(from, to, words_begin, words_end, lane);
    else if (down) copy_words<1, WORD>(from, to, words_begin, words_end, lane);
    else copy_words<WORD, 1>(from, to, words_begin, words_end, lane);

    if (has_edge) store(to + edge, edge_byte);
}

// The piece that a tile belongs to.
template <u32 N> INLINE u32 find(const Table<N> &table, u32 count, u32 tiles, u32 tile) {
    // Right at once if the pieces are of one size, which saves ten dependent reads.
    u32 guess = u32(u64{tile} * count / tiles);
    u32 low = 0, high = count - 1;
    if (table.entries[guess].tiles_end <= tile) low = guess + 1;
    else if (guess > 0 && table.entries[guess - 1].tiles_end > tile) high = guess - 1;
    else return guess;
    while (low < high) {
        u32 middle = (low + high) / 2;
        if (table.entries[middle].tiles_end <= tile) low = middle + 1;
        else high = middle;
    }
    return low;
}

// `count` is at least 1, no piece is empty, and a block is a whole number of warps.
template <u32 N> INLINE void copy_pieces(const Table<N> &table, u32 count, bool down) {
    u32 tiles = table.entries[count - 1].tiles_end;
    u32 warps = gridDim.x * (blockDim.x / LANES);
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    for (u32 tile = thread / LANES; tile < tiles; tile += warps) {
        u32 index = find(table, count, tiles, tile);
        Entry piece = table.entries[index];
        u32 first_tile = index > 0 ? table.entries[index - 1].tiles_end : 0;
        // Both count from the start of the host line that the piece begins in.
        u32 lead = piece.host % LINE, offset = (tile - first_tile) * TILE;
        u64 host = piece.host - lead + offset, device = piece.device - lead + offset;
        u32 begin = offset == 0 ? lead : 0, end = min(lead + piece.bytes - offset, TILE);
        copy_tile(down ? device : host, down ? host : device, begin, end, thread % LANES, down);
    }
}

// A launch copies its whole table, used or not, so a few pieces get a smaller one.
KERNEL void cuda_pinned_gather_tiny(const __grid_constant__ Table<TINY_TABLE> table, u32 count, u32 down) {
    copy_pieces(table, count, down);
}

KERNEL void cuda_pinned_gather_small(const __grid_constant__ Table<SMALL_TABLE> table, u32 count, u32 down) {
    copy_pieces(table, count, down);
}

KERNEL void cuda_pinned_gather_large(const __grid_constant__ Table<LARGE_TABLE> table, u32 count, u32 down) {
    copy_pieces(table, count, down);
}
