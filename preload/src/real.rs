//! The functions that a call would have reached without this library.
//!
//! A process can hold several libcudarts, each with a last error of its own, so that depends on who
//! calls. Nothing here takes a lock of ours, since a forked child comes through too.

use std::ffi::CString;
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::{mem, ptr};

use crate::gpu::contain;
use crate::objects::{self, Object};
use crate::{NAMES, Name, loader};

/// `cudaErrorSharedObjectSymbolNotFound`, for a program that has no libcudart.
pub const NOT_FOUND: i32 = 302;

/// A function that only a whole libcudart is likely to define.
const MARK: usize = Name::cudaHostGetDevicePointer as usize;

pub type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> i32;

/// One call of the program's.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub runtime: &'a Runtime,
    pub name: Name,
    pub arguments: [usize; 5],
}

impl Call<'_> {
    pub fn pass_on(self) -> i32 {
        // SAFETY: the arguments are the program's own, for this function.
        unsafe { self.runtime.call(self.name, self.arguments) }
    }
}

/// The functions for the callers in one range of code.
#[derive(Clone)]
pub struct Runtime {
    callers: Range<usize>,
    /// Addresses, or zeros.
    functions: [usize; NAMES.len()],
}

struct Known {
    runtime: Runtime,
    next: *const Known,
}

/// Those whose functions can no longer be unloaded.
static KNOWN: AtomicPtr<Known> = AtomicPtr::new(ptr::null_mut());

/// What `RTLD_NEXT` last gave for each name. Only the loader knows which libraries are global.
static NEXT: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; NAMES.len()];

extern "C" fn ask_for_next() {
    for (next, name) in NEXT.iter().zip(NAMES) {
        // SAFETY: the handle is `RTLD_NEXT`.
        let address = unsafe { loader::symbol(libc::RTLD_NEXT, name) };
        next.store(address, Ordering::Relaxed);
    }
    // SAFETY: it takes no arguments. The program must not find a message of ours.
    unsafe { libc::dlerror() };
}

/// So that other preloaded libraries get even the calls that are made while the loader is busy.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = ask_for_next;

impl Runtime {
    #[inline]
    pub fn known(caller: usize) -> Option<&'static Self> {
        let mut next = KNOWN.load(Ordering::Acquire).cast_const();
        // SAFETY: the list holds leaked values, which never change once they are in it.
        while let Some(known) = unsafe { next.as_ref() } {
            if known.runtime.callers.contains(&caller) {
                return Some(&known.runtime);
            }
            next = known.next;
        }
        None
    }

    /// For a caller that is not known yet. If the loader is busy, the answer serves this call
    /// alone, during which the caller's own libraries stay loaded.
    #[cold]
    pub fn find(caller: usize) -> Option<Self> {
        let find = || {
            let (found, _) = Self::look_up(caller)?;
            loader::errand(move || Self::learn(caller));
            Some(Self::known(caller).cloned().unwrap_or(found))
        };
        contain(|| Ok(find())).ok()?
    }

    /// The functions, and the files that they are in.
    fn look_up(caller: usize) -> Option<(Self, Vec<CString>)> {
        objects::with_all(|all| {
            let holder = |address| all.iter().find(|one| one.segment_at(address).is_some());
            let next = |index: usize| {
                let address = NEXT[index].load(Ordering::Relaxed);
                // The library that it was found in may have been unloaded since.
                let object = holder(address).filter(|one| one.function(NAMES[index]).is_some())?;
                Some((object, address))
            };
            let calling = holder(caller);
            let global = next(MARK).map(|(object, _)| object);
            let linked = |calling| {
                let own = Object::provider(calling, all, NAMES[MARK])?;
                // The loader prefers a global libcudart of the same version, if it was there first.
                let is_first = |one| ptr::from_ref(one) < ptr::from_ref(calling);
                let preferred =
                    global.filter(|&one| is_first(one) && one.version() == own.version());
                preferred.or(Some(own))
            };
            let cudart = calling
                .and_then(linked)
                .or(global)
                .or_else(|| all.iter().find(|one| is_cudart(one)))?;
            let mut files = vec![cudart.file.to_owned()];
            let function = |index| match next(index) {
                // Another preloaded library stands between this one and every libcudart.
                Some((between, address)) if !is_cudart(between) => {
                    files.push(between.file.to_owned());
                    address
                }
                _ => cudart.function(NAMES[index]).unwrap_or(0),
            };
            let callers = calling.and_then(|calling| calling.segment_at(caller));
            let found = Self {
                callers: callers.unwrap_or(caller..caller + 1),
                functions: std::array::from_fn(function),
            };
            Some((found, files))
        })
    }

    /// Keeps a caller's functions loaded, and then makes them known. It is an errand.
    fn learn(caller: usize) {
        ask_for_next();
        if Self::known(caller).is_none()
            && let Some((_, files)) = Self::look_up(caller)
            && files.iter().all(|file| loader::keep(file).is_some())
            // One of them may have been loaded anew before it was kept.
            && let Some((runtime, kept)) = Self::look_up(caller)
            && kept == files
        {
            // Errands run one at a time, so nothing else changes the list.
            let next = KNOWN.load(Ordering::Acquire).cast_const();
            let first = Box::into_raw(Box::new(Known { runtime, next }));
            KNOWN.store(first, Ordering::Release);
        }
    }

    /// # Safety
    /// As the C function `name`, for its own arguments. It ignores the others.
    pub unsafe fn call(&self, name: Name, [a, b, c, d, e]: [usize; 5]) -> i32 {
        // SAFETY: the address is of the function of that name, and the rest is the caller's promise.
        unsafe {
            function_at(self.functions[name as usize]).map_or(NOT_FOUND, |real| real(a, b, c, d, e))
        }
    }
}

/// # Safety
/// `address` is zero, or that of a C function.
#[inline]
pub unsafe fn function_at(address: usize) -> Option<Function> {
    // SAFETY: the caller's promise.
    unsafe { mem::transmute::<usize, Option<Function>>(address) }
}

/// A wheel may have given its copy a longer name.
fn is_cudart(object: &Object<'_>) -> bool {
    let name = object.file_name();
    name.starts_with(b"libcudart.") || name.starts_with(b"libcudart-")
}
