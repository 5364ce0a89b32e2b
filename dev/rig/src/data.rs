//! Seeded test data, and comparing it.

#![forbid(unsafe_code)]

use bytemuck::Pod;

/// SplitMix64's output for one position. It needs no earlier value, so loops over it vectorise.
fn word(seed: u64, index: u64) -> u64 {
    let mut z = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// Writes the seed's bytes from the `first` word on.
fn fill_from(bytes: &mut [u8], seed: u64, first: u64) {
    let (words, tail) = bytes.as_chunks_mut::<8>();
    for (out, index) in words.iter_mut().zip(first..) {
        *out = word(seed, index).to_le_bytes();
    }
    tail.copy_from_slice(&word(seed, first + words.len() as u64).to_le_bytes()[..tail.len()]);
}

/// Fills `values` with random bits that depend on the seed alone. Floats may be NaN.
pub fn fill<T: Pod>(values: &mut [T], seed: u64) {
    fill_from(bytemuck::cast_slice_mut(values), seed, 0);
}

/// `len` values as [`fill`] makes them.
pub fn random<T: Pod>(len: usize, seed: u64) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    fill(&mut values, seed);
    values
}

/// How data differs from what was expected.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Mismatch {
    /// The lengths, in bytes.
    #[error("got {got} bytes, expected {expected}")]
    Length { got: usize, expected: usize },
    /// The first byte that differs.
    #[error("byte {offset} is {got:#04x}, expected {expected:#04x}")]
    Byte {
        offset: usize,
        got: u8,
        expected: u8,
    },
}

/// Compares bit for bit, at the speed of `memcmp`.
///
/// # Errors
///
/// The first difference.
pub fn compare<T: Pod>(got: &[T], expected: &[T]) -> Result<(), Mismatch> {
    compare_at(bytemuck::cast_slice(got), bytemuck::cast_slice(expected), 0)
}

/// Checks that `values` are what [`fill`] makes of `seed`, with no second copy in memory.
///
/// # Errors
///
/// The first difference.
pub fn check<T: Pod>(values: &[T], seed: u64) -> Result<(), Mismatch> {
    const STEP: usize = 16 << 10;
    let mut expected = [0; STEP];
    for (index, got) in bytemuck::cast_slice::<T, u8>(values)
        .chunks(STEP)
        .enumerate()
    {
        let expected = &mut expected[..got.len()];
        fill_from(expected, seed, (index * STEP / 8) as u64);
        compare_at(got, expected, index * STEP)?;
    }
    Ok(())
}

fn compare_at(got: &[u8], expected: &[u8], base: usize) -> Result<(), Mismatch> {
    if got == expected {
        return Ok(());
    }
    Err(match got.iter().zip(expected).position(|(a, b)| a != b) {
        Some(index) if got.len() == expected.len() => Mismatch::Byte {
            offset: base + index,
            got: got[index],
            expected: expected[index],
        },
        _ => Mismatch::Length {
            got: got.len(),
            expected: expected.len(),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_byte_is_found_wherever_it_is() {
        let good = random::<u8>(40_003, 7);
        assert_eq!(check(&good, 7), Ok(()));
        assert!(check(&good, 8).is_err());
        for at in [0, 16_384, 40_002] {
            let mut bad = good.clone();
            bad[at] ^= 1;
            assert!(matches!(check(&bad, 7), Err(Mismatch::Byte { offset, .. }) if offset == at));
            assert_eq!(compare(&bad, &good), check(&bad, 7));
        }
        assert!(matches!(
            compare(&good[1..], &good),
            Err(Mismatch::Length { .. })
        ));
    }
}
