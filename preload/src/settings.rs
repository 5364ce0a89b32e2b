//! The environment's variables, which are read once, as the library is loaded.

use std::env;
use std::sync::OnceLock;

#[derive(Debug, Default)]
pub struct Settings {
    pub is_off: bool,
    pub reports: bool,
    /// A value that is no count is kept as an error, to be told if a stager is ever wanted.
    pub threads: Option<Result<usize, String>>,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

pub fn get() -> &'static Settings {
    SETTINGS.get_or_init(|| {
        let text = |name| env::var_os(name).filter(|value| !value.is_empty());
        let count = |text: String| text.parse().ok().filter(|&count| count > 0).ok_or(text);
        Settings {
            is_off: text("CUDA_PINNED_PRELOAD").is_some_and(|value| value == "0"),
            reports: text("CUDA_PINNED_PRELOAD_REPORT").is_some_and(|value| value != "0"),
            threads: text("CUDA_PINNED_PRELOAD_THREADS")
                .map(|text| count(text.display().to_string())),
        }
    })
}

/// Before the program has threads, which could change the variables or fork meanwhile.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn read() {
        get();
    }
    read
};
