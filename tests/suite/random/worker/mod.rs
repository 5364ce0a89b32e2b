//! One thread's operations. Its model of device memory is a `Vec`, written in stream order.

mod actions;
mod futures;
mod graphs;
mod offload;

use std::error::Error;
use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cuda_pinned::{
    DeviceBuf, DeviceView, HostSource, PinnedBuf, Pool, Ring, SharedPool, Stager, Stream, Transfer,
    gather, packed,
};
use cuda_pinned_rig::{Rig, data};
use fastrand::Rng;

use crate::fixture::{Flag, PAGE, block_on, eventually, is_pending};
use crate::harness::Outcome;

const DEVICE_BYTES: usize = 1 << 20;
/// The most that a thread, or the mailbox, leaves for later.
const BACKLOG: usize = 8;
const LONG: Duration = Duration::from_secs(60);

type Action<'a> = fn(&mut Worker<'a>) -> Outcome;
/// Ends something that was begun earlier, and checks its bytes.
type Later = Box<dyn FnOnce(&mut Rng) -> Outcome + Send>;

/// What all the threads use at once.
pub struct Shared {
    rig: Rig,
    pool: Pool,
    shared_pool: Option<SharedPool>,
    stager: Stager,
    ring: Ring<u8>,
    /// Random bytes, of which each operation takes a different part.
    noise: Arc<PinnedBuf<u8>>,
    mailbox: Mutex<Vec<Later>>,
}

impl Shared {
    pub fn new(rig: &Rig, threads: usize) -> Result<Self, Box<dyn Error>> {
        let gpu = rig.device();
        gather::load_kernel(gpu)?;
        packed::load_kernels(gpu)?;
        let pool = Pool::builder(gpu).limit((threads + 1) * 2 * BACKLOG * DEVICE_BYTES);
        let noise = PinnedBuf::from_slice(gpu, &data::random(2 * DEVICE_BYTES, 0))?;
        let stager = Stager::builder(gpu).pinned_bytes(16 << 20).threads(3);
        let stager = stager.build()?;
        // Starts the workers now, which last.
        let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, noise.len())?);
        stager.upload(&stream, &Vec::from(&noise[..]), &dev)?;
        data::compare(&stager.download_vec(&stream, &dev)?, &noise)?;
        Ok(Self {
            rig: rig.clone(),
            pool: pool.slab_size(2 << 20).build()?,
            shared_pool: offload::shared_pool(gpu, threads)?,
            stager,
            ring: Ring::new(gpu, threads.div_ceil(2), PAGE)?,
            noise: Arc::new(noise),
            mailbox: Mutex::default(),
        })
    }

    /// Once the threads have ended, every block must find its way back to the pool.
    pub fn finish(&self) -> Outcome {
        let mail = mem::take(&mut *self.mailbox.lock().unwrap());
        (mail.into_iter()).try_for_each(|later| later(&mut Rng::with_seed(0)))?;
        eventually(|| {
            self.rig.device().reclaim();
            self.pool.trim().unwrap();
            let mut shared = self.shared_pool.iter();
            self.pool.stats().pinned_bytes == 0 && shared.all(|pool| pool.stats().used_bytes == 0)
        });
        Ok(data::check(&self.noise, 0)?)
    }
}

pub struct Worker<'a> {
    shared: &'a Shared,
    rng: Rng,
    /// All work goes on the first. The second takes over now and then.
    streams: [Stream; 2],
    dev: DeviceBuf<u8>,
    model: Vec<u8>,
    backlog: Vec<Later>,
    steps: usize,
}

/// Ends a transfer in one of the ways that there are, and checks the buffer if it comes back.
fn end<B: Send + 'static, A>(
    rng: &mut Rng,
    mut transfer: Transfer<B, A>,
    check: impl FnOnce(B) -> Outcome,
) -> Outcome {
    match rng.u8(..10) {
        0 => drop(transfer),
        // A future that is polled and then cancelled.
        1 => _ = is_pending(&mut transfer, &Flag::default().waker()),
        2 => check(block_on(transfer)?)?,
        3 => {
            assert!(transfer.wait_timeout(LONG) && transfer.is_done());
            check(transfer.wait()?)?;
        }
        _ => check(transfer.wait()?)?,
    }
    Ok(())
}

impl<'a> Worker<'a> {
    pub fn new(shared: &'a Shared, seed: u64) -> Result<Self, Box<dyn Error>> {
        let gpu = shared.rig.device();
        Ok(Self {
            shared,
            rng: Rng::with_seed(seed),
            streams: [Stream::new(gpu)?, Stream::new(gpu)?],
            dev: DeviceBuf::zeroed(gpu, DEVICE_BYTES)?,
            model: vec![0; DEVICE_BYTES],
            backlog: Vec::new(),
            steps: 0,
        })
    }

    pub fn step(&mut self) -> Outcome {
        let mut roll = self
            .rng
            .u32(..Self::ACTIONS.iter().map(|a| a.0).sum::<u32>());
        let drawn = Self::ACTIONS.iter().find(|(weight, ..)| {
            let hit = roll < *weight;
            roll = roll.saturating_sub(*weight);
            hit
        });
        // Each action once at the start, so that a short run has the rare ones too.
        let (_, name, action) = Self::ACTIONS.get(self.steps).or(drawn).unwrap();
        self.steps += 1;
        action(self).map_err(|error| format!("{name}: {error}"))?;
        while self.backlog.len() > BACKLOG {
            let later = self.backlog.swap_remove(self.rng.usize(..BACKLOG));
            later(&mut self.rng).map_err(|error| format!("of the backlog: {error}"))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Outcome {
        (self.backlog.drain(..)).try_for_each(|later| later(&mut self.rng))?;
        self.check_all()
    }

    fn check_all(&self) -> Outcome {
        let all = self.shared.stager.download_vec(self.stream(), &self.dev)?;
        Ok(data::compare(&all, &self.model)?)
    }

    fn stream(&self) -> &Stream {
        &self.streams[0]
    }

    /// Mostly small, sometimes empty, and now and then large enough for the stager's workers.
    fn len(&mut self) -> usize {
        let most = match self.rng.u16(..200) {
            0 => DEVICE_BYTES,
            1..10 => 64 << 10,
            10..30 => 4,
            _ => PAGE,
        };
        self.rng.usize(..=most)
    }

    fn noise(&mut self, len: usize) -> &'a [u8] {
        let start = self.rng.usize(..DEVICE_BYTES);
        &self.shared.noise[start..start + len]
    }

    fn place(&mut self, len: usize) -> (Range<usize>, DeviceView<u8>) {
        let start = self.rng.usize(..=DEVICE_BYTES - len);
        let range = start..start + len;
        (range.clone(), self.dev.slice(range).unwrap())
    }

    /// Somewhere for `bytes` to go, which the model has from now on.
    fn target(&mut self, bytes: &[u8]) -> DeviceView<u8> {
        let (range, view) = self.place(bytes.len());
        self.model[range].copy_from_slice(bytes);
        view
    }

    /// A block of the pool that holds `bytes`.
    fn block(&mut self, bytes: &[u8]) -> Result<PinnedBuf<u8>, Box<dyn Error>> {
        let request = || self.shared.pool.request::<u8>(bytes.len());
        let unfilled = match self.rng.u8(..8) {
            0 => block_on(request())?,
            1 => request().align(PAGE).wait(LONG)?,
            2 => {
                is_pending(&mut request().into_future(), &Flag::default().waker());
                request().wait(LONG)?
            }
            _ => request().now().or_else(|_| request().wait(LONG))?,
        };
        if self.rng.bool() {
            return Ok(unfilled.copy_from(bytes)?);
        }
        let mut block = unfilled.zeroed();
        data::compare(&block, &vec![0; bytes.len()])?;
        block.copy_from_slice(bytes);
        Ok(block)
    }

    fn any_block(&mut self) -> Result<PinnedBuf<u8>, Box<dyn Error>> {
        let len = self.len();
        let bytes = self.noise(len);
        self.block(bytes)
    }

    fn expect_later<B, A>(&mut self, transfer: Transfer<B, A>, expected: Vec<u8>) -> Outcome
    where
        B: AsRef<[u8]> + Send + 'static,
        A: 'static,
        Transfer<B, A>: Send,
    {
        let check = move |back: B| Ok(data::compare(back.as_ref(), &expected)?);
        (self.backlog).push(Box::new(move |rng| end(rng, transfer, check)));
        Ok(())
    }

    fn send(&mut self, source: impl HostSource<u8> + AsRef<[u8]>) -> Outcome {
        let (bytes, target) = (source.as_ref().to_vec(), self.target(source.as_ref()));
        let upload = self.stream().upload(source, target)?;
        self.expect_later(upload, bytes)
    }
}
