//! Events for the `tracing` feature.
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
