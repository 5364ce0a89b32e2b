//! libcudart's own function names over `cuda-pinned`, for programs that were never written for it.
//!
//! Each call is either done here, with the result that libcudart would give, or passed on untouched.
//! docs/preload.md is the manual.
#![cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

mod allocations;
mod copies;
mod gpu;
mod loader;
mod objects;
mod real;
mod report;
mod settings;

use std::ffi::CStr;

use copies::Form;
use real::{Call, Runtime};

/// Goes on to `$body` with the caller's address as a sixth argument.
///
/// Versioned exports would name the caller's libcudart better. But rustc gives the linker an
/// anonymous version script, beside which GNU ld refuses named versions.
#[cfg(target_arch = "x86_64")]
macro_rules! jump_with_caller {
    ($body:ident) => { core::arch::naked_asm!("mov r9, [rsp]", "jmp {}", sym $body) };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump_with_caller {
    ($body:ident) => { core::arch::naked_asm!("mov x5, x30", "b {}", sym $body) };
}

const fn c_string(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("a name must end at its first zero"),
    }
}

/// Every function has up to five arguments, each in an integer register, and returns a status.
macro_rules! functions {
    (exported { $($name:ident => $handler:expr,)* } called { $($other:ident,)* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(non_camel_case_types, clippy::enum_variant_names)]
        enum Name { $($name,)* $($other,)* }

        const NAMES: &[&CStr] = &[
            $(c_string(concat!(stringify!($name), "\0")),)*
            $(c_string(concat!(stringify!($other), "\0")),)*
        ];

        $(
            /// # Safety
            /// As libcudart's function of this name, whose arguments it takes.
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name() {
                extern "C" fn body(a: usize, b: usize, c: usize, d: usize, e: usize, caller: usize) -> i32 {
                    let found;
                    let runtime = match Runtime::known(caller) {
                        Some(known) => known,
                        None => {
                            found = Runtime::find(caller);
                            let Some(found) = &found else { return real::NOT_FOUND };
                            found
                        }
                    };
                    let handler: fn(Call) -> i32 = $handler;
                    handler(Call { runtime, name: Name::$name, arguments: [a, b, c, d, e] })
                }
                jump_with_caller!(body)
            }
        )*
    };
}

functions! {
    exported {
        cudaMemcpy => |call| copies::copy(call, Form { is_async: false, is_per_thread: false }),
        cudaMemcpy_ptds => |call| copies::copy(call, Form { is_async: false, is_per_thread: true }),
        cudaMemcpyAsync => |call| copies::copy(call, Form { is_async: true, is_per_thread: false }),
        cudaMemcpyAsync_ptsz => |call| copies::copy(call, Form { is_async: true, is_per_thread: true }),
        cudaHostAlloc => |call| allocations::allocate(call, call.arguments[2] as u32),
        cudaMallocHost => |call| allocations::allocate(call, 0),
        cudaFreeHost => allocations::free,
        cudaHostGetFlags => |call| allocations::ask_the_token(call, 1, None),
        cudaHostRegister => |call| allocations::ask_the_token(call, 0, Some(1)),
        cudaHostUnregister => |call| allocations::ask_the_token(call, 0, None),
        cudaDeviceReset => gpu::reset,
    }
    called {
        cudaFree,
        cudaGetDevice,
        cudaHostGetDevicePointer,
    }
}
