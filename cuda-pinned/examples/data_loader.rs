//! Worker processes write batches into shared pinned memory. The parent uploads each as it comes,
//! and checks every byte. One worker is killed on the way, and the others take over its batch.
//!
//! The workers never touch CUDA. With `--sim` the parent needs no GPU either. It needs Linux.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["sim"] }
//! ```

#[cfg(unix)]
fn main() -> loader::Result<()> {
    let has = |flag: &str| std::env::args().any(|argument| argument == flag);
    if has("--worker") {
        return loader::work();
    }
    loader::load(&match has("--sim") {
        true => cuda_pinned::sim::Sim::new().device(0)?,
        false => cuda_pinned::Device::open(0)?,
    })
}

#[cfg(not(unix))]
fn main() -> cuda_pinned::Result<()> {
    // This says that the system has no such memory.
    cuda_pinned::SharedMemory::create(1).map(drop)
}

#[cfg(unix)]
mod loader {
    use std::io::{self, Read, Write};
    use std::os::fd::{AsFd, OwnedFd};
    use std::os::unix::net::UnixStream;
    use std::process::{Child, Command};
    use std::sync::Mutex;
    use std::time::Duration;
    use std::{env, thread};

    use cuda_pinned::{Device, DeviceBuf, SharedMemory, SharedPool, Stream};

    pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

    const WORKERS: usize = 4;
    const BATCHES: usize = 32;
    const SAMPLES: usize = 16;
    /// The values in one sample.
    const SAMPLE: usize = 16 << 10;
    const BATCH: usize = SAMPLES * SAMPLE;
    const BATCH_BYTES: usize = BATCH * size_of::<u32>();
    /// The worker that gets this batch first is killed while it has the block.
    const UNLUCKY_BATCH: usize = 9;

    /// Stands in for reading and decoding.
    fn sample(number: usize) -> Vec<u32> {
        let first = (number * SAMPLE) as u32;
        Vec::from_iter((first..first + SAMPLE as u32).map(|i| i.wrapping_mul(0x9e37_79b1)))
    }

    /// A worker. Its standard input is a socket to the parent.
    pub fn work() -> Result<()> {
        let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let memory = SharedMemory::receive(&socket)?;
        let mut order = [[0; size_of::<usize>()]; 2];
        while socket.read_exact(order.as_flattened_mut()).is_ok() {
            let [batch, offset] = order.map(usize::from_ne_bytes);
            for index in 0..SAMPLES {
                let values = sample(batch * SAMPLES + index);
                memory.write(offset + index * size_of_val(&values[..]), &values)?;
            }
            socket.write_all(b"!")?;
        }
        Ok(())
    }

    struct Worker {
        process: Child,
        socket: UnixStream,
    }

    impl Worker {
        fn start(memory: &SharedMemory) -> Result<Self> {
            let (socket, theirs) = UnixStream::pair()?;
            let process = Command::new(env::current_exe()?)
                .arg("--worker")
                .stdin(OwnedFd::from(theirs))
                .spawn()?;
            memory.send(&socket)?;
            Ok(Self { process, socket })
        }

        /// Has the batch written at `offset`. That number is all that the worker needs to know.
        fn fill(&mut self, batch: usize, offset: usize, kill: bool) -> io::Result<()> {
            let order = [batch, offset].map(usize::to_ne_bytes);
            self.socket.write_all(order.as_flattened())?;
            if kill {
                self.process.kill()?;
            }
            // A worker's death shows as the end of its socket.
            self.socket.read_exact(&mut [0])
        }

        /// Once this returns, the worker writes nothing more.
        fn stop(mut self) -> io::Result<()> {
            self.process.kill()?;
            self.process.wait().map(drop)
        }
    }

    struct Loader {
        pool: SharedPool,
        stream: Stream,
        dataset: DeviceBuf<u32>,
        /// Each batch that nobody has, and whether it is being tried for the first time.
        waiting: Mutex<Vec<(usize, bool)>>,
    }

    impl Loader {
        /// Keeps one worker busy. Gives it back unless it has died.
        fn feed(&self, mut worker: Worker) -> Result<Option<Worker>> {
            let next = || self.waiting.lock().unwrap().pop();
            while let Some((batch, first_try)) = next() {
                // This waits while every block is with a worker or on its way to the GPU.
                let block = self
                    .pool
                    .alloc_timeout(BATCH_BYTES, Duration::from_secs(30))?;
                let offset = block.shared_offset().expect("the pool's memory is shared");
                let kill = first_try && batch == UNLUCKY_BATCH;
                if let Err(error) = worker.fill(batch, offset, kill) {
                    println!("Lost the worker that had batch {batch}: {error}");
                    // The block goes back only after this, when nobody can still be writing it.
                    worker.stop()?;
                    self.waiting.lock().unwrap().push((batch, false));
                    return Ok(None);
                }
                let place = self.dataset.slice(batch * BATCH..(batch + 1) * BATCH)?;
                // A dropped transfer runs on, and its block returns to the pool when it ends.
                drop(self.stream.upload(block.cast::<u32>()?, place)?);
            }
            Ok(Some(worker))
        }
    }

    pub fn load(gpu: &Device) -> Result<()> {
        let memory = SharedMemory::create((WORKERS + 2) * BATCH_BYTES)?;
        let loader = &Loader {
            pool: SharedPool::new(gpu, memory.pin(gpu)?)?,
            stream: Stream::new(gpu)?,
            dataset: DeviceBuf::zeroed(gpu, BATCHES * BATCH)?,
            waiting: Mutex::new((0..BATCHES).rev().map(|batch| (batch, true)).collect()),
        };
        let mut workers: Vec<_> = (0..WORKERS)
            .map(|_| Worker::start(&memory))
            .collect::<Result<_>>()?;
        // A batch can come back after the other workers have found nothing left to do.
        while !loader.waiting.lock().unwrap().is_empty() {
            if workers.is_empty() {
                return Err("every worker has died".into());
            }
            workers = thread::scope(|threads| {
                let start = |worker| threads.spawn(move || loader.feed(worker));
                let feeders = Vec::from_iter(workers.into_iter().map(start));
                let ended = feeders.into_iter().map(|feeder| feeder.join().unwrap());
                ended.filter_map(Result::transpose).collect::<Result<_>>()
            })?;
        }
        let survivors = workers.len();
        workers.into_iter().try_for_each(Worker::stop)?;

        let back = cuda_pinned::alloc::<u32>(gpu, BATCHES * BATCH)?;
        let back = loader.stream.download(&loader.dataset, back)?.wait()?;
        for (number, values) in back.chunks(SAMPLE).enumerate() {
            assert!(values == sample(number), "sample {number} is wrong");
        }
        println!(
            "{BATCHES} batches arrived whole through {} MiB of shared memory, \
             and {survivors} of {WORKERS} workers lived",
            memory.len() >> 20
        );
        Ok(())
    }
}
