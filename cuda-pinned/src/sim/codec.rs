//! The packed format of one tile, on the CPU. `kernels/packed.cu` gives the same bytes.
//!
//! A tile's *form* is its length in lines (bits 0 to 7), its *base* (bits 8 to 15), and [`CODED`].
//! A tile of zeros has no lines. One that is not coded is its own bytes. A coded one has:
//!
//! | Part | Holds |
//! |---|---|
//! | Plain bytes | Each value without its exponent |
//! | 2 bits for each value | 0 to 2 for the exponents `base + 5` to `base + 7`, or 3 for any other |
//! | 3 bits for each 3 | 0 to 4 for `base` to `base + 4`, 5 and 6 for `base + 8` and `base + 9`, or 7 |
//! | A byte for each 7 | The exponent |
//!
//! Exponents wrap around at 256. Values are taken in the order of the kernel's threads, and the
//! first two parts are dealt out so that neighbouring threads have neighbouring addresses.
#![forbid(unsafe_code)]

use crate::runtime::packed::{LINE, THREADS, TILE};

const CODED: u32 = 1 << 16;
/// What a thread loads at once.
const WORD: usize = 16;
/// How far above the base each 2-bit code and each 3-bit code is.
const FIRSTS: [u8; 3] = [5, 6, 7];
const SECONDS: [u8; 7] = [0, 1, 2, 3, 4, 8, 9];

/// From units that are dealt to the threads in turn, to each thread's units together.
fn by_thread(bytes: &[u8], unit: usize) -> Vec<u8> {
    transpose(bytes, unit, THREADS)
}

fn dealt(bytes: &[u8], unit: usize) -> Vec<u8> {
    transpose(bytes, unit, bytes.len() / unit / THREADS)
}

fn transpose(bytes: &[u8], unit: usize, columns: usize) -> Vec<u8> {
    let mut turned = Vec::with_capacity(bytes.len());
    for column in 0..columns {
        for row in bytes.chunks_exact(columns * unit) {
            turned.extend_from_slice(&row[column * unit..][..unit]);
        }
    }
    turned
}

/// Codes of `width` bits, from the lowest bit up, in whole 32-bit words.
fn to_bits(codes: &[u8], width: usize) -> Vec<u8> {
    let mut bytes = vec![0; (codes.len() * width).div_ceil(32) * 4];
    for (index, &code) in codes.iter().enumerate() {
        let (at, bits) = (index * width / 8, u16::from(code) << (index * width % 8));
        bytes[at] |= bits as u8;
        if bits > 255 {
            bytes[at + 1] |= (bits >> 8) as u8;
        }
    }
    bytes
}

fn code_at(bytes: &[u8], width: usize, index: usize) -> u8 {
    let (at, shift) = (index * width / 8, index * width % 8);
    let two = u16::from_le_bytes([bytes[at], bytes.get(at + 1).copied().unwrap_or(0)]);
    (two >> shift) as u8 & ((1 << width) - 1)
}

/// The base that saves most bits on a quarter of the exponents; the highest of equals.
fn choose_base(exponents: &[u8], per_thread: usize) -> u8 {
    let mut counts = [0u32; 256];
    for own in exponents.chunks(per_thread) {
        (0..per_thread / 4).for_each(|i| counts[usize::from(own[4 * i + i / 2])] += 1);
    }
    let saved_bits = |&base: &u8| {
        let count = |step: &u8| counts[usize::from(base.wrapping_add(*step))];
        11 * FIRSTS.iter().map(count).sum::<u32>() + 8 * SECONDS.iter().map(count).sum::<u32>()
    };
    (0..=255).max_by_key(saved_bits).unwrap_or(0)
}

/// The form and the lines of up to [`TILE`] bytes, taken as values of `size` bytes: 2 or 4.
pub(super) fn pack(source: &[u8], size: usize) -> (u32, Vec<u8>) {
    let mut tile = source.to_vec();
    tile.resize(TILE, 0);
    if tile == [0; TILE] {
        return (0, Vec::new());
    }
    let (mut plain, mut exponents) = (Vec::new(), Vec::new());
    for own in by_thread(&tile, WORD).chunks(TILE / THREADS) {
        for value in own.chunks(size) {
            plain.extend_from_slice(&value[..size - 2]);
        }
        for value in own.chunks(size) {
            let turned = u16::from_le_bytes([value[size - 2], value[size - 1]]).rotate_left(1);
            plain.push(turned as u8);
            exponents.push((turned >> 8) as u8);
        }
    }
    let base = choose_base(&exponents, TILE / THREADS / size);
    let (mut firsts, mut seconds, mut thirds) = (Vec::new(), Vec::new(), Vec::new());
    for exponent in exponents {
        let step = exponent.wrapping_sub(base);
        let code = |steps: &[u8]| steps.iter().position(|&one| one == step).map(|at| at as u8);
        let first = code(&FIRSTS);
        firsts.push(first.unwrap_or(3));
        if first.is_none() {
            let second = code(&SECONDS);
            seconds.push(second.unwrap_or(7));
            thirds.extend(second.is_none().then_some(exponent));
        }
    }
    let firsts = dealt(&to_bits(&firsts, 2), 4);
    let mut coded = [dealt(&plain, WORD), firsts, to_bits(&seconds, 3), thirds].concat();
    coded.resize(coded.len().next_multiple_of(LINE), 0);
    tile.truncate(source.len().next_multiple_of(LINE));
    if coded.len() < tile.len() {
        let form = CODED | u32::from(base) << 8 | (coded.len() / LINE) as u32;
        (form, coded)
    } else {
        ((tile.len() / LINE) as u32, tile)
    }
}

/// A whole tile, from any form and any lines.
pub(super) fn unpack(form: u32, lines: &[u8], size: usize) -> Vec<u8> {
    let mut image = lines.to_vec();
    image.resize(TILE, 0);
    if form & CODED == 0 {
        return image;
    }
    let (values, base) = (TILE / size, (form >> 8) as u8);
    let (plain, rest) = image.split_at(TILE - values);
    let (firsts, seconds) = rest.split_at(values / 4);
    let firsts = by_thread(firsts, 4);
    let firsts = Vec::from_iter((0..values).map(|index| code_at(&firsts, 2, index)));
    let threes = firsts.iter().filter(|&&code| code == 3).count();
    let mut thirds = seconds[(3 * threes).div_ceil(32) * 4..].iter().copied();
    let mut seconds = (0..threes).map(|index| code_at(seconds, 3, index));
    let exponents = Vec::from_iter(firsts.into_iter().map(|first| {
        let step = FIRSTS.get(usize::from(first));
        match step.or_else(|| SECONDS.get(usize::from(seconds.next()?))) {
            Some(&step) => base.wrapping_add(step),
            None => thirds.next().unwrap_or(0),
        }
    }));

    let (per_thread, low) = (values / THREADS, size - 2);
    let (plain, mut tile) = (by_thread(plain, WORD), Vec::with_capacity(TILE));
    let threads = plain.chunks(per_thread * (size - 1));
    for (own, exponents) in threads.zip(exponents.chunks(per_thread)) {
        for (index, &exponent) in exponents.iter().enumerate() {
            tile.extend_from_slice(&own[index * low..][..low]);
            let turned = u16::from_le_bytes([own[per_thread * low + index], exponent]);
            tile.extend_from_slice(&turned.rotate_right(1).to_le_bytes());
        }
    }
    dealt(&tile, WORD)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::runtime::packed::ENTRY;

    /// Values whose exponents lie within `spread` of one, but for a few.
    fn values(rng: &mut Rng, size: usize, spread: u32) -> Vec<u8> {
        let (lowest, mut bytes) = (rng.u32(..256), Vec::new());
        while bytes.len() < TILE {
            let exponent = (lowest + rng.u32(..spread)) % 256;
            let value = match (rng.u32(..), rng.u32(..50)) {
                (any, 0) => any,
                (any, _) => any & 0x807f_ffff | exponent << 23,
            };
            bytes.extend(&value.to_le_bytes()[4 - size..]);
        }
        bytes
    }

    #[test]
    fn every_bit_comes_back_and_no_tile_grows() {
        for seed in 0..120 {
            let mut rng = Rng::with_seed(seed);
            let (size, spread) = (2 << (seed % 2), 1 << rng.u32(..9));
            let mut source = values(&mut rng, size, spread);
            source.truncate(rng.usize(1..2 * TILE));
            let (form, lines) = pack(&source, size);
            assert_eq!(lines.len(), (form & 255) as usize * LINE, "seed {seed}");
            assert!(lines.len() < source.len() + LINE, "seed {seed}");
            let is_narrow = spread <= 8 && source.len() == TILE;
            assert!(!is_narrow || lines.len() < TILE, "seed {seed}");
            let back = unpack(form, &lines, size);
            assert!(back[..source.len()] == source, "seed {seed}");
        }
    }

    #[test]
    fn any_bytes_unpack_to_a_whole_tile() {
        for seed in 0..20 {
            let mut rng = Rng::with_seed(seed);
            let mut lines = vec![255; rng.usize(..256) * LINE];
            if seed > 9 {
                rng.fill(&mut lines);
            }
            let form = rng.u32(..) | CODED;
            assert_eq!(unpack(form, &lines, 2 << (seed % 2)).len(), TILE);
        }
    }

    #[test]
    #[ignore = "`.ci/run packed-kernels` runs it on the output of kernels/packed_test.cpp"]
    fn the_kernels_source_gives_the_same_bytes() {
        let file = std::fs::read(std::env::var("CUDA_PINNED_PACKED_CASES").unwrap()).unwrap();
        let number = |bytes: &[u8], index: usize| {
            bytemuck::pod_read_unaligned::<u64>(&bytes[index * ENTRY..][..ENTRY])
        };
        let (mut rest, mut coded) = (&file[..], 0);
        while !rest.is_empty() {
            let [is_f32, bytes, packed] = [0, 1, 2].map(|index| number(rest, index) as usize);
            let (source, after) = rest[3 * ENTRY..].split_at(bytes);
            let (packed, after) = after.split_at(packed);
            let data = &packed[packed.len() - number(packed, 0) as usize * LINE..];
            for (index, tile) in source.chunks(TILE).enumerate() {
                let (entry, (form, lines)) = (number(packed, 1 + index), pack(tile, 2 << is_f32));
                assert_eq!((entry >> 32) as u32, form, "tile {index} of {bytes} bytes");
                assert!(data[entry as u32 as usize * LINE..].starts_with(&lines));
                coded += usize::from(form & CODED != 0);
            }
            rest = after;
        }
        assert!(coded > 50, "only {coded} tiles were coded");
    }
}
