// Packs device memory into scratch or mapped host memory, and unpacks it again, without loss.
//
// Needs PTX ISA 8.1, for parameters of more than 4 KiB.
//
// The bytes are cut into tiles, and the blocks take the tiles in turn. A thread holds four 16-byte
// words of a tile in registers, so the source is read once, and every size follows from that one
// reading. Host memory is read and written in whole lines, except for a tile's entry in the table.
//
// src/sim/codec.rs describes the format, and src/runtime/packed.rs has the same constants and
// layout. packed_test.cpp runs this file on a CPU.

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 LINE = 128;
constexpr u32 TILE = 16384;
constexpr u32 THREADS = 256;
constexpr u32 TABLE = 4096;
constexpr u32 CURSORS = 32768;
constexpr u32 CODED = 65536;

constexpr u32 LANES = 32;
constexpr u32 WARPS = THREADS / LANES;
constexpr u32 WORD = 16;
constexpr u32 WORDS = TILE / (THREADS * WORD);
constexpr u32 INTS = WORDS * 4;

struct Job {
    // The count of the part's lines in use, and then an entry for each of its tiles.
    u64 entries;
    // Room for `lines` lines: `near_lines` at `data`, and the others at `spare`.
    u64 data;
    u64 spare;
    // Byte i of `bytes` is in piece number i / piece_bytes. That piece is at
    // device + places[number - first_piece] * piece_bytes.
    u64 device;
    u64 bytes;
    u64 piece_bytes;
    u64 first_piece;
    // This launch's tiles, and those of the part that they are in.
    u32 first_tile;
    u32 end_tile;
    u32 part_start;
    u32 part_tiles;
    u32 near_lines;
    u32 lines;
    u32 is_f32;
    u32 cursor;
    u32 places[TABLE];
};

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define CALLED __device__ __noinline__
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 3)

template <class T> INLINE T *global(u64 address) { return static_cast<T *>(__cvta_global_to_generic(address)); }
template <class T> INLINE T load(u64 address) { return *global<T>(address); }
template <class T> INLINE void store(u64 address, T value) { *global<T>(address) = value; }
#endif

// One for each download in flight: its part's finished tiles in the high half, and their lines in the low.
// A part's last tile sets it back to zero.
__device__ u64 cursors[CURSORS];

// A tile as it is in host memory.
__shared__ union {
    uint4 words[TILE / WORD];
    u32 ints[TILE / 4];
    u8 bytes[TILE];
} image;
__shared__ u32 warp_sums[2][WARPS];
__shared__ u32 counts[256], best_score, first_line;
__shared__ u64 entries[THREADS];

// A thread's part of a tile.
struct Share {
    u32 ints[INTS];

    INLINE uint4 word(u32 i) const { return {ints[4 * i], ints[4 * i + 1], ints[4 * i + 2], ints[4 * i + 3]}; }
    INLINE void set(u32 i, uint4 word) {
        ints[4 * i] = word.x, ints[4 * i + 1] = word.y, ints[4 * i + 2] = word.z, ints[4 * i + 3] = word.w;
    }
};

// Which word of a tile is this thread's word `i`.
INLINE u32 own(u32 i) { return i * THREADS + threadIdx.x; }

// The sum of `value` over the threads before this one. Each use in a tile has a `turn` of its own.
INLINE u32 sum_before(u32 value, u32 turn, u32 &total) {
    u32 lane = threadIdx.x % LANES, warp = threadIdx.x / LANES, sum = value;
#pragma unroll
    for (u32 step = 1; step < LANES; step *= 2) {
        u32 below = __shfl_up_sync(~0u, sum, step);
        if (lane >= step) sum += below;
    }
    if (lane == LANES - 1) warp_sums[turn][warp] = sum;
    __syncthreads();
    total = 0;
#pragma unroll
    for (u32 other = 0; other < WARPS; other++) {
        if (other == warp) sum += total;
        total += warp_sums[turn][other];
    }
    return sum - value;
}

// ---- The device side ----

// An address, and how many of the job's bytes follow it without a gap.
struct Run {
    u64 address, bytes;

    INLINE bool has_words(u32 wanted) const { return bytes >= wanted && address % WORD == 0; }
};

INLINE Run locate(const Job &job, u64 offset) {
    if (offset >= job.bytes) return {0, 0};
    u64 piece = offset / job.piece_bytes, within = offset - piece * job.piece_bytes;
    return {job.device + job.places[piece - job.first_piece] * job.piece_bytes + within, job.piece_bytes - within};
}

// Gives `visit` the number and address of each byte of a word that starts `run`, up to the job's end.
template <class Visit> INLINE void each_byte(const Job &job, u64 offset, Run run, Visit visit) {
#pragma unroll 1
    for (u32 i = 0; i < WORD && offset + i < job.bytes; i++, run.address++, run.bytes--) {
        if (run.bytes == 0) run = locate(job, offset + i);
        visit(i, run.address);
    }
}

// Past the job's end it reads zeros.
INLINE uint4 read_word(const Job &job, u64 offset) {
    Run run = locate(job, offset);
    if (run.has_words(WORD)) return load<uint4>(run.address);
    u64 low = 0, high = 0;
    each_byte(job, offset, run, [&](u32 i, u64 address) {
        u64 bits = u64{load<u8>(address)} << i % 8 * 8;
        low |= i < 8 ? bits : 0, high |= i < 8 ? 0 : bits;
    });
    return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

INLINE void write_word(const Job &job, u64 offset, uint4 word) {
    Run run = locate(job, offset);
    if (run.has_words(WORD)) return store(run.address, word);
    u64 low = u64{word.y} << 32 | word.x, high = u64{word.w} << 32 | word.z;
    each_byte(job, offset, run, [&](u32 i, u64 address) { store(address, u8((i < 8 ? low : high) >> i % 8 * 8)); });
}

INLINE Share read_tile(const Job &job, u32 tile) {
    Share share;
    u64 offset = u64{tile} * TILE;
    if (Run run = locate(job, offset); run.has_words(TILE)) {
#pragma unroll
        for (u32 i = 0; i < WORDS; i++) share.set(i, load<uint4>(run.address + own(i) * WORD));
    } else {
#pragma unroll
        for (u32 i = 0; i < WORDS; i++) share.set(i, read_word(job, offset + own(i) * WORD));
    }
    return share;
}

INLINE void write_tile(const Job &job, u32 tile, const Share &share) {
    u64 offset = u64{tile} * TILE;
    if (Run run = locate(job, offset); run.has_words(TILE)) {
#pragma unroll
        for (u32 i = 0; i < WORDS; i++) store(run.address + own(i) * WORD, share.word(i));
    } else {
#pragma unroll
        for (u32 i = 0; i < WORDS; i++) write_word(job, offset + own(i) * WORD, share.word(i));
    }
}

// ---- The format ----

// The address of this thread's word `i` in the lines from `start`.
INLINE u64 word_at(const Job &job, u64 start, u32 i) {
    u64 at = start * LINE + own(i) * WORD, near = u64{job.near_lines} * LINE;
    return at < near ? job.data + at : job.spare + (at - near);
}

// For values of SIZE bytes. A split share has its plain bytes first, and then its exponents.
template <u32 SIZE> struct Format {
    static constexpr u32 VALUES = INTS * 4 / SIZE;
    static constexpr u32 PLAIN_INTS = INTS - VALUES / 4;
    // The low halves of f32 values, in ints.
    static constexpr u32 LOWS = SIZE == 4 ? INTS / 2 : 0;
    // Where the 2-bit and the 3-bit codes start in a tile, in ints.
    static constexpr u32 FIRSTS = PLAIN_INTS * THREADS;
    static constexpr u32 SECONDS = FIRSTS + VALUES / 16 * THREADS;

    // Where the whole exponents start, in bytes, after this many 3-bit codes.
    static INLINE u32 thirds_at(u32 seconds) { return (SECONDS + (3 * seconds + 31) / 32) * 4; }

    static INLINE Share split(const Share &share) {
        Share halves = share, parts;
#pragma unroll
        for (u32 i = 0; i != LOWS; i++) {
            parts.ints[i] = __byte_perm(share.ints[2 * i], share.ints[2 * i + 1], 0x5410);
            halves.ints[i] = __byte_perm(share.ints[2 * i], share.ints[2 * i + 1], 0x7632);
        }
        // Turning each half left by a bit makes its exponent its high byte.
        auto turn = [](u32 two) { return (two << 1 & 0xfffefffe) | (two >> 15 & 0x00010001); };
#pragma unroll
        for (u32 i = 0; i < VALUES / 4; i++) {
            u32 a = turn(halves.ints[2 * i]), b = turn(halves.ints[2 * i + 1]);
            parts.ints[LOWS + i] = __byte_perm(a, b, 0x6420);
            parts.ints[PLAIN_INTS + i] = __byte_perm(a, b, 0x7531);
        }
        return parts;
    }

    static INLINE Share join(const Share &parts) {
        Share halves = {};
        auto turn = [](u32 two) { return (two >> 1 & 0x7fff7fff) | (two << 15 & 0x80008000); };
#pragma unroll
        for (u32 i = 0; i < VALUES / 4; i++) {
            u32 plain = parts.ints[LOWS + i], exponents = parts.ints[PLAIN_INTS + i];
            halves.ints[2 * i] = turn(__byte_perm(plain, exponents, 0x5140));
            halves.ints[2 * i + 1] = turn(__byte_perm(plain, exponents, 0x7362));
        }
        Share share = halves;
#pragma unroll
        for (u32 i = 0; i != LOWS; i++) {
            share.ints[2 * i] = __byte_perm(parts.ints[i], halves.ints[i], 0x5410);
            share.ints[2 * i + 1] = __byte_perm(parts.ints[i], halves.ints[i], 0x7632);
        }
        return share;
    }

    static INLINE u32 exponent(const Share &parts, u32 value) {
        return parts.ints[PLAIN_INTS + value / 4] >> value % 4 * 8 & 255;
    }
};

// How many of some 2-bit codes are 3, and how many of up to eight 3-bit codes are 7.
INLINE u32 threes(u32 codes) { return __popc(codes & codes >> 1 & 0x55555555); }
INLINE u32 sevens(u32 codes) { return __popc(codes & codes >> 1 & codes >> 2 & 0x249249); }

// The 2-bit codes of a thread's values 8 * group and up.
INLINE u32 eight_of(const u32 *firsts, u32 group) { return firsts[group / 2] >> group % 2 * 16 & 0xffff; }

// ---- Packing ----

// Takes room for a tile and writes its entry. One thread calls it for each tile.
// With this inlined, nvcc 13.0 does not finish.
CALLED u32 reserve(u64 table, u32 tiles, u32 cursor, u32 tile, u32 form) {
    u32 lines = form & 255;
    u64 before = atomicAdd(&cursors[cursor], u64{1} << 32 | lines);
    store(table + 8 + u64{tile} * 8, u64{form} << 32 | u32(before));
    if (before >> 32 == tiles - 1) {
        store(table, u64{u32(before) + lines});
        atomicExch(&cursors[cursor], u64{0});
    }
    return u32(before);
}

// The lowest of the ten exponents that get short codes, chosen from a sample. `counts` is zero.
template <class F> INLINE u32 choose_base(const Share &parts) {
    if (threadIdx.x == 0) best_score = 0;
#pragma unroll
    for (u32 i = 0; i < F::VALUES / 4; i++) atomicAdd(&counts[F::exponent(parts, 4 * i + i / 2)], 1u);
    __syncthreads();
    u32 saved_bits = 0;
#pragma unroll
    for (u32 i = 0; i < 10; i++) saved_bits += counts[(threadIdx.x + i) % 256] * (i - 5 < 3 ? 11 : 8);
    if (saved_bits > 0) atomicMax(&best_score, saved_bits << 8 | threadIdx.x);
    __syncthreads();
    return best_score & 255;
}

template <class F> INLINE void pack_tile(const Job &job, u32 tile, const Share &share) {
    u32 any = 0;
#pragma unroll
    for (u32 i = 0; i < INTS; i++) any |= share.ints[i];
    counts[threadIdx.x] = 0;
    // After this barrier no thread is still sending the last tile's image.
    if (!__syncthreads_or(any != 0)) {
        if (threadIdx.x == 0) reserve(job.entries, job.part_tiles, job.cursor, tile - job.part_start, 0);
        return;
    }
    for (u32 i = F::SECONDS / 4 + threadIdx.x; i < TILE / WORD; i += THREADS) image.words[i] = {0, 0, 0, 0};
    Share parts = F::split(share);
    u32 base = choose_base<F>(parts);

    // Backwards, so that each code is shifted in from below.
    u32 firsts[F::VALUES / 16] = {}, seconds[F::VALUES / 8] = {}, thirds = 0;
#pragma unroll
    for (u32 n = 0; n < F::VALUES; n++) {
        u32 i = F::VALUES - 1 - n, step = (F::exponent(parts, i) - base) & 255;
        u32 first = min(step - 5, 3u), second = step < 5 ? step : min(step - 3, 7u);
        firsts[i / 16] = firsts[i / 16] << 2 | first;
        if (first == 3) seconds[i / 8] = seconds[i / 8] << 3 | second;
        thirds |= u32{step >= 10} << i;
    }
    u32 mine = __popc(thirds) << 16, all;
#pragma unroll
    for (u32 i = 0; i < F::VALUES / 16; i++) mine += threes(firsts[i]);
    u32 before = sum_before(mine, 0, all), thirds_at = F::thirds_at(all & 0xffff);

    u32 coded_lines = (thirds_at + (all >> 16) + LINE - 1) / LINE;
    u32 plain_lines = (u32(min(job.bytes - u64{tile} * TILE, u64{TILE})) + LINE - 1) / LINE;
    bool is_coded = coded_lines < plain_lines;
    u32 lines = min(coded_lines, plain_lines);
    u32 form = is_coded ? CODED | base << 8 | lines : lines;
    if (threadIdx.x == 0) first_line = reserve(job.entries, job.part_tiles, job.cursor, tile - job.part_start, form);

    if (is_coded) {
#pragma unroll
        for (u32 i = 0; i < F::PLAIN_INTS / 4; i++) image.words[own(i)] = parts.word(i);
#pragma unroll
        for (u32 i = 0; i < F::VALUES / 16; i++) image.ints[F::FIRSTS + own(i)] = firsts[i];
        u32 bit = F::SECONDS * 32 + 3 * (before & 0xffff), at = thirds_at + (before >> 16);
#pragma unroll
        for (u32 group = 0; group < F::VALUES / 8; group++) {
            u64 bits = u64{seconds[group]} << bit % 32;
            if (u32(bits)) atomicOr(&image.ints[bit / 32], u32(bits));
            if (bits >> 32) atomicOr(&image.ints[bit / 32 + 1], u32(bits >> 32));
            bit += 3 * threes(eight_of(firsts, group));
        }
#pragma unroll
        for (u32 i = 0; i < F::VALUES; i++) {
            if (thirds >> i & 1) image.bytes[at++] = F::exponent(parts, i);
        }
    } else {
#pragma unroll
        for (u32 i = 0; i < WORDS; i++) image.words[own(i)] = share.word(i);
    }
    __syncthreads();

    u64 start = first_line;
    u32 words = start + lines <= job.lines ? lines * (LINE / WORD) : 0;
#pragma unroll
    for (u32 i = 0; i < WORDS; i++) {
        if (own(i) < words) store(word_at(job, start, i), image.words[own(i)]);
    }
}

// A block has THREADS threads, and there are no more blocks than tiles.
KERNEL void cuda_pinned_pack(const __grid_constant__ Job job) {
    for (u32 tile = job.first_tile + blockIdx.x; tile < job.end_tile; tile += gridDim.x) {
        Share share = read_tile(job, tile);
        if (job.is_f32) pack_tile<Format<4>>(job, tile, share);
        else pack_tile<Format<2>>(job, tile, share);
    }
}

// ---- Unpacking ----

// This thread's words of a tile's image. What the entry leaves out, or puts out of bounds, is zero.
INLINE Share fetch(const Job &job, u64 entry) {
    u64 start = u32(entry);
    u32 lines = entry >> 32 & 255, words = start + lines <= job.lines ? lines * (LINE / WORD) : 0;
    Share share = {};
#pragma unroll
    for (u32 i = 0; i < WORDS; i++) {
        if (own(i) < words) share.set(i, load<uint4>(word_at(job, start, i)));
    }
    return share;
}

// `parts` is what `fetch` gave. Whatever the image holds, no read leaves it.
template <class F> INLINE Share decode(Share parts, u32 base) {
    static_assert(F::SECONDS + 3 * F::VALUES * THREADS / 32 + 1 < TILE / 4);
    // After this barrier no thread is still reading the last tile's image.
    __syncthreads();
#pragma unroll
    for (u32 i = F::PLAIN_INTS / 4; i < WORDS; i++) image.words[own(i)] = parts.word(i);
    __syncthreads();

    u32 firsts[F::VALUES / 16], seconds[F::VALUES / 8], mine = 0, all;
#pragma unroll
    for (u32 i = 0; i < F::VALUES / 16; i++) mine += threes(firsts[i] = image.ints[F::FIRSTS + own(i)]);
    u32 bit = F::SECONDS * 32 + 3 * sum_before(mine, 0, all), at = F::thirds_at(all);
    mine = 0;
#pragma unroll
    for (u32 group = 0; group < F::VALUES / 8; group++) {
        u32 bits = 3 * threes(eight_of(firsts, group));
        u64 two = u64{image.ints[bit / 32 + 1]} << 32 | image.ints[bit / 32];
        mine += sevens(seconds[group] = u32(two >> bit % 32) & ((1u << bits) - 1));
        bit += bits;
    }
    at += sum_before(mine, 1, all);

#pragma unroll
    for (u32 i = 0; i < F::VALUES; i++) {
        u32 first = firsts[i / 16] >> i % 16 * 2 & 3, second = seconds[i / 8] & 7;
        u32 exponent = base + (first < 3 ? first + 5 : second < 5 ? second : second + 3);
        if (first == 3) seconds[i / 8] >>= 3;
        if (first == 3 && second == 7) exponent = image.bytes[at++ % TILE];
        u32 &four = parts.ints[F::PLAIN_INTS + i / 4];
        four = __byte_perm(four, exponent, 0x4321);
    }
    return F::join(parts);
}

KERNEL void cuda_pinned_unpack(const __grid_constant__ Job job) {
    // The entries of THREADS tiles cross the link together, so no tile waits for its own.
    for (u64 first = job.first_tile + blockIdx.x; first < job.end_tile; first += u64{THREADS} * gridDim.x) {
        u32 count = min((job.end_tile - 1 - u32(first)) / gridDim.x + 1, THREADS);
        __syncthreads();
        if (threadIdx.x < count) entries[threadIdx.x] = load<u64>(job.entries + 8 + (first - job.part_start + threadIdx.x * gridDim.x) * 8);
        __syncthreads();

        Share next = fetch(job, entries[0]);
        for (u32 i = 0; i < count; i++) {
            Share share = next;
            if (i + 1 < count) next = fetch(job, entries[i + 1]);
            u32 form = entries[i] >> 32, base = form >> 8 & 255;
            if (form & CODED) share = job.is_f32 ? decode<Format<4>>(share, base) : decode<Format<2>>(share, base);
            write_tile(job, u32(first) + i * gridDim.x, share);
        }
    }
}
