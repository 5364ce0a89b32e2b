//! The CUDA runtime's error codes.

#![forbid(unsafe_code)]

use std::num::{NonZeroU32, TryFromIntError};

macro_rules! codes {
    ($($code:literal $name:ident $message:literal,)*) => {
        /// A `cudaError_t` other than `cudaSuccess`.
        ///
        /// A variant has the C name without its `cudaError` prefix.
        ///
        /// ```
        /// use cuda_pinned::CudaError;
        ///
        /// assert_eq!(CudaError::from_code(2), Some(CudaError::MemoryAllocation));
        /// assert_eq!(CudaError::HostMemoryNotRegistered.code(), 713);
        /// assert_eq!(CudaError::from_code(0), None);
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
        #[non_exhaustive]
        pub enum CudaError {
            $(
                #[doc = concat!("Code ", $code, ": ", $message, ".")]
                #[error("{} (cudaError{}, {})", $message, stringify!($name), $code)]
                $name,
            )*
            /// A code with no variant, from a CUDA newer than this crate. A later release may give
            /// it one, so compare [`code`](Self::code) instead of matching on this.
            #[error("unrecognized CUDA error ({code})")]
            #[non_exhaustive]
            Unrecognized {
                /// The number.
                code: u32,
            },
        }

        impl CudaError {
            /// The number that CUDA uses for this error.
            #[must_use]
            pub const fn code(self) -> u32 {
                match self {
                    $(Self::$name => $code,)*
                    Self::Unrecognized { code } => code,
                }
            }

            const fn named(code: u32) -> Self {
                match code {
                    $($code => Self::$name,)*
                    _ => Self::Unrecognized { code },
                }
            }
        }
    };
}

codes! {
    1 InvalidValue "an argument is out of range or of the wrong kind",
    2 MemoryAllocation "out of memory",
    3 InitializationError "CUDA could not start in this process",
    4 CudartUnloading "CUDA is shutting down",
    5 ProfilerDisabled "profiling is turned off for this run",
    6 ProfilerNotInitialized "the profiler was not set up",
    7 ProfilerAlreadyStarted "the profiler is running already",
    8 ProfilerAlreadyStopped "the profiler is stopped already",
    9 InvalidConfiguration "the launch asks for more than the device has",
    10 VersionTranslation "the driver's reply is too new for this runtime",
    12 InvalidPitchValue "a pitch is out of range",
    13 InvalidSymbol "no such device symbol",
    16 InvalidHostPointer "a host pointer is not valid",
    17 InvalidDevicePointer "a device pointer is not valid",
    18 InvalidTexture "the texture is not valid",
    19 InvalidTextureBinding "the texture is not bound properly",
    20 InvalidChannelDescriptor "the channel format is not valid",
    21 InvalidMemcpyDirection "the copy's direction is not valid",
    22 AddressOfConstant "a constant has no address",
    23 TextureFetchFailed "a texture could not be read",
    24 TextureNotBound "the texture is bound to nothing",
    25 SynchronizationError "synchronization failed",
    26 InvalidFilterSetting "linear filtering needs a float texture",
    27 InvalidNormSetting "this format cannot be read as normalized",
    28 MixedDeviceExecution "real and emulated device code were mixed",
    31 NotYetImplemented "the runtime lacks this call",
    32 MemoryValueTooLarge "an emulated pointer does not fit in 32 bits",
    34 StubLibrary "a stub was loaded in place of the driver",
    35 InsufficientDriver "the NVIDIA driver is missing or too old",
    36 CallRequiresNewerDriver "this call needs a newer driver",
    37 InvalidSurface "the surface is not valid",
    43 DuplicateVariableName "two device variables share a name",
    44 DuplicateTextureName "two textures share a name",
    45 DuplicateSurfaceName "two surfaces share a name",
    46 DevicesUnavailable "every device is busy or closed to this process",
    49 IncompatibleDriverContext "the runtime cannot use the current context",
    52 MissingConfiguration "the launch was not configured",
    53 PriorLaunchFailure "an earlier launch failed",
    65 LaunchMaxDepthExceeded "launches are nested too deep",
    66 LaunchFileScopedTex "a nested launch used a file-scoped texture",
    67 LaunchFileScopedSurf "a nested launch used a file-scoped surface",
    68 SyncDepthExceeded "a kernel synchronized at too great a depth",
    69 LaunchPendingCountExceeded "too many nested launches are waiting",
    98 InvalidDeviceFunction "no such kernel for this device",
    100 NoDevice "no GPU was found",
    101 InvalidDevice "no GPU has this number",
    102 DeviceNotLicensed "the device has no valid licence",
    103 SoftwareValidityNotEstablished "CUDA's self-test failed",
    127 StartupFailure "the runtime failed while starting",
    200 InvalidKernelImage "the kernel image is not valid",
    201 DeviceUninitialized "there is no valid context",
    205 MapBufferObjectFailed "a buffer object could not be mapped",
    206 UnmapBufferObjectFailed "a buffer object could not be unmapped",
    207 ArrayIsMapped "the array is still mapped",
    208 AlreadyMapped "the resource is mapped already",
    209 NoKernelImageForDevice "the kernel was not built for this device",
    210 AlreadyAcquired "the resource is acquired already",
    211 NotMapped "the resource is not mapped",
    212 NotMappedAsArray "the resource is not mapped as an array",
    213 NotMappedAsPointer "the resource is not mapped as a pointer",
    214 ECCUncorrectable "device memory has an error beyond repair",
    215 UnsupportedLimit "the device has no such limit",
    216 DeviceAlreadyInUse "another thread has sole use of the device",
    217 PeerAccessUnsupported "these devices cannot reach each other",
    218 InvalidPtx "the PTX did not compile",
    219 InvalidGraphicsContext "the graphics context is not valid",
    220 NvlinkUncorrectable "NVLink has an error beyond repair",
    221 JitCompilerNotFound "the PTX compiler is not installed",
    222 UnsupportedPtxVersion "the PTX is too new for the driver",
    223 JitCompilationDisabled "compiling PTX is turned off",
    224 UnsupportedExecAffinity "the device lacks this execution affinity",
    225 UnsupportedDevSideSync "kernels cannot synchronize on this device",
    226 Contained "the GPU isolated a fault in this process",
    227 InsufficientLoaderVersion "the loader is too old for this binary",
    300 InvalidSource "the kernel source is not valid",
    301 FileNotFound "no such file",
    302 SharedObjectSymbolNotFound "a shared object lacks a symbol",
    303 SharedObjectInitFailed "a shared object failed to start",
    304 OperatingSystem "a call to the operating system failed",
    400 InvalidResourceHandle "a handle is not valid here",
    401 IllegalState "a resource is in the wrong state",
    402 LossyQuery "the reply would leave something out",
    500 SymbolNotFound "no symbol has this name",
    600 NotReady "the work has not finished",
    700 IllegalAddress "the GPU touched memory that it may not",
    701 LaunchOutOfResources "too few resources for the launch",
    702 LaunchTimeout "a kernel ran past the time limit",
    703 LaunchIncompatibleTexturing "the launch mixes texturing modes",
    704 PeerAccessAlreadyEnabled "peer access is on already",
    705 PeerAccessNotEnabled "peer access is off",
    708 SetOnActiveProcess "too late to change this setting",
    709 ContextIsDestroyed "the context no longer exists",
    710 Assert "an assertion failed in a kernel",
    711 TooManyPeers "no room for another peer",
    712 HostMemoryAlreadyRegistered "some of this memory is registered already",
    713 HostMemoryNotRegistered "this memory is not registered",
    714 HardwareStackError "a kernel broke or overran its stack",
    715 IllegalInstruction "a kernel ran an illegal instruction",
    716 MisalignedAddress "a kernel used a misaligned address",
    717 InvalidAddressSpace "a kernel used the wrong address space",
    718 InvalidPc "a kernel jumped to a bad address",
    719 LaunchFailure "a kernel faulted",
    720 CooperativeLaunchTooLarge "too many blocks for a cooperative launch",
    721 TensorMemoryLeak "a kernel ended without freeing tensor memory",
    800 NotPermitted "the operation is not allowed",
    801 NotSupported "this system or device cannot do that",
    802 SystemNotReady "the system is not ready for CUDA work",
    803 SystemDriverMismatch "the kernel module and driver library differ",
    804 CompatNotSupportedOnDevice "this GPU has no forward compatibility",
    805 MpsConnectionFailed "the MPS server could not be reached",
    806 MpsRpcFailure "a request to the MPS server failed",
    807 MpsServerNotReady "the MPS server is not taking clients",
    808 MpsMaxClientsReached "the MPS server has too many clients",
    809 MpsMaxConnectionsReached "the MPS server has too many connections",
    810 MpsClientTerminated "the MPS server ended this client",
    811 CdpNotSupported "nested launches are not available here",
    812 CdpVersionMismatch "two versions of nested launch were mixed",
    900 StreamCaptureUnsupported "not allowed while a graph is captured",
    901 StreamCaptureInvalidated "an earlier error spoiled the capture",
    902 StreamCaptureMerge "two captures would be merged",
    903 StreamCaptureUnmatched "the capture began on another stream",
    904 StreamCaptureUnjoined "the capture has a branch left open",
    905 StreamCaptureIsolation "a dependency would cross the capture's edge",
    906 StreamCaptureImplicit "the legacy stream would depend on a capture",
    907 CapturedEvent "the event was recorded in a capture",
    908 StreamCaptureWrongThread "the capture began on another thread",
    909 Timeout "the wait ran out of time",
    910 GraphExecUpdateFailure "the graph cannot be updated that way",
    911 ExternalDevice "a device outside the GPU reported an error",
    912 InvalidClusterSize "the cluster size is not valid",
    913 FunctionNotLoaded "the kernel is not loaded",
    914 InvalidResourceType "a resource is of the wrong type",
    915 InvalidResourceConfiguration "the resources do not suit the operation",
    917 StreamDetached "the stream's green context no longer exists",
    918 GraphRecaptureFailure "the graph could not be captured again",
    919 FabricNotReady "the GPU fabric is not ready yet",
    999 Unknown "CUDA failed without saying why",
    10000 ApiFailureBase "the driver failed in a way the runtime cannot name",
}

impl CudaError {
    /// The error with this number, or `None` for 0, which is success.
    #[inline]
    #[must_use]
    pub const fn from_code(code: u32) -> Option<Self> {
        match code {
            0 => None,
            _ => Some(Self::named(code)),
        }
    }

    /// Whether the context is beyond use: it runs no more work, and later calls fail too.
    ///
    /// This is `false` where CUDA does not promise that, as for [`Unknown`](Self::Unknown) and
    /// [`ECCUncorrectable`](Self::ECCUncorrectable).
    #[must_use]
    pub const fn is_fatal(self) -> bool {
        matches!(
            self,
            Self::Contained
                | Self::IllegalAddress
                | Self::LaunchTimeout
                | Self::ContextIsDestroyed
                | Self::Assert
                | Self::HardwareStackError
                | Self::IllegalInstruction
                | Self::MisalignedAddress
                | Self::InvalidAddressSpace
                | Self::InvalidPc
                | Self::LaunchFailure
                | Self::TensorMemoryLeak
                | Self::MpsClientTerminated
                | Self::ExternalDevice
        )
    }
}

impl From<CudaError> for u32 {
    fn from(error: CudaError) -> Self {
        error.code()
    }
}

/// Fails for 0, which is success.
impl TryFrom<u32> for CudaError {
    type Error = TryFromIntError;

    fn try_from(code: u32) -> Result<Self, Self::Error> {
        NonZeroU32::try_from(code).map(|code| Self::named(code.get()))
    }
}

#[cfg(test)]
mod tests {
    use super::CudaError;

    #[test]
    fn every_number_survives_a_round_trip() {
        for code in (1..=10_001).chain([u32::MAX]) {
            assert_eq!(CudaError::from_code(code).map(CudaError::code), Some(code));
            assert_eq!(CudaError::try_from(code).map(u32::from), Ok(code));
        }
    }

    #[test]
    fn success_is_no_error() {
        assert_eq!(CudaError::from_code(0), None);
        assert!(CudaError::try_from(0).is_err());
    }

    #[test]
    fn a_number_with_no_variant_is_not_cudas_unknown() {
        assert_eq!(CudaError::from_code(999), Some(CudaError::Unknown));
        assert_eq!(
            CudaError::from_code(998),
            Some(CudaError::Unrecognized { code: 998 })
        );
    }

    #[test]
    fn a_message_has_the_c_name_and_the_number() {
        assert_eq!(
            CudaError::MemoryAllocation.to_string(),
            "out of memory (cudaErrorMemoryAllocation, 2)"
        );
        assert!(CudaError::named(998).to_string().contains("998"));
    }

    #[test]
    fn only_errors_that_end_the_context_are_fatal() {
        let fatal: Vec<u32> = (1..=10_001)
            .filter(|&code| CudaError::from_code(code).is_some_and(CudaError::is_fatal))
            .collect();
        let expected = [
            226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911,
        ];
        assert_eq!(fatal, expected);
    }
}
