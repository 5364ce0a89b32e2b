//! Gives bindgen's output its place in the crate.

#![allow(missing_docs, missing_debug_implementations, clippy::all)]
#![allow(clippy::undocumented_unsafe_blocks)]
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

mod types12 {
    include!("generated/v12/types.rs");
}

mod types13 {
    include!("generated/v13/types.rs");
}

/// The ABI of CUDA 12.
pub mod v12 {
    pub use super::types12::*;
    #[cfg(feature = "loaded")]
    include!("generated/v12/functions.rs");
}

/// The ABI of CUDA 13.
pub mod v13 {
    pub use super::types13::*;
    #[cfg(feature = "loaded")]
    include!("generated/v13/functions.rs");
}

/// The ABI of the toolkit that the build found. Functions are declared here and not in `v12` and
/// `v13`, so the linked library cannot be called with the other version's types.
pub(crate) mod root {
    #[cfg(all(not(local_bindings), cuda_major = "12"))]
    pub use super::types12::*;
    #[cfg(all(not(local_bindings), cuda_major = "13"))]
    pub use super::types13::*;
    #[cfg(local_bindings)]
    include!(concat!(env!("OUT_DIR"), "/cuda/types.rs"));

    #[cfg(feature = "linked")]
    pub use linked::*;

    #[cfg(feature = "linked")]
    mod linked {
        use super::*;

        macro_rules! functions {
            ($($declarations:tt)*) => {
                unsafe extern "C" { $($declarations)* }
            };
        }

        #[cfg(all(not(local_bindings), cuda_major = "12"))]
        include!("generated/v12/functions.rs");
        #[cfg(all(not(local_bindings), cuda_major = "13"))]
        include!("generated/v13/functions.rs");
        #[cfg(local_bindings)]
        include!(concat!(env!("OUT_DIR"), "/cuda/functions.rs"));

        // The header does this with a macro.
        #[cfg(cuda_major = "12")]
        pub use self::cudaGetDeviceProperties_v2 as cudaGetDeviceProperties;
    }
}
