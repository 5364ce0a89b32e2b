fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // glibc takes the loader's lock to register a thread's destructor. With this function out
        // of sight, the standard library uses a pthread key, as it does where there is none.
        println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap=__cxa_thread_atexit_impl");
        // Those destructors, and our threads, must outlast a `dlclose`.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    }
}
