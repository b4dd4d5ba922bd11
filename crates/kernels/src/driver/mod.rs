//! A physical GPU, through the NVIDIA driver.

mod api;
mod launch;
mod nvrtc;
mod transfer;

use std::{
    ffi::{CStr, c_int},
    ptr,
};

use plimsoll_units::Bytes;

use self::api::{Api, Handle};
pub use self::{
    launch::CudaGpu,
    nvrtc::{Compiled, Nvrtc},
};
use crate::{Capability, Card, Result};

const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;

/// The driver, initialised, and one of the GPUs that it lists.
#[derive(Clone, Copy)]
pub struct Driver {
    api: &'static Api,
    ordinal: c_int,
}

/// A GPU's primary context, which libtorch uses too. It is never released.
#[derive(Clone, Copy)]
struct Context {
    api: &'static Api,
    handle: Handle,
}

impl Context {
    /// Makes the context current on this thread. Work on another GPU may have displaced it.
    fn enter(self) -> Result<()> {
        // SAFETY: the context lasts as long as the process.
        unsafe { self.api.cuCtxSetCurrent(self.handle) }
    }
}

impl Driver {
    /// Opens the driver for the first GPU.
    pub fn open() -> Result<Self> {
        let api = Api::get()?;
        // SAFETY: `cuInit` may be called any number of times.
        unsafe { api.cuInit(0)? };
        Ok(Self { api, ordinal: 0 })
    }

    #[must_use]
    pub fn for_gpu(self, ordinal: usize) -> Self {
        Self {
            ordinal: ordinal as c_int,
            ..self
        }
    }

    pub fn count(self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the call writes only to its argument.
        unsafe { self.api.cuDeviceGetCount(&mut count)? };
        Ok(count as usize)
    }

    /// Returns the newest CUDA version that the driver supports, as its major and minor numbers.
    pub fn cuda_version(self) -> Result<(i32, i32)> {
        let mut version = 0;
        // SAFETY: the call writes only to its argument.
        unsafe { self.api.cuDriverGetVersion(&mut version)? };
        Ok((version / 1000, version % 1000 / 10))
    }

    pub fn card_name(self) -> Result<String> {
        let mut name = [0_u8; 256];
        let device = self.device()?;
        // SAFETY: the array has room for that many bytes, and its last stays 0.
        unsafe { self.api.cuDeviceGetName(name.as_mut_ptr(), 255, device)? };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        Ok(name.to_string_lossy().into_owned())
    }

    pub fn card(self) -> Result<Card> {
        let device = self.device()?;
        let mut memory = 0;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: each call writes only to its first argument.
        unsafe {
            self.api.cuDeviceTotalMem_v2(&mut memory, device)?;
            self.api
                .cuDeviceGetAttribute(&mut major, COMPUTE_CAPABILITY_MAJOR, device)?;
            self.api
                .cuDeviceGetAttribute(&mut minor, COMPUTE_CAPABILITY_MINOR, device)?;
        }
        Ok(Card {
            memory: Bytes(memory as u64),
            capability: Capability {
                major: major as u32,
                minor: minor as u32,
            },
        })
    }

    fn primary_context(self) -> Result<Context> {
        let api = self.api;
        let mut handle = ptr::null_mut();
        // SAFETY: the call writes only to its first argument.
        unsafe { api.cuDevicePrimaryCtxRetain(&mut handle, self.device()?)? };
        Ok(Context { api, handle })
    }

    /// Makes the GPU's primary context current on this thread.
    pub fn enter_context(self) -> Result<()> {
        self.primary_context()?.enter()
    }

    /// Measures the GPU memory that a CUDA context takes.
    ///
    /// The driver does not say whose memory is whose, and free memory can be read only from inside
    /// a context. So this makes a second context for a moment, which a GPU in exclusive mode
    /// refuses.
    pub fn measure_context(self) -> Result<Bytes> {
        self.enter_context()?;
        let with_one = self.free_memory()?;
        let mut second = ptr::null_mut();
        // SAFETY: the new context is current until it is destroyed, and then the primary one is
        // again.
        unsafe {
            self.api.cuCtxCreate_v2(&mut second, 0, self.device()?)?;
            let with_two = self.free_memory();
            self.api.cuCtxDestroy_v2(second)?;
            self.enter_context()?;
            Ok(with_one.saturating_sub(with_two?))
        }
    }

    fn free_memory(self) -> Result<Bytes> {
        let mut free = 0;
        // SAFETY: the call writes only to its arguments.
        unsafe { self.api.cuMemGetInfo_v2(&mut free, &mut 0)? };
        Ok(Bytes(free as u64))
    }

    fn device(self) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the call writes only to its first argument.
        unsafe { self.api.cuDeviceGet(&mut device, self.ordinal)? };
        Ok(device)
    }
}
