//! What the library says of itself: events for the `tracing` feature, and `Debug` output.
#![forbid(unsafe_code)]

/// Tells of something slow: `event!(INFO, device, "what happened", name = value)`.
///
/// A subscriber is a user's code, so this is never used under a lock, and a panic ends here. The
/// values are computed only if somebody listens.
macro_rules! event {
    ($level:ident, $device:expr, $message:literal $(, $name:ident = $value:expr)* $(,)?) => {{
        #[cfg(feature = "tracing")]
        if !$device.is_forked_or_exiting() {
            $crate::sync::contain(|| {
                ::tracing::event!(
                    target: "cuda_pinned",
                    ::tracing::Level::$level,
                    device = $device.ordinal(),
                    $($name = $value,)*
                    $message
                );
            });
        }
        #[cfg(not(feature = "tracing"))]
        if false {
            _ = ($device, $(&$value),*);
        }
    }};
}

pub(crate) use event;

/// Implements `Debug` from named values or from a format. Deriving it would put bounds on the
/// element type, and print gigabytes of elements.
macro_rules! impl_debug {
    ([$($generics:tt)*] $type:ty, |$this:tt, $f:ident| $body:expr) => {
        impl<$($generics)*> std::fmt::Debug for $type {
            fn fmt(&self, $f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                $body
            }
        }
    };
    ($generics:tt $type:ty, |$this:tt| $name:ident { $($field:ident: $value:expr),* $(,)? }) => {
        impl_debug!($generics $type, |$this, f| {
            f.debug_struct(stringify!($name))$(.field(stringify!($field), &$value))*.finish()
        });
    };
    ($generics:tt $type:ty, |$this:tt| $name:ident { $($field:ident: $value:expr,)* .. }) => {
        impl_debug!($generics $type, |$this, f| {
            let mut fields = f.debug_struct(stringify!($name));
            fields$(.field(stringify!($field), &$value))*.finish_non_exhaustive()
        });
    };
    ($generics:tt $type:ty, |$this:tt| $name:ident($value:expr)) => {
        impl_debug!($generics $type, |$this, f| {
            f.debug_tuple(stringify!($name)).field(&$value).finish()
        });
    };
    ($generics:tt $type:ty, |$this:tt| $format:literal $(, $value:expr)*) => {
        impl_debug!($generics $type, |$this, f| write!(f, $format $(, $value)*));
    };
}
pub(crate) use impl_debug;
