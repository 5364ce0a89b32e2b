//! `cudaHostAlloc` and its kin.
//!
//! Each of ours comes with a *token*: an allocation of libcudart's own, of one byte and with the
//! same flags. A call that would tell the two kinds apart is made on the token, so its answer, its
//! last error and its wait for running work are libcudart's.

use std::collections::BTreeMap;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::Mutex;

use cuda_pinned::{AllocOptions, PinnedBuf, query};

use crate::gpu::{Gpu, contain, is_owner, lock};
use crate::real::Call;
use crate::report::{Fate, count};
use crate::{Name, settings};

/// Below this the token costs about what is gained.
const LEAST: usize = 8 << 20;

/// `cudaHostAllocPortable` and `cudaHostAllocMapped`, which ours always are.
const MATCHED_FLAGS: u32 = 3;

struct Ours {
    buffer: PinnedBuf<u8>,
    token: usize,
    ordinal: usize,
}

/// By address.
static OURS: Mutex<BTreeMap<usize, Ours>> = Mutex::new(BTreeMap::new());

pub fn allocate(call: Call, flags: u32) -> i32 {
    let [place, bytes, ..] = call.arguments;
    let made = match () {
        _ if settings::get().is_off => Err(Fate::Off),
        _ if bytes < LEAST => Err(Fate::Small),
        _ if flags & !MATCHED_FLAGS != 0 => Err(Fate::Flags),
        _ if place == 0 => Err(Fate::Failed),
        _ => contain(|| make(call, bytes)),
    };
    count(
        made.as_ref().err().copied().unwrap_or(Fate::Allocated),
        bytes,
    );
    let Ok((mut buffer, ordinal)) = made else {
        return call.pass_on();
    };
    // SAFETY: these are the program's arguments, but for the size.
    let status = unsafe {
        call.runtime
            .call(call.name, [place, 1, flags as usize, 0, 0])
    };
    if status == 0 {
        let address = buffer.as_mut_ptr().expose_provenance();
        // SAFETY: libcudart has just written the token there.
        let token = unsafe { pointer::<usize>(place).replace(address) };
        lock(&OURS).insert(
            address,
            Ours {
                buffer,
                token,
                ordinal,
            },
        );
    }
    status
}

fn make(call: Call, bytes: usize) -> Result<(PinnedBuf<u8>, usize), Fate> {
    let gpu = Gpu::current().or_else(|fate| {
        // This frees nothing, and gives the thread the context that the program's call asks for.
        // SAFETY: it takes a pointer, which may be null.
        let bind = || unsafe { call.runtime.call(Name::cudaFree, [0; 5]) } == 0;
        if fate == Fate::NoContext && bind() {
            Gpu::current()
        } else {
            Err(fate)
        }
    })?;
    let options = AllocOptions::new().shared_across_fork(true);
    let buffer = options.alloc::<u8>(&gpu.device, bytes)?;
    // A kernel can use libcudart's at the host's address.
    let address = query(&gpu.device, buffer.as_ptr())?.device_address;
    match address == Some(buffer.as_ptr().addr() as u64) {
        true => Ok((buffer, gpu.device.ordinal())),
        false => Err(Fate::Failed),
    }
}

pub fn free(mut call: Call) -> i32 {
    let address = call.arguments[0];
    let Some(ours) = is_owner().then(|| lock(&OURS).remove(&address)).flatten() else {
        return call.pass_on();
    };
    call.arguments[0] = ours.token;
    let status = call.pass_on();
    if status == 0 {
        _ = contain(|| Ok(ours.buffer.free()?));
    } else {
        lock(&OURS).insert(address, ours);
    }
    status
}

/// For a call whose argument `at` is an address, with the size of a range at `size_at`.
pub fn ask_the_token(mut call: Call, at: usize, size_at: Option<usize>) -> i32 {
    let (start, bytes) = (
        call.arguments[at],
        size_at.map_or(1, |at| call.arguments[at]),
    );
    if is_owner()
        && let Some((address, ours)) = lock(&OURS).range(..start.saturating_add(bytes)).next_back()
        && address + ours.buffer.len() > start
    {
        call.arguments[at] = ours.token;
        size_at
            .into_iter()
            .for_each(|at| call.arguments[at] = bytes.min(1));
    }
    call.pass_on()
}

/// For a reset, which frees the tokens.
pub fn free_all(ordinal: usize) {
    let mut all = lock(&OURS);
    let (its, others) = std::mem::take(&mut *all)
        .into_iter()
        .partition(|(_, one)| one.ordinal == ordinal);
    *all = others;
    drop(all);
    drop::<BTreeMap<_, _>>(its);
}
