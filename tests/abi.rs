//! The bindings and `CudaError`, held to the header of the toolkit that the build found.

#[cfg(not(cuda_header))]
#[test]
#[ignore = "needs the headers of a CUDA toolkit"]
fn the_bindings_match_the_header() {
    panic!("no headers were found: set CUDA_PATH");
}

#[cfg(cuda_header)]
mod with_header {
    use std::{fs, mem, slice};

    use cuda_pinned::CudaError;
    use cuda_pinned_sys as cuda;

    #[link(name = "cuda_facts", kind = "static")]
    unsafe extern "C" {
        fn cuda_facts(count: *mut usize) -> *const isize;
    }

    macro_rules! fact {
        (STRUCT($name:ident)) => {
            fact!(TYPE($name))
        };
        (TYPE($name:ident)) => {
            [size_of::<cuda::$name>(), align_of::<cuda::$name>()]
        };
        (FIELD($name:ident, $field:ident)) => {
            [mem::offset_of!(cuda::$name, $field)]
        };
        (CONSTANT($name:ident)) => {
            [cuda::$name]
        };
        (VARIANT($type:ident, $name:ident)) => {
            [cuda::$type::$name.0]
        };
    }

    macro_rules! facts {
        ($($kind:ident $what:tt)*) => {
            [$((stringify!($kind $what), fact!($kind $what).map(|n| n as isize).to_vec())),*]
        };
    }

    #[test]
    fn sizes_offsets_and_constants_are_the_c_compilers() {
        let mut count = 0;
        // SAFETY: `cuda_facts` returns a static array and stores its length.
        let mut from_c = unsafe { slice::from_raw_parts(cuda_facts(&mut count), count) };
        for (fact, from_rust) in include!(concat!(env!("OUT_DIR"), "/facts.rs")) {
            assert_eq!(
                from_c.split_off(..from_rust.len()),
                Some(&from_rust[..]),
                "{fact}"
            );
        }
        assert!(from_c.is_empty(), "{from_c:?} is left over");
    }

    #[test]
    fn error_codes_have_the_headers_names() {
        /// The last version whose codes all have a variant.
        const COVERED: u32 = 13_050;

        let read = |name| fs::read_to_string(format!("{}/{name}", env!("CUDA_INCLUDE"))).unwrap();
        let number = |text: &str| -> Option<u32> {
            text.trim_start()
                .split(|c: char| !c.is_ascii_digit())
                .next()?
                .parse()
                .ok()
        };
        let api = read("cuda_runtime_api.h");
        let version = number(api.split_once("#define CUDART_VERSION").unwrap().1).unwrap();

        let header = read("driver_types.h");
        let codes: Vec<_> = header
            .lines()
            .filter_map(|line| line.trim_start().strip_prefix("cudaError")?.split_once('='))
            .filter_map(|(name, value)| Some((name.trim_end(), number(value)?)))
            .collect();
        assert!(codes.contains(&("HostMemoryNotRegistered", 713)));
        for (name, code) in codes {
            match CudaError::from_code(code).unwrap() {
                CudaError::Unrecognized { .. } if version > COVERED => {}
                error => assert_eq!(format!("{error:?}"), name),
            }
        }
    }
}
