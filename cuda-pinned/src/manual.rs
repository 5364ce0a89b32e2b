//! The manual. Begin with [`installing`] and [`choosing`].
//!
//! This module is documentation alone, and cannot be imported. Most snippets are functions of a
//! `gpu: &Device`, which comes from [`Device::open`](crate::Device::open).

// A page links to another as `[text][pool]`, and ends with `[pool]: pool.md` for readers of the
// repository. Markdown takes a label's first definition, so those that `links!` puts in front win.
macro_rules! pages {
    ($($page:ident,)*) => {
        macro_rules! links {
            () => {
                concat!($("[", stringify!($page), "]: crate::manual::", stringify!($page), "\n"),*)
            };
        }
        $(
            #[doc = links!()]
            #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
            pub mod $page {}
        )*
    };
}

pages! {
    bindings,
    checkpoints,
    choosing,
    gather,
    graphs,
    images,
    installing,
    interop,
    packing,
    pool,
    safety,
    sharing,
    simulator,
    staging,
    transfers,
}
