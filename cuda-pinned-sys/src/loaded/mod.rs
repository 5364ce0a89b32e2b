//! libcudart, opened at run time.

mod error;
mod open;

use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

pub use error::LoadError;

use crate::{v12, v13};

/// Turns a list of C declarations into methods that look them up.
macro_rules! functions {
    ($(
        $(#[$attribute:meta])*
        pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $output:ty)?;
    )*) => {
        /// The functions of a loaded libcudart of this major version, from
        /// [`Library::api`](crate::Library::api).
        ///
        /// Each method looks up the C function of the same name, and fails if the library is of a
        /// minor version that lacks it. The pointer is valid for the life of the process, so keep
        /// it if you call it often.
        #[derive(Clone, Copy, Debug)]
        pub struct Functions(pub(crate) crate::Library);

        impl Functions {
            $(
                #[inline]
                pub fn $name(
                    self,
                ) -> Result<
                    unsafe extern "C" fn($($argument: $type),*) $(-> $output)?,
                    crate::LoadError,
                > {
                    // SAFETY: the type is from the header of the library's major version.
                    unsafe { self.0.function(stringify!($name)) }
                }
            )*
        }
    };
}

/// Compiles an expression once for each major version, and runs the one that fits a [`Library`].
///
/// The first name is bound to the library's `Functions`, and the second, if given, to the module
/// with its types: [`v12`] or [`v13`].
///
/// ```
/// use cuda_pinned_sys::{Library, LoadError, with_api};
///
/// fn device_count() -> Result<Option<i32>, LoadError> {
///     with_api!(Library::load()?, |api, cuda| {
///         let mut count = 0;
///         // SAFETY: `count` is a place for an `int`.
///         let status = unsafe { api.cudaGetDeviceCount()?(&mut count) };
///         Ok((status == cuda::cudaError::cudaSuccess).then_some(count))
///     })
/// }
/// println!("{:?}", device_count());
/// ```
#[macro_export]
macro_rules! with_api {
    ($library:expr, |$api:ident $(, $module:ident)?| $body:expr) => {
        match $crate::Library::api($library) {
            $crate::Api::V12($api) => {
                $(use $crate::v12 as $module;)?
                $body
            }
            $crate::Api::V13($api) => {
                $(use $crate::v13 as $module;)?
                $body
            }
            #[allow(unreachable_patterns)]
            _ => ::core::unreachable!("this macro has an arm for each variant of `Api`"),
        }
    };
}

/// A libcudart of CUDA 12 or 13, which stays loaded until the process ends.
#[derive(Clone, Copy, Debug)]
pub struct Library(&'static Opened);

#[derive(Debug)]
struct Opened {
    handle: libloading::Library,
    path: PathBuf,
    version: u32,
}

/// A library's functions, with the types of its major version.
///
/// The two versions give some of the same names different layouts and arguments. To write one
/// piece of code for both, use [`with_api!`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Api {
    /// CUDA 12.
    V12(v12::Functions),
    /// CUDA 13.
    V13(v13::Functions),
}

impl Library {
    /// Finds and loads libcudart. After one success, every call gives the same library.
    ///
    /// If `CUDA_PINNED_LIBCUDART` names a file, nothing else is tried. Otherwise the order is: a
    /// libcudart already in the process, `CUDA_PATH`, `CUDA_HOME`, the system's search path, the
    /// usual prefixes, conda, and pip's wheels. One that is too new for the driver is used only if
    /// there is no other.
    ///
    /// # Errors
    ///
    /// If no libcudart of a supported version loads. The error lists what was tried.
    pub fn load() -> Result<Self, LoadError> {
        // Not a `OnceLock`, which a child that is forked while it is being set would wait for.
        static CHOSEN: AtomicPtr<Opened> = AtomicPtr::new(ptr::null_mut());
        if CHOSEN.load(Ordering::Acquire).is_null() {
            let (none, found) = (ptr::null_mut(), ptr::from_ref(open::search()?.0).cast_mut());
            _ = CHOSEN.compare_exchange(none, found, Ordering::AcqRel, Ordering::Acquire);
        }
        // SAFETY: it has been set, by this thread or another, from a `&'static Opened`.
        Ok(Self(unsafe { &*CHOSEN.load(Ordering::Acquire) }))
    }

    /// Loads one file. A bare name is looked for on the system's search path.
    ///
    /// # Errors
    ///
    /// If the file does not load, or is not a libcudart of a supported version.
    ///
    /// # Safety
    ///
    /// The file's initializers run and must be sound. If it exports `cudaRuntimeGetVersion`, it
    /// must implement the CUDA runtime of the version that this reports.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self, LoadError> {
        // SAFETY: the caller vouches for the file.
        unsafe { open::file(path.as_ref()) }.map_err(|reason| LoadError::library(vec![reason]))
    }

    /// The library's version, as `1000 * major + 10 * minor`.
    #[must_use]
    pub fn version(self) -> u32 {
        self.0.version
    }

    /// The file that was loaded. On Windows, one that the system found has just its name.
    #[must_use]
    pub fn path(self) -> &'static Path {
        &self.0.path
    }

    /// The library's functions.
    #[must_use]
    pub fn api(self) -> Api {
        match self.version() / 1000 {
            12 => Api::V12(v12::Functions(self)),
            _ => Api::V13(v13::Functions(self)),
        }
    }

    /// Looks up a function by name, such as one that is newer than the bindings.
    ///
    /// # Errors
    ///
    /// If the library does not export it.
    ///
    /// # Safety
    ///
    /// `F` must be a function pointer with the signature that this version gives the function.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Result<F, LoadError> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        match unsafe { self.0.handle.get::<F>(name) } {
            Ok(function) => Ok(*function),
            Err(_) => Err(LoadError::function(name, self)),
        }
    }
}
