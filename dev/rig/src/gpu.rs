//! What the rig sets up on the GPU, once for the process.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, PoisonError};

use crate::Result;
use crate::driver::{self, Handle, output};
use crate::hold::Flags;
use crate::kernel::Kernel;

const PTX: &str = include_str!("../kernels/rig.ptx");

#[derive(Debug)]
pub(crate) struct Gpu {
    pub device: c_int,
    /// The primary context, which is never released.
    pub context: Handle,
    pub flags: Flags,
    pub hold: Kernel,
    pub busy: Kernel,
    pub axpb: Kernel,
    pub poke: Kernel,
}

impl Gpu {
    /// The library must have opened device 0, which initialises the driver.
    pub fn shared() -> Result<Arc<Self>> {
        static SHARED: Mutex<Option<Arc<Gpu>>> = Mutex::new(None);
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        match &*shared {
            Some(gpu) => Ok(gpu.clone()),
            None => Ok(shared.insert(Arc::new(Self::new()?)).clone()),
        }
    }

    fn new() -> Result<Self> {
        // SAFETY: the call writes only its output.
        let device = output(|out| unsafe { driver::device_get(out, 0) })?;
        // SAFETY: the same, and the device is the driver's own.
        let context = output(|out| unsafe { driver::primary_retain(out, device) })?;
        let [hold, busy, axpb, poke] =
            Kernel::load(context, PTX, ["hold", "busy", "axpb", "poke"])?;
        Ok(Self {
            device,
            context,
            flags: driver::within(context, Flags::new)?,
            hold,
            busy,
            axpb,
            poke,
        })
    }
}
