//! Events, as a real subscriber prints them. Each case has a process of its own, since `tracing`
//! remembers for all threads whether anyone listens.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use cuda_pinned::sim::Failure;
use cuda_pinned::{CudaError, Pool, gather, register};
use cuda_pinned_rig::Rig;
use tracing::Level;

use crate::fixture::{BYTES, setup, sim, unwind, values};
use crate::harness::Outcome;

cases![
    sim(pinning_and_releasing_are_told_with_their_sizes).own_process(),
    sim(pool_growth_is_told_and_the_hot_paths_are_silent).own_process(),
    sim(fallbacks_are_told_with_their_causes).own_process(),
    sim(a_subscriber_may_use_the_pool_and_panic).own_process(),
];

struct Lines<F>(Arc<F>);

impl<F: Fn(&str)> Write for Lines<F> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        (self.0)(&String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn subscribe(on_line: impl Fn(&str) + Send + Sync + 'static) -> impl Sized {
    let on_line = Arc::new(on_line);
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(Level::TRACE)
        .with_writer(move || Lines(on_line.clone()));
    tracing::subscriber::set_default(subscriber.finish())
}

/// Gives what has been printed since it was last called.
fn listen() -> impl Fn() -> String {
    let log = Arc::new(Mutex::new(String::new()));
    let writer = log.clone();
    let subscribed = subscribe(move |line| writer.lock().unwrap().push_str(line));
    move || {
        let _keep = &subscribed;
        std::mem::take(&mut *log.lock().unwrap())
    }
}

#[track_caller]
fn assert_has(log: &str, wanted: &str) {
    assert!(log.contains(wanted), "no {wanted:?} in:\n{log}");
}

fn pinning_and_releasing_are_told_with_their_sizes(rig: &Rig) -> Outcome {
    let heard = listen();
    let pinned = register(rig.device(), values())?;
    assert_has(
        &heard(),
        &format!("DEBUG cuda_pinned: pinned device=0 bytes={BYTES} "),
    );
    drop(pinned);
    assert_has(
        &heard(),
        &format!("released device=0 bytes={BYTES} seconds="),
    );
    Ok(())
}

fn pool_growth_is_told_and_the_hot_paths_are_silent(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let pool = Pool::builder(rig.device()).limit(4 << 20).build()?;
    let heard = listen();
    drop(pool.alloc::<u32>(host.len())?);
    let pinned = pool.stats().pinned_bytes;
    assert_has(
        &heard(),
        &format!("pool grew device=0 bytes={pinned} pinned_bytes={pinned}"),
    );
    stream.download(&dev, pool.alloc(host.len())?)?.wait()?;
    assert_eq!(heard(), "");
    Ok(())
}

fn fallbacks_are_told_with_their_causes(rig: &Rig) -> Outcome {
    let heard = listen();
    sim(rig).inject(Failure::of("cudaHostRegister").error(CudaError::NotSupported));
    cuda_pinned::alloc::<u8>(rig.device(), BYTES)?;
    let log = heard();
    assert_has(&log, "WARN cuda_pinned: falling back on cudaHostAlloc");
    assert_has(&log, "cudaErrorNotSupported");

    sim(rig).inject(Failure::of("cuModuleLoadData"));
    assert!(gather::load_kernel(rig.device()).is_err());
    assert_has(&heard(), "falling back on gathering without the kernel");
    Ok(())
}

fn a_subscriber_may_use_the_pool_and_panic(rig: &Rig) -> Outcome {
    let pool = Pool::builder(rig.device()).limit(4 << 20).build()?;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (same_pool, stats) = (pool.clone(), seen.clone());
    let _subscribed = subscribe(move |_| {
        stats.lock().unwrap().push(same_pool.stats());
        unwind()
    });
    drop(pool.alloc::<u8>(BYTES)?);
    pool.trim()?;
    assert_eq!(pool.stats().pinned_bytes, 0);
    assert!(seen.lock().unwrap().len() >= 3);
    Ok(())
}
