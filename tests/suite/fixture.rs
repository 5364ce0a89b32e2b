//! What the cases of memory and transfers start from.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use cuda_pinned::sim::Sim;
use cuda_pinned::{
    DeviceBuf, DeviceView, Error, ErrorKind, Exclusive, Failed, MemoryKind, PinnedBuf, Result,
    StableMemory, Stream,
};
use cuda_pinned_rig::{Rig, data};

pub const LEN: usize = 1000;
pub const BYTES: usize = LEN * size_of::<u32>();
pub const PAGE: usize = 4096;
/// How long a stream is held when the case itself is to block on it.
pub const MOMENT: Duration = Duration::from_millis(30);

/// A stream, `LEN` pinned values of seed 1, and as many zeroes on the device.
pub fn setup(rig: &Rig) -> Result<(Stream, PinnedBuf<u32>, DeviceBuf<u32>)> {
    let gpu = rig.device();
    let host = PinnedBuf::from_slice(gpu, &values())?;
    Ok((Stream::new(gpu)?, host, DeviceBuf::zeroed(gpu, LEN)?))
}

pub fn values() -> Vec<u32> {
    data::random(LEN, 1)
}

/// What the device memory holds once `stream` has finished.
pub fn read<T: bytemuck::Pod>(stream: &Stream, dev: &DeviceView<T>) -> Result<Vec<T>> {
    let mut host = vec![T::zeroed(); dev.len()];
    stream.scope(|s| s.download(dev, &mut host))?;
    Ok(host)
}

pub fn sim(rig: &Rig) -> &Sim {
    rig.as_sim().expect("this case is for the simulator")
}

pub fn is_pinned<T>(rig: &Rig, ptr: *const T) -> Result<bool> {
    Ok(cuda_pinned::query(rig.device(), ptr)?.kind == MemoryKind::Pinned)
}

#[track_caller]
pub fn kind<T>(result: Result<T, impl Into<Error>>) -> ErrorKind {
    let error = result.err().expect("the call was to fail");
    error.into().kind()
}

/// The value that a call gave back when it failed with `expected`.
#[track_caller]
pub fn refused<T, B>(result: Result<T, Failed<B>>, expected: ErrorKind) -> B {
    let (error, value) = result.err().expect("the call was to fail").into_parts();
    assert_eq!(error.kind(), expected, "{error}");
    value.expect("the value was to come back")
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Unwinds as `panic!` does, and prints nothing.
pub fn unwind<T>() -> T {
    resume_unwind(Box::new("on purpose"))
}

pub fn unwinds<T>(code: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(code)).is_err_and(|panic| panic.is::<&str>())
}

/// Ordinary memory that starts a page.
#[repr(C, align(4096))]
pub struct Pages(pub [u8; 4 * PAGE]);

impl Pages {
    pub fn random() -> Box<Self> {
        let mut pages = Box::new(Self([0; 4 * PAGE]));
        data::fill(&mut pages.0, 2);
        pages
    }
}

/// Runs a closure when it is dropped.
pub struct OnDrop<'a>(Option<Box<dyn FnOnce() + Send + Sync + 'a>>);

impl<'a> OnDrop<'a> {
    pub fn new(action: impl FnOnce() + Send + Sync + 'a) -> Self {
        Self(Some(Box::new(action)))
    }
}

impl Drop for OnDrop<'_> {
    fn drop(&mut self) {
        if let Some(action) = self.0.take() {
            action();
        }
    }
}

/// Raised by a drop or by a wake-up.
#[derive(Clone, Default)]
pub struct Flag(Arc<AtomicBool>);

impl Flag {
    pub fn on_drop(&self) -> OnDrop<'static> {
        let flag = self.clone();
        OnDrop::new(move || flag.raise())
    }

    pub fn raise(&self) {
        self.0.store(true, SeqCst);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(SeqCst)
    }

    pub fn waker(&self) -> Waker {
        let flag = self.clone();
        waker(move || flag.raise())
    }
}

/// A user's owner of [`values`], with a destructor.
pub struct Owner<'a> {
    values: Vec<u32>,
    _on_drop: OnDrop<'a>,
}

impl<'a> Owner<'a> {
    pub fn new(on_drop: OnDrop<'a>) -> Self {
        Self {
            values: values(),
            _on_drop: on_drop,
        }
    }
}

// SAFETY: the vector's heap memory is the owner's alone, and stays put.
unsafe impl StableMemory for Owner<'_> {
    type Item = u32;
    type Access = Exclusive;

    fn memory(&mut self) -> NonNull<[u32]> {
        NonNull::from(&mut self.values[..])
    }
}

/// `LEN` values of another library's device memory, whose owner also holds `extra`.
pub fn foreign_view(
    rig: &Rig,
    extra: impl Send + 'static,
) -> Result<DeviceView<u32>, Box<dyn std::error::Error>> {
    let memory = rig.foreign_memory(BYTES)?;
    // SAFETY: the owner keeps `LEN` values of the primary context alive.
    let view =
        unsafe { DeviceView::from_raw(rig.device(), memory.address(), LEN, (memory, extra)) };
    Ok(view.map_err(Error::from)?)
}

pub fn waker(wake: impl Fn() + Send + Sync + 'static) -> Waker {
    struct Closure<F>(F);

    impl<F: Fn()> Wake for Closure<F> {
        fn wake(self: Arc<Self>) {
            (self.0)();
        }
    }

    Arc::new(Closure(wake)).into()
}

pub fn is_pending(future: &mut (impl Future + Unpin), waker: &Waker) -> bool {
    pin!(future)
        .poll(&mut Context::from_waker(waker))
        .is_pending()
}

/// An executor that polls only when woken, so a lost wake-up hangs it.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let mut future = pin!(future.into_future());
    loop {
        let (woken, thread): (Flag, Thread) = (Flag::default(), thread::current());
        let flag = woken.clone();
        let waker = waker(move || {
            flag.raise();
            thread.unpark();
        });
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        while !woken.is_raised() {
            thread::park();
        }
    }
}

/// Does `work` on another thread, which has ended when this returns.
pub fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|threads| threads.spawn(work).join().unwrap())
}
