//! The functions that a call would have reached without this library.
//!
//! A process can hold several libcudarts, each with a last error of its own, so that depends on who
//! calls. Nothing here takes a lock of ours, since a forked child comes through too.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr, slice};

use crate::{NAMES, Name};

/// `cudaErrorSharedObjectSymbolNotFound`, for a program that has no libcudart.
pub const NOT_FOUND: i32 = 302;

/// A function that only a whole libcudart is likely to define.
const MARK: &CStr = c"cudaHostGetDevicePointer";

pub type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> i32;

/// One call of the program's.
#[derive(Clone, Copy)]
pub struct Call {
    pub runtime: &'static Runtime,
    pub name: Name,
    pub arguments: [usize; 5],
}

impl Call {
    pub fn pass_on(self) -> i32 {
        // SAFETY: the arguments are the program's own, for this function.
        unsafe { self.runtime.call(self.name, self.arguments) }
    }
}

/// The functions for the callers in one range of code.
pub struct Runtime {
    callers: Range<usize>,
    functions: [Option<Function>; NAMES.len()],
    next: *const Runtime,
}

static KNOWN: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());

impl Runtime {
    #[inline]
    pub fn of(caller: usize) -> Option<&'static Self> {
        let mut next = KNOWN.load(Ordering::Acquire).cast_const();
        // SAFETY: the list holds leaked values, which never change once they are in it.
        while let Some(known) = unsafe { next.as_ref() } {
            if known.callers.contains(&caller) {
                return Some(known);
            }
            next = known.next;
        }
        Self::find(caller)
    }

    #[cold]
    fn find(caller: usize) -> Option<&'static Self> {
        let object = find_object(|_, code| code.contains(&caller));
        let (file, callers) = object.unwrap_or((ptr::null(), caller..caller + 1));
        // SAFETY: the names are the loader's own, of objects that stay while their code is called.
        let cudart = unsafe {
            let handle = opened(file);
            let linked = symbol(handle, MARK);
            if !handle.is_null() {
                libc::dlclose(handle);
            }
            let holder = |address: usize| find_object(|_, code| code.contains(&address));
            let cudart = holder(linked)
                .or_else(|| holder(symbol(libc::RTLD_NEXT, MARK)))
                .or_else(|| find_object(|file, _| is_cudart(file)))?;
            opened(cudart.0)
        };
        let function = |index: usize| {
            let name = CStr::from_bytes_with_nul(NAMES[index].as_bytes()).ok()?;
            // Another preloaded library stands between this one and every libcudart.
            let next = symbol(libc::RTLD_NEXT, name);
            let is_between = find_object(|file, code| code.contains(&next) && !is_cudart(file));
            if let Some((file, _)) = is_between {
                // SAFETY: the name is the loader's own. The function must outlast a `dlclose`.
                unsafe { opened(file) };
            }
            let address = is_between.map_or_else(|| symbol(cudart, name), |_| next);
            // SAFETY: it is null, or the function of that name.
            unsafe { mem::transmute::<usize, Option<Function>>(address) }
        };
        let runtime = Box::into_raw(Box::new(Self {
            callers,
            functions: std::array::from_fn(function),
            next: ptr::null(),
        }));
        // SAFETY: no other thread has it until the exchange has succeeded, and it is never freed.
        unsafe {
            _ = KNOWN.fetch_update(Ordering::AcqRel, Ordering::Acquire, |first| {
                (*runtime).next = first;
                Some(runtime)
            });
            runtime.as_ref()
        }
    }

    /// # Safety
    /// As the C function `name`, for its own arguments. It ignores the others.
    pub unsafe fn call(&self, name: Name, [a, b, c, d, e]: [usize; 5]) -> i32 {
        // SAFETY: the caller's promise.
        self.functions[name as usize].map_or(NOT_FOUND, |real| unsafe { real(a, b, c, d, e) })
    }
}

/// A wheel may have given its copy a longer name.
fn is_cudart(file: &CStr) -> bool {
    let name = file.to_bytes().rsplit(|&byte| byte == b'/').next();
    name.is_some_and(|name| name.starts_with(b"libcudart.so") || name.starts_with(b"libcudart-"))
}

/// A handle that keeps a library loaded for good, or null. It loads nothing.
///
/// # Safety
/// `file` is a C string, or null. An empty one names the program.
pub unsafe fn opened(file: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe { libc::dlopen(file, libc::RTLD_NOLOAD | libc::RTLD_LAZY) }
}

/// The address of `name` in a library or in those that it needs, or zero.
pub fn symbol(library: *mut c_void, name: &CStr) -> usize {
    match library.is_null() {
        true => 0,
        // SAFETY: the handle is `RTLD_NEXT`, or one that stays open until this returns.
        false => unsafe { libc::dlsym(library, name.as_ptr()) }.expose_provenance(),
    }
}

/// The file and the range of the earliest loaded segment that is `wanted`.
fn find_object(
    wanted: impl Fn(&CStr, &Range<usize>) -> bool,
) -> Option<(*const c_char, Range<usize>)> {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;
    unsafe extern "C" fn each(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes an object, and the closure from below.
        unsafe { (*visit.cast::<Visit<'_>>())(&*info) }.into()
    }
    let mut found = None;
    let mut visit: Visit<'_> = &mut |info| {
        // SAFETY: the loader's name and headers, which last as long as the object.
        let (file, headers) = unsafe {
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (CStr::from_ptr(info.dlpi_name), headers)
        };
        let loaded = headers.iter().filter(|one| one.p_type == libc::PT_LOAD);
        let mut ranges = loaded.map(|one| {
            let start = info.dlpi_addr.wrapping_add(one.p_vaddr) as usize;
            start..start + one.p_memsz as usize
        });
        found = ranges
            .find(|range| wanted(file, range))
            .map(|range| (info.dlpi_name, range));
        found.is_some()
    };
    // SAFETY: `each` is given the closure that it expects.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
    found
}
