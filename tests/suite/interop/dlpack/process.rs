//! Deleters after `fork` and at exit.

use std::sync::Mutex;

use cuda_pinned::dlpack::{self, Export};
use cuda_pinned::{ErrorKind, alloc, register};
use cuda_pinned_rig::Rig;

use crate::fixture::{BYTES, Flag, Owner, eventually, refused};
use crate::harness::{Exit, Outcome};

cases![
    both(a_deleter_in_a_forked_child_leaks_in_silence).exits(Exit::silent),
    both(a_deleter_at_exit_is_silent).exits(Exit::silent),
];

fn a_deleter_in_a_forked_child_leaks_in_silence(rig: &Rig) -> Outcome {
    let (gpu, gone) = (rig.device(), Flag::default());
    gpu.on_drop_error(|error| eprintln!("{error}"));
    let tensor = Export::new().buffer(gpu, register(gpu, Owner::new(gone.on_drop()))?)?;
    let mut both = Some((tensor, alloc::<u8>(gpu, 1)?));
    crate::device::process::fork(|| {
        let (tensor, spare) = both.take().unwrap();
        drop(tensor);
        assert_eq!((gone.is_raised(), gpu.leaked_bytes()), (false, BYTES));
        refused(Export::new().buffer(gpu, spare), ErrorKind::Forked);
    });
    drop(both);
    eventually(|| gone.is_raised());
    Ok(())
}

fn a_deleter_at_exit_is_silent(rig: &Rig) -> Outcome {
    static LAST: Mutex<Option<dlpack::Tensor>> = Mutex::new(None);
    extern "C" fn drop_last() {
        drop(LAST.lock().unwrap().take());
    }
    let gpu = rig.device();
    gpu.on_drop_error(|error| eprintln!("{error}"));
    *LAST.lock()? = Some(Export::new().buffer(gpu, alloc::<u8>(gpu, BYTES)?)?);
    // SAFETY: the handler is a plain function that lives as long as the process.
    assert_eq!(unsafe { libc::atexit(drop_last) }, 0);
    std::process::exit(0)
}
