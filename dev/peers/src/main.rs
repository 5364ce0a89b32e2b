//! A worker of `dev/peers/peers.py`, which describes the jobs and the lines that this prints.

mod jobs;
mod ours;
mod theirs;

use std::env;
use std::fs::File;

use anyhow::{Result, bail};

/// Where the data starts in the file.
const HEADER: usize = 4096;
const PIECE: usize = 4096;

/// The ways to do one job, by name. Each returns once the work is done.
type Ways<F> = Vec<(&'static str, F)>;
type Up<P, Source> = fn(&mut P, &Source) -> Result<()>;
type Down<P> = fn(&mut P, &mut [u8]) -> Result<()>;
type DownNew<P> = fn(&mut P) -> Result<Vec<u8>>;
type Scatter<P> = Box<dyn FnMut(&mut P) -> Result<()>>;

/// A library, with a device buffer and a pinned one of the same size.
trait Peer: Sized {
    type Pinned;
    /// The names of [`alloc`](Self::alloc), [`recycle`](Self::recycle) and the pinned copies.
    const ALLOC: &str;
    const RECYCLE: &str;
    const PINNED_UP: &str;
    const PINNED_DOWN: &str;

    fn new(bytes: usize) -> Result<Self>;
    fn about(&self) -> Result<String>;
    fn alloc(&self, bytes: usize) -> Result<Self::Pinned>;
    fn bytes(pinned: &mut Self::Pinned) -> Result<&mut [u8]>;
    /// Gets pinned memory and returns it.
    fn recycle(&self, bytes: usize) -> Result<()>;
    fn pinned(&mut self) -> Result<&mut [u8]>;
    fn pinned_up(&mut self) -> Result<()>;
    fn pinned_down(&mut self) -> Result<()>;
    fn up() -> Ways<Up<Self, [u8]>>;
    fn down() -> Ways<Down<Self>>;
    fn down_new() -> Ways<DownNew<Self>>;
    fn file() -> Ways<Up<Self, File>>;
    /// Each pair is a piece's offset in the pinned buffer and on the device.
    fn pieces(&mut self, offsets: &[(usize, usize)]) -> Result<Ways<Scatter<Self>>>;
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let [library, part, path] = &arguments[..] else {
        bail!("usage: peers-rust LIBRARY PART FILE; dev/peers/peers.py runs this");
    };
    let file = File::open(path)?;
    match library.as_str() {
        "cuda-pinned" => jobs::run::<ours::Ours<false>>(part, &file),
        "simulator" => jobs::run::<ours::Ours<true>>(part, &file),
        "cudarc" => jobs::run::<theirs::Cudarc>(part, &file),
        _ => bail!("there is no library {library:?}; there are: cuda-pinned, simulator, cudarc"),
    }
}
