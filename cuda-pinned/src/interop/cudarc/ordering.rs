//! Using device memory that is allocated, tracked and freed on a stream of its own: its home.
//!
//! Our work is spliced into the home stream: it follows what is there, and what comes later
//! follows it. That includes the free, so the owner may drop the memory as soon as the call has
//! returned, whether or not cudarc tracks events.
//!
//! If the home is the per-thread stream, the free goes on the stream of whichever thread drops the
//! memory, and no splice reaches that. So the call waits for its work.

use crate::device::Cuda;
use crate::error::Result;
use crate::transfer::{Event, Guard, Stream, Submission};

/// Both methods are called inside the context, while the home stream is not capturing.
pub(super) trait Tracked {
    /// Makes the home stream wait for the uses on other streams, and gives the address. It
    /// refuses a use that was captured into a graph.
    fn acquire(&mut self, cuda: &Cuda<'_>) -> Result<usize>;

    /// Notes a use that ends where the home stream now does.
    fn record(&mut self, cuda: &Cuda<'_>) -> Result<()>;
}

/// Has the submission's work follow the memory's earlier uses, and gives the address.
pub(super) fn follow(
    memory: &mut impl Tracked,
    home: &Stream,
    submission: &mut Submission<'_>,
) -> Result<usize> {
    let ours = submission.stream();
    let cuda = submission.cuda()?;
    if home.raw() == ours.raw() {
        return memory.acquire(cuda);
    }
    let at_home = home.enter()?;
    let address = memory.acquire(cuda)?;
    let ready = home.mark(&at_home, false)?;
    // SAFETY: the submission has entered its stream, which is live and not capturing.
    unsafe { ready.order_before(cuda, ours.raw()) }?;
    Ok(address)
}

/// As [`follow`], for memory that is borrowed for the call alone.
pub(super) fn bind<'a>(
    mut memory: impl Tracked + 'a,
    home: Stream,
    submission: &mut Submission<'a>,
) -> Result<usize> {
    let address = follow(&mut memory, &home, submission)?;
    let apart = home.raw() != submission.stream().raw();
    submission.guard(Borrowed {
        memory,
        home,
        apart,
    });
    Ok(address)
}

/// It is dropped unfinished only once the work has ended, and then there is nothing to tell.
struct Borrowed<M> {
    memory: M,
    home: Stream,
    apart: bool,
}

impl<M: Tracked> Guard for Borrowed<M> {
    fn finish(mut self: Box<Self>, done: &Event) -> Result<()> {
        if self.home.is_per_thread() {
            return done.wait();
        }
        let cuda = self.home.enter()?;
        if self.apart {
            // SAFETY: the home stream was just entered, so it is live and not capturing.
            unsafe { done.order_before(&cuda, self.home.raw()) }?;
        }
        self.memory.record(&cuda)
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::runtime::Direction;
    use crate::sim::{Failure, Sim};
    use crate::{DeviceBuf, ErrorKind, Failed, PinnedBuf, Transfer};

    const MOMENT: Duration = Duration::from_millis(20);

    /// Plays cudarc's slice, which cannot exist without a driver.
    struct Slice {
        memory: DeviceBuf<u8>,
        home: Stream,
        last_use: Option<Event>,
    }

    impl Tracked for &mut Slice {
        fn acquire(&mut self, _: &Cuda<'_>) -> Result<usize> {
            Ok(self.memory.device_address() as usize)
        }

        fn record(&mut self, _: &Cuda<'_>) -> Result<()> {
            self.last_use = Some(self.home.record()?);
            Ok(())
        }
    }

    fn setup() -> Result<(Sim, Stream, Slice)> {
        let sim = Sim::new();
        let gpu = sim.device(0)?;
        let slice = Slice {
            memory: DeviceBuf::zeroed(&gpu, 4)?,
            home: Stream::new(&gpu)?,
            last_use: None,
        };
        Ok((sim, Stream::new(&gpu)?, slice))
    }

    fn upload(
        stream: &Stream,
        slice: &mut Slice,
    ) -> Result<Transfer<PinnedBuf<u8>>, Failed<PinnedBuf<u8>>> {
        let host = PinnedBuf::from_slice(stream.device(), &[7; 4]).expect("four bytes fit");
        Transfer::start(stream, host, |submission, host| {
            let home = slice.home.clone();
            let device = bind(slice, home, submission)?;
            let host = host.as_ptr().expose_provenance();
            // SAFETY: both sides have four bytes, and the transfer owns the host's.
            unsafe { submission.copy(Direction::Up, host, device, 4) }
        })
    }

    #[test]
    fn a_copy_follows_the_earlier_work_of_the_home_stream() -> Result<()> {
        let (sim, stream, mut slice) = setup()?;
        let hold = sim.hold(&slice.home)?;
        let transfer = upload(&stream, &mut slice)?;
        assert!(!transfer.wait_timeout(MOMENT));
        hold.release();
        transfer.wait()?;
        Ok(())
    }

    #[test]
    fn the_home_stream_and_the_recorded_use_follow_the_copy() -> Result<()> {
        let (sim, stream, mut slice) = setup()?;
        let hold = sim.hold(&stream)?;
        let transfer = upload(&stream, &mut slice)?;
        let last_use = slice.last_use.take().expect("the use was recorded");
        assert!(!last_use.wait_timeout(MOMENT));
        hold.release();
        last_use.wait()?;
        assert!(transfer.is_done());
        Ok(())
    }

    #[test]
    fn a_copy_on_the_home_stream_needs_no_wait() -> Result<()> {
        let (sim, _, mut slice) = setup()?;
        upload(&slice.home.clone(), &mut slice)?.wait()?;
        assert!(slice.last_use.is_some());
        assert_eq!(sim.calls("cudaStreamWaitEvent"), 0);
        Ok(())
    }

    #[test]
    fn a_copy_of_memory_of_the_per_thread_stream_is_waited_for() -> Result<()> {
        let (sim, created, mut slice) = setup()?;
        slice.home = Stream::per_thread(created.device());
        for stream in [created, slice.home.clone()] {
            sim.launch(&stream, || std::thread::sleep(MOMENT))?;
            assert!(upload(&stream, &mut slice)?.is_done());
        }
        Ok(())
    }

    #[test]
    fn a_capturing_home_stream_is_refused_and_its_capture_survives() -> Result<()> {
        let (sim, stream, mut slice) = setup()?;
        sim.foreign().begin_capture(slice.home.as_raw())?;
        let (error, _) = upload(&stream, &mut slice).unwrap_err().into_parts();
        assert_eq!(error.kind(), ErrorKind::Capturing);
        sim.foreign().end_capture(slice.home.as_raw())?;
        assert_eq!(sim.calls("cudaMemcpyAsync"), 0);
        Ok(())
    }

    #[test]
    fn a_copy_that_the_home_stream_cannot_follow_is_waited_for() -> Result<()> {
        let (sim, stream, mut slice) = setup()?;
        let hold = sim.hold(&slice.home)?;
        let injected = sim.inject(Failure::of("cudaStreamWaitEvent").nth(2));
        std::thread::scope(|threads| {
            let call = threads.spawn(|| upload(&stream, &mut slice).is_err());
            std::thread::sleep(MOMENT);
            assert!(!call.is_finished());
            hold.release();
            assert!(call.join().expect("the call does not panic"));
        });
        assert!(injected.fired());
        Ok(())
    }
}
