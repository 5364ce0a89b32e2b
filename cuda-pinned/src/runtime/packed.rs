//! The interface of `kernels/packed.cu`.

/// A tile's packed form is a whole number of these.
pub(crate) const LINE: usize = 128;
/// What one block packs in one turn.
pub(crate) const TILE: usize = 16384;
pub(crate) const THREADS: usize = 256;
/// The pieces of one launch.
pub(crate) const TABLE: usize = 4096;
/// The downloads that a device can have in flight.
pub(crate) const CURSORS: usize = 32768;
/// The size of a tile's entry, and of the count of lines before the first entry.
pub(crate) const ENTRY: usize = 8;

/// What one launch moves, as the kernels' parameter. `packed.cu` describes the fields.
#[derive(Clone, Debug)]
#[repr(C)]
pub(crate) struct Tiles {
    pub entries: u64,
    pub data: u64,
    pub spare: u64,
    pub device: u64,
    pub bytes: u64,
    pub piece_bytes: u64,
    pub first_piece: u64,
    pub first_tile: u32,
    pub end_tile: u32,
    pub part_start: u32,
    pub part_tiles: u32,
    pub near_lines: u32,
    pub lines: u32,
    pub is_f32: u32,
    pub cursor: u32,
    pub places: [u32; TABLE],
}

#[test]
fn the_kernels_have_the_same_constants_and_layout() {
    let (source, ptx) = (
        include_str!("../../kernels/packed.cu"),
        include_str!("../../kernels/packed.ptx"),
    );
    for (name, value) in [
        ("LINE", LINE),
        ("TILE", TILE),
        ("THREADS", THREADS),
        ("TABLE", TABLE),
        ("CURSORS", CURSORS),
    ] {
        assert!(source.contains(&format!("u32 {name} = {value};")), "{name}");
    }
    for name in ["pack", "unpack"] {
        let bytes = size_of::<Tiles>();
        assert!(ptx.contains(&format!("cuda_pinned_{name}_param_0[{bytes}]")));
    }
}
