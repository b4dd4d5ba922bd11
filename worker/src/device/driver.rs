//! A physical card: finding it through the NVIDIA driver, and loading libtorch's CUDA half.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, c_char, c_int},
    fs, mem, ptr,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, Symbol};
use plimsoll_plan::{
    device::{Capability, Card},
    units::Bytes,
};

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const ALLOCATOR_SETTINGS: &str = "PYTORCH_CUDA_ALLOC_CONF";
const OLDEST_CUDA: c_int = 13;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;

/// `libcuda.so.1`, initialised. It is never unloaded.
pub struct Driver(mem::ManuallyDrop<Library>);

/// Calls a driver function with the given C signature and checks its result.
macro_rules! call {
    ($driver:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        // SAFETY: each use below spells out the signature that cuda.h gives the function.
        let code = unsafe {
            let function: Symbol<unsafe extern "C" fn($($type),*) -> c_int> = $driver.0.get(stringify!($name).as_bytes())?;
            function($($value),*)
        };
        $driver.check(stringify!($name), code)
    }};
}

impl Driver {
    pub fn open() -> Result<Self> {
        // SAFETY: the driver's initialisers have no preconditions.
        let library = unsafe { Library::new("libcuda.so.1") };
        let driver =
            Self(mem::ManuallyDrop::new(library.map_err(|_| anyhow!("no NVIDIA driver is installed"))?));
        call!(driver, cuInit(0 => u32))?;
        Ok(driver)
    }

    /// Opens the driver so that it shows only the `index`th of the visible cards.
    /// No other thread may be running yet.
    pub fn open_one(index: usize) -> Result<Self> {
        let card = pick_visible(env::var(VISIBLE_DEVICES).ok().as_deref(), index)?;
        set_variable(VISIBLE_DEVICES, &card);
        Self::open()
    }

    pub fn count(&self) -> Result<usize> {
        let mut count = 0;
        call!(self, cuDeviceGetCount(&mut count => &mut c_int))?;
        Ok(count as usize)
    }

    /// The newest that it runs, as its major and minor numbers.
    fn cuda_version(&self) -> Result<(c_int, c_int)> {
        let mut version = 0;
        call!(self, cuDriverGetVersion(&mut version => &mut c_int))?;
        Ok((version / 1000, version % 1000 / 10))
    }

    /// The first card's name, and the driver's version.
    pub fn describe(&self) -> Result<String> {
        let (mut device, mut name, (major, minor)) = (0, [0_u8; 256], self.cuda_version()?);
        call!(self, cuDeviceGet(&mut device => &mut c_int, 0 => c_int))?;
        call!(self, cuDeviceGetName(name.as_mut_ptr() => *mut u8, 255 => c_int, device => c_int))?;
        let release = fs::read_to_string("/sys/module/nvidia/version").unwrap_or("unknown".to_owned());
        let (name, memory) =
            (CStr::from_bytes_until_nul(&name)?.to_string_lossy(), self.first_card()?.memory);
        Ok(format!("{name} with {memory}, driver {} for CUDA {major}.{minor}", release.trim()))
    }

    pub fn first_card(&self) -> Result<Card> {
        let (cuda, revision) = self.cuda_version()?;
        ensure!(
            cuda >= OLDEST_CUDA,
            "the NVIDIA driver is for CUDA {cuda}.{revision}, and libtorch needs CUDA {OLDEST_CUDA}; update the driver"
        );
        let (mut device, mut memory, mut major, mut minor) = (0, 0, 0, 0);
        call!(self, cuDeviceGet(&mut device => &mut c_int, 0 => c_int))?;
        call!(self, cuDeviceTotalMem_v2(&mut memory => &mut usize, device => c_int))?;
        for (value, attribute) in
            [(&mut major, COMPUTE_CAPABILITY_MAJOR), (&mut minor, COMPUTE_CAPABILITY_MINOR)]
        {
            call!(self, cuDeviceGetAttribute(value => &mut c_int, attribute => c_int, device => c_int))?;
        }
        Ok(Card {
            memory: Bytes(memory as u64),
            capability: Capability { major: major as u32, minor: minor as u32 },
        })
    }

    fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: the signature is that of cuda.h, and the text is static or null.
        let text = unsafe {
            let describe: Symbol<unsafe extern "C" fn(c_int, &mut *const c_char) -> c_int> =
                self.0.get(b"cuGetErrorString")?;
            describe(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        bail!("the NVIDIA driver says: {} ({function}, code {code})", text.to_string_lossy())
    }
}

/// Loads `libtorch_cuda.so`, with its allocator capped at `cap`. This must come before any other
/// libtorch call, while no other thread reads the environment.
pub fn load_libtorch_cuda(card: Card, cap: Bytes) -> Result<()> {
    // libtorch reads only the first of these that is set.
    let theirs = [ALLOCATOR_SETTINGS, "PYTORCH_ALLOC_CONF"].into_iter().find_map(|name| env::var(name).ok());
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let fraction = cap.0 as f64 / card.memory.0 as f64;
    set_variable(ALLOCATOR_SETTINGS, &allocator_settings(&kernel, theirs.as_deref(), fraction));
    // No tensor is shared between processes, and preparing for it needs NVML, which containers may lack.
    set_variable("TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC", "0");

    // SAFETY: the library's initialisers only register its kernels with libtorch.
    let library = unsafe { Library::open(Some("libtorch_cuda.so"), RTLD_LAZY | RTLD_GLOBAL) };
    library
        .map(mem::forget)
        .context("cannot load libtorch's CUDA libraries; `make build CUDA=1` fetches them, and `make install CUDA=1` installs them")
}

/// The last mention of a key wins, so the operator can change anything but the cap.
fn allocator_settings(kernel: &str, theirs: Option<&str>, fraction: f64) -> String {
    // Expandable segments prevent fragmentation, but fail on many WSL2 drivers (pytorch/pytorch#192330).
    let on_wsl = kernel.to_lowercase().contains("microsoft");
    let segments = if on_wsl { "expandable_segments:False" } else { "expandable_segments:True" };
    let cap = format!("per_process_memory_fraction:{fraction:.6}");
    let parts = [segments, theirs.unwrap_or_default().trim_matches([',', ' ']), &cap];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(",")
}

fn set_variable(name: &str, value: &str) {
    // SAFETY: callers run at the start of `main`, before any thread that reads the environment.
    unsafe { env::set_var(name, value) }
}

fn pick_visible(visible: Option<&str>, index: usize) -> Result<String> {
    let Some(visible) = visible else { return Ok(index.to_string()) };
    let card = visible.split(',').map(str::trim).filter(|card| !card.is_empty()).nth(index);
    card.map(str::to_owned)
        .with_context(|| format!("{VISIBLE_DEVICES}={visible:?} has no card number {index}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_allocator_is_always_capped_and_the_operator_may_set_the_rest() {
        let plain = "expandable_segments:True,per_process_memory_fraction:0.500000";
        assert_eq!(allocator_settings("6.8.0-generic", None, 0.5), plain);
        assert_eq!(
            allocator_settings("5.15.167.4-microsoft-standard-WSL2", Some("max_split_size_mb:64,"), 0.5),
            "expandable_segments:False,max_split_size_mb:64,per_process_memory_fraction:0.500000"
        );
    }

    #[test]
    fn an_index_counts_among_the_visible_cards() {
        assert_eq!(pick_visible(None, 2).unwrap(), "2");
        assert_eq!(pick_visible(Some("3, GPU-9f2c"), 1).unwrap(), "GPU-9f2c");
        assert!(pick_visible(Some("3"), 1).is_err());
        assert!(pick_visible(Some(""), 0).is_err());
    }
}
