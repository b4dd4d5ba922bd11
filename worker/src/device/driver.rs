//! A physical GPU: finding it through the NVIDIA driver, and loading libtorch's CUDA half.
#![allow(unsafe_code)]

use std::{env, fs, mem};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use plimsoll_kernels::{Card, driver::Driver};
use plimsoll_plan::device::DeviceChoice;
use plimsoll_units::Bytes;

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const ALLOCATOR_SETTINGS: &str = "PYTORCH_CUDA_ALLOC_CONF";
const OLDEST_CUDA: i32 = 13;

/// Opens the driver so that it shows only these of the visible GPUs, in this order. No other thread
/// may be running yet.
pub fn open_only(devices: &[DeviceChoice]) -> Result<Driver> {
    let visible = env::var(VISIBLE_DEVICES).ok();
    let mut gpus = Vec::new();
    for &device in devices {
        if let DeviceChoice::Cuda(index) = device {
            gpus.push(pick_visible(visible.as_deref(), index)?);
        }
    }
    set_variable(VISIBLE_DEVICES, &gpus.join(","));
    let driver = super::discovery::open_driver()?;
    let (cuda, revision) = driver.cuda_version()?;
    ensure!(
        cuda >= OLDEST_CUDA,
        "the NVIDIA driver is for CUDA {cuda}.{revision}, and libtorch needs CUDA {OLDEST_CUDA}; \
         update the driver to 580 or newer"
    );
    Ok(driver)
}

/// The first GPU's name, and the driver's version.
pub fn describe(driver: Driver) -> Result<String> {
    let (major, minor) = driver.cuda_version()?;
    let release = fs::read_to_string("/sys/module/nvidia/version").unwrap_or("unknown".to_owned());
    let name = driver.card_name()?;
    Ok(format!(
        "{name} with {}, driver {} for CUDA {major}.{minor}",
        driver.card()?.memory,
        release.trim()
    ))
}

pub fn kernel_release() -> String {
    fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default()
}

fn is_wsl(kernel: &str) -> bool {
    kernel.to_lowercase().contains("microsoft")
}

/// The memory that must stay free on a GPU. Under WSL2 a full GPU spills to the host and never
/// fails (microsoft/WSL#11050).
pub fn kept_free(kernel: &str, card: Card) -> Bytes {
    if is_wsl(kernel) {
        Bytes(card.memory.0 / 8)
    } else {
        Bytes(0)
    }
}

/// Loads `libtorch_cuda.so`, with its allocator capped at `cap`. This must come before any other
/// libtorch call, while no other thread reads the environment.
pub fn load_libtorch_cuda(card: Card, cap: Bytes) -> Result<()> {
    // libtorch reads only the first of these that is set.
    let inherited = [ALLOCATOR_SETTINGS, "PYTORCH_ALLOC_CONF"]
        .into_iter()
        .find_map(|name| env::var(name).ok());
    let fraction = cap.0 as f64 / card.memory.0 as f64;
    let settings = allocator_settings(&kernel_release(), inherited.as_deref(), fraction);
    set_variable(ALLOCATOR_SETTINGS, &settings);
    // No tensor is shared between processes, and preparing for it needs NVML, which containers may
    // lack.
    set_variable("TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC", "0");

    // SAFETY: the library's initialisers only register its kernels with libtorch.
    let library = unsafe { Library::open(Some("libtorch_cuda.so"), RTLD_LAZY | RTLD_GLOBAL) };
    let library = library.context(
        "cannot load libtorch's CUDA libraries; `make build CUDA=1` fetches them, and \
         `make install CUDA=1` installs them",
    )?;
    // The library stays loaded for the life of the process.
    mem::forget(library);
    Ok(())
}

/// The last mention of a key wins, so the operator can change anything but the cap.
fn allocator_settings(kernel: &str, inherited: Option<&str>, fraction: f64) -> String {
    // Expandable segments prevent fragmentation, but fail on many WSL2 drivers
    // (pytorch/pytorch#192330).
    let segments = if is_wsl(kernel) {
        "expandable_segments:False"
    } else {
        "expandable_segments:True"
    };
    let cap = format!("per_process_memory_fraction:{fraction:.6}");
    let inherited = inherited.unwrap_or_default().trim_matches([',', ' ']);
    if inherited.is_empty() {
        format!("{segments},{cap}")
    } else {
        format!("{segments},{inherited},{cap}")
    }
}

fn set_variable(name: &str, value: &str) {
    // SAFETY: callers run at the start of `main`, before any thread that reads the environment.
    unsafe { env::set_var(name, value) }
}

fn pick_visible(visible: Option<&str>, index: usize) -> Result<String> {
    let Some(visible) = visible else {
        return Ok(index.to_string());
    };
    let gpu = visible
        .split(',')
        .map(str::trim)
        .filter(|gpu| !gpu.is_empty())
        .nth(index);
    gpu.map(str::to_owned)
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
            allocator_settings(
                "5.15.167.4-microsoft-standard-WSL2",
                Some("max_split_size_mb:64,"),
                0.5
            ),
            "expandable_segments:False,max_split_size_mb:64,per_process_memory_fraction:0.500000"
        );
    }

    #[test]
    fn an_eighth_of_the_gpu_stays_free_under_wsl2_alone() {
        let card = Card {
            memory: Bytes::mib(8192),
            capability: plimsoll_kernels::Capability::AMPERE,
        };
        assert_eq!(
            kept_free("5.15.167.4-microsoft-standard-WSL2", card),
            Bytes::mib(1024)
        );
        assert_eq!(kept_free("6.8.0-generic", card), Bytes(0));
    }

    #[test]
    fn an_index_counts_among_the_visible_gpus() {
        assert_eq!(pick_visible(None, 2).unwrap(), "2");
        assert_eq!(pick_visible(Some("3, GPU-9f2c"), 1).unwrap(), "GPU-9f2c");
        assert!(pick_visible(Some("3"), 1).is_err());
        assert!(pick_visible(Some(""), 0).is_err());
    }
}
