//! Tries each place that libcudart may be, and opens the best.

use std::error::Error;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::{env, mem};

use super::{Library, LoadError, Opened};
use crate::search::{MAJORS, Search};

/// Names the one file to load.
pub(super) const OVERRIDE: &str = "CUDA_PINNED_LIBCUDART";

/// `cudaRuntimeGetVersion` and `cudaDriverGetVersion`, which are the same in every CUDA.
type GetVersion = unsafe extern "C" fn(*mut c_int) -> u32;

pub(super) fn search() -> Result<Library, LoadError> {
    let search = Search {
        windows: cfg!(windows),
        arch: env::consts::ARCH,
        root: Path::new("/"),
        env: &|name| env::var_os(name),
    };
    if let Some(path) = search.variable(OVERRIDE) {
        // SAFETY: whoever starts the process chooses its libraries, as with the loader's own path.
        return unsafe { file(&path) }
            .map_err(|reason| LoadError::library(vec![format!("{OVERRIDE}={reason}")]));
    }
    let mut progress = Progress {
        search: &search,
        tried: Vec::new(),
        too_new: None,
    };
    progress
        .in_process()
        .or_else(|| progress.under(&search.named_prefixes()))
        .or_else(|| progress.on_system_path())
        .or_else(|| progress.under(&search.usual_prefixes()))
        .or(progress.too_new)
        .ok_or_else(|| LoadError::library(progress.tried))
}

struct Progress<'a> {
    search: &'a Search<'a>,
    tried: Vec<String>,
    /// The last resort: its calls fail with the error that tells the user to update the driver.
    too_new: Option<Library>,
}

impl Progress<'_> {
    fn in_process(&mut self) -> Option<Library> {
        self.names().into_iter().find_map(|name| {
            let handle = platform::already_loaded(&name)?;
            // SAFETY: a library with libcudart's name is libcudart.
            self.accept(unsafe { identify(handle, Path::new(&name)) })
        })
    }

    fn on_system_path(&mut self) -> Option<Library> {
        self.names().iter().find_map(|name| {
            let files = system_files(self.search, name);
            if files.is_empty() {
                self.tried
                    .push(format!("{name}: not beside the program or on PATH"));
            }
            files.iter().find_map(|path| self.attempt(path))
        })
    }

    fn under(&mut self, prefixes: &[PathBuf]) -> Option<Library> {
        let search = self.search;
        prefixes.iter().find_map(|prefix| {
            let trees = search.trees(prefix);
            let folders = trees.iter().flat_map(|tree| search.library_folders(tree));
            let names = self.names();
            let files: Vec<PathBuf> = folders
                .flat_map(|folder| names.iter().map(move |name| folder.join(name)))
                .filter(|path| path.is_file())
                .collect();
            if files.is_empty() {
                self.tried.push(format!("{}: none there", prefix.display()));
            }
            files.iter().find_map(|path| self.attempt(path))
        })
    }

    /// The file names that are still worth opening.
    fn names(&self) -> Vec<String> {
        let limit = self
            .too_new
            .map_or(u32::MAX, |library| library.version() / 1000);
        let majors = MAJORS.into_iter().filter(|&major| major < limit);
        majors
            .map(|major| self.search.shared_library(major))
            .collect()
    }

    fn attempt(&mut self, path: &Path) -> Option<Library> {
        // SAFETY: a library with libcudart's name is libcudart.
        self.accept(unsafe { file(path) })
    }

    fn accept(&mut self, opened: Result<Library, String>) -> Option<Library> {
        let library = opened.map_err(|reason| self.tried.push(reason)).ok()?;
        // SAFETY: `identify` found this to be a libcudart.
        let driver = unsafe { version(&library.0.handle, "cudaDriverGetVersion") };
        // Within a major version, an older driver runs a newer runtime.
        if driver.is_some_and(|driver| driver / 1000 < library.version() / 1000) {
            self.too_new.get_or_insert(library);
            return None;
        }
        Some(library)
    }
}

/// What to open to have the system's own search. Given a bare name, Windows would also look in the
/// current folder.
fn system_files(search: &Search<'_>, name: &str) -> Vec<PathBuf> {
    if !search.windows {
        return vec![name.into()];
    }
    let beside = env::current_exe().map(|program| program.with_file_name(name));
    let on_path = search
        .path_list("PATH")
        .into_iter()
        .map(|folder| folder.join(name));
    let files = beside.into_iter().chain(on_path);
    files.filter(|file| file.is_file()).collect()
}

/// Opens `path`. The error begins with the path.
///
/// # Safety
///
/// As for [`Library::open`].
pub(super) unsafe fn file(path: &Path) -> Result<Library, String> {
    // SAFETY: the caller vouches for the file's initializers.
    let handle = unsafe { libloading::Library::new(path) }.map_err(|error| {
        let start = format!("{}: ", path.display());
        let cause = error.source().unwrap_or(&error).to_string();
        let cause = cause.trim_start_matches(&start);
        format!(
            "{start}{}",
            cause.trim_start_matches("cannot open shared object file: ")
        )
    })?;
    // SAFETY: the caller vouches for the file's functions.
    unsafe { identify(handle, path) }
}

/// # Safety
///
/// As for [`Library::open`].
unsafe fn identify(handle: libloading::Library, path: &Path) -> Result<Library, String> {
    // SAFETY: the caller vouches for the library's functions.
    let reason = match unsafe { version(&handle, "cudaRuntimeGetVersion") } {
        Some(version) if MAJORS.contains(&(version / 1000)) => {
            let path = platform::location(&handle).unwrap_or_else(|| path.to_owned());
            return Ok(Library(Box::leak(Box::new(Opened {
                handle,
                path,
                version,
            }))));
        }
        Some(version) => format!("CUDA {} is not supported", version / 1000),
        None => "cudaRuntimeGetVersion is missing or gives no version".to_owned(),
    };
    // Once called, a runtime may have left exit handlers and thread destructors in the process.
    mem::forget(handle);
    Err(format!("{}: {reason}", path.display()))
}

/// Asks for a version. There is none if the call fails, or gives 0 because there is no driver.
///
/// # Safety
///
/// If the library exports `name`, that is a [`GetVersion`].
unsafe fn version(handle: &libloading::Library, name: &str) -> Option<u32> {
    let mut version = 0;
    // SAFETY: the caller vouches for the type, and `version` is a place for an `int`.
    let status = unsafe { handle.get::<GetVersion>(name).ok()?(&mut version) };
    u32::try_from(version)
        .ok()
        .filter(|&version| status == 0 && version != 0)
}

#[cfg(unix)]
mod platform {
    use std::ffi::{CStr, OsStr, c_void};
    use std::mem::MaybeUninit;
    use std::os::unix::ffi::OsStrExt;
    use std::path::PathBuf;

    use libloading::os::unix;

    pub fn already_loaded(name: &str) -> Option<libloading::Library> {
        // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initializer runs.
        let handle =
            unsafe { unix::Library::open(Some(name), libc::RTLD_NOLOAD | libc::RTLD_LAZY) };
        handle.ok().map(Into::into)
    }

    pub fn location(handle: &libloading::Library) -> Option<PathBuf> {
        // SAFETY: any symbol can be read as an address.
        let address = *unsafe { handle.get::<*const c_void>("cudaRuntimeGetVersion") }.ok()?;
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: `info` is a place for a `Dl_info`, and a valid one even if left as zeros.
        let name = unsafe {
            libc::dladdr(address, info.as_mut_ptr());
            info.assume_init().dli_fname
        };
        // SAFETY: a name from `dladdr` is a C string that lives while the library is loaded.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
        Some(OsStr::from_bytes(name.to_bytes()).into())
    }
}

#[cfg(windows)]
mod platform {
    use std::path::PathBuf;

    use libloading::os::windows;

    pub fn already_loaded(name: &str) -> Option<libloading::Library> {
        windows::Library::open_already_loaded(name)
            .ok()
            .map(Into::into)
    }

    pub fn location(_: &libloading::Library) -> Option<PathBuf> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_is_given_no_name_that_the_current_folder_could_answer() {
        let package = Path::new(env!("CARGO_MANIFEST_DIR"));
        let path = env::join_paths([Path::new("."), package]).ok();
        let search = Search {
            windows: true,
            arch: "x86_64",
            root: package,
            env: &|_| path.clone(),
        };
        assert_eq!(
            system_files(&search, "Cargo.toml"),
            [package.join("Cargo.toml")]
        );
    }
}
