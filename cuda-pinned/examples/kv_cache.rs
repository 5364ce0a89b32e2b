//! A cache server's spill path. Each request is a tokio task that offloads its scattered 32 KiB
//! blocks from the GPU into buffers from a pool, and later restores them to other slots. Some
//! requests are cancelled in mid-flight, and their buffers go back to the pool by themselves.
//!
//! With `--packed` each request's blocks are packed into one smaller buffer on their way. With
//! `--sim` it needs no GPU.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["packed", "sim"] }
//! fastrand = "2"
//! tokio = { version = "1", features = ["macros", "rt", "sync"] }
//! ```

use std::error::Error;
use std::time::Duration;

use cuda_pinned::gather::{self, Piece, Plan};
use cuda_pinned::packed::{self, Format, Packed};
use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, DeviceBuf, DeviceView, ErrorKind, PinnedBuf, Pool, Stream};
use tokio::sync::{Semaphore, oneshot};

const BLOCK: usize = 32 << 10;
const BLOCKS_PER_REQUEST: usize = 16;
const REQUESTS: usize = 24;
const SLOTS: usize = REQUESTS * BLOCKS_PER_REQUEST;
/// The requests that the pool has room for.
const AT_ONCE: usize = 4;

/// A request takes its buffers one by one, so without this several could each hold a part of the
/// pool and wait for the rest.
static ADMISSION: Semaphore = Semaphore::const_new(AT_ONCE);

#[derive(Clone)]
struct Cache {
    stream: Stream,
    pool: Pool,
    /// The blocks as the model wrote them, and where they are restored to.
    old: DeviceView<u8>,
    new: DeviceView<u8>,
}

/// A request's blocks are interleaved with those of the others.
fn old_slot(request: usize, block: usize) -> usize {
    block * REQUESTS + request
}

fn new_slot(request: usize, block: usize) -> usize {
    SLOTS - 1 - old_slot(request, block)
}

/// One host buffer for each block.
fn plan(slot: impl Fn(usize) -> usize) -> Plan {
    let piece = |block| {
        Piece::new(BLOCK)
            .host(block, 0)
            .device(0, slot(block) * BLOCK)
    };
    (0..BLOCKS_PER_REQUEST).map(piece).collect()
}

async fn serve(
    cache: Cache,
    request: usize,
    offloading: oneshot::Sender<()>,
    wanted_again: oneshot::Receiver<()>,
) -> cuda_pinned::Result<()> {
    let _admitted = ADMISSION.acquire().await;
    let mut blocks: Vec<PinnedBuf<u8>> = Vec::new();
    for _ in 0..BLOCKS_PER_REQUEST {
        // This waits if the buffers of a cancelled request are still in flight.
        blocks.push(cache.pool.request(BLOCK).await?.dirty());
    }
    let from = plan(|block| old_slot(request, block));
    let offload = cache.stream.download_pieces([&cache.old], blocks, from)?;
    _ = offloading.send(());
    let blocks = offload.await?;

    _ = wanted_again.await;
    let to = plan(|block| new_slot(request, block));
    cache
        .stream
        .upload_pieces(blocks, [&cache.new], to)?
        .await?;
    Ok(())
}

async fn serve_packed(
    cache: Cache,
    request: usize,
    offloading: oneshot::Sender<()>,
    wanted_again: oneshot::Receiver<()>,
) -> cuda_pinned::Result<()> {
    let (stream, pool, blocks) = (&cache.stream, &cache.pool, 0..BLOCKS_PER_REQUEST);
    let from = Vec::from_iter(blocks.clone().map(|block| old_slot(request, block)));
    let offload = loop {
        match stream.download_packed_blocks(&cache.old, BLOCK, &from, Format::Bf16, pool) {
            // Wait until there is room, and try again.
            Err(error) if error.kind() == ErrorKind::PoolFull => {
                let room = Packed::room_for(BLOCKS_PER_REQUEST * BLOCK);
                drop(pool.request::<u8>(room).await?);
            }
            started => break started?,
        }
    };
    _ = offloading.send(());
    let packed = offload.await?;

    _ = wanted_again.await;
    let to = Vec::from_iter(blocks.map(|block| new_slot(request, block)));
    let restore = stream.upload_packed_blocks(packed, &cache.new, BLOCK, &to)?;
    restore.await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let gpu = &match std::env::args().any(|argument| argument == "--sim") {
        true => Sim::new().device(0)?,
        false => Device::open(0)?,
    };
    let packs = std::env::args().any(|argument| argument == "--packed");
    // Now, because loading later could wait for the model's kernels.
    match packs {
        true => packed::load_kernels(gpu)?,
        false => gather::load_kernel(gpu)?,
    }
    let limit = AT_ONCE * BLOCKS_PER_REQUEST * BLOCK;
    let cache = Cache {
        stream: Stream::new(gpu)?,
        pool: Pool::builder(gpu).limit(limit).build()?,
        old: DeviceBuf::zeroed(gpu, SLOTS * BLOCK)?.view(),
        new: DeviceBuf::zeroed(gpu, SLOTS * BLOCK)?.view(),
    };
    cache.pool.reserve(limit)?;
    // Values between -1 and 1, as bf16.
    let value = |_| (((fastrand::f32() * 2.0 - 1.0).to_bits() >> 16) as u16).to_le_bytes();
    let written = Vec::from_iter((0..SLOTS * BLOCK / 2).flat_map(value));
    cache.stream.scope(|s| s.upload(&written, &cache.old))?;

    let mut tasks = Vec::new();
    for request in 0..REQUESTS {
        let (offloading, is_offloading) = oneshot::channel();
        let (want_again, wanted_again) = oneshot::channel();
        let cache = cache.clone();
        let task = match packs {
            true => tokio::spawn(serve_packed(cache, request, offloading, wanted_again)),
            false => tokio::spawn(serve(cache, request, offloading, wanted_again)),
        };
        _ = is_offloading.await;
        if request % 3 == 1 {
            task.abort();
        }
        _ = want_again.send(());
        tasks.push(task);
    }

    let (mut expected, mut cancelled) = (vec![0; SLOTS * BLOCK], 0);
    for (request, task) in tasks.into_iter().enumerate() {
        match task.await {
            Err(error) if error.is_cancelled() => cancelled += 1,
            ended => {
                ended??;
                for block in 0..BLOCKS_PER_REQUEST {
                    let (from, to) = (old_slot(request, block), new_slot(request, block));
                    expected[to * BLOCK..][..BLOCK]
                        .copy_from_slice(&written[from * BLOCK..][..BLOCK]);
                }
            }
        }
    }
    let mut restored = vec![0; SLOTS * BLOCK];
    cache
        .stream
        .scope(|s| s.download(&cache.new, &mut restored))?;
    assert!(restored == expected, "other bytes came back");

    // It can give the whole limit only if no cancelled request has kept a buffer.
    let everything = cache.pool.request::<u8>(limit);
    drop(everything.wait(Duration::from_secs(10))?);
    println!(
        "{} requests of {BLOCKS_PER_REQUEST} blocks came back intact and {cancelled} were \
         cancelled, through {} KiB of pinned memory",
        REQUESTS - cancelled,
        cache.pool.stats().peak_pinned_bytes >> 10,
    );
    Ok(())
}
