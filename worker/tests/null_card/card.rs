//! Starts processes on the null card, and reads its books.
#![allow(unsafe_code)]

use std::{env, ffi::OsStr, ops::Sub, path::Path, process::Command, sync::LazyLock, thread};

use libloading::Library;
use plimsoll_plan::{CUDA_CONTEXT, device::DeviceChoice};
use plimsoll_units::Bytes;
use plimsoll_worker::{
    device::Device,
    engine::{runner::Runner, start},
};

use crate::rig;

/// The null card's library has the driver's name, so this finds it once it is preloaded.
// SAFETY: the library is loaded already, so no initialiser runs.
pub static DRIVER: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

#[derive(Debug, Clone, Copy)]
pub struct NullCard {
    /// The major number times ten, plus the minor number.
    pub capability: u32,
    pub memory: Bytes,
    /// What each context takes of the memory.
    pub context: Bytes,
}

impl NullCard {
    pub const TURING: Self = Self {
        capability: 75,
        memory: Bytes::mib(4096),
        context: CUDA_CONTEXT,
    };
    pub const AMPERE: Self = Self {
        capability: 86,
        ..Self::TURING
    };
    pub const HOPPER: Self = Self {
        capability: 90,
        context: Bytes::mib(545),
        ..Self::TURING
    };

    /// A program for which this card is `cuda:0`.
    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        let library =
            env::var_os("NULL_CARD_LIBRARY").expect("run these tests with `make test-cuda`");
        assert!(
            Path::new(&library).exists(),
            "{library:?} has not been built"
        );
        let mut command = Command::new(program);
        command.env("LD_PRELOAD", library);
        command.env("NULL_CARD_CAPABILITY", self.capability.to_string());
        command.env("NULL_CARD_BYTES", self.memory.0.to_string());
        command.env("NULL_CARD_CONTEXT_BYTES", self.context.0.to_string());
        command
    }

    /// Runs the calling test again in a process of its own, and `body` there. libtorch reads a
    /// card's properties and its allocator's cap only once in a process.
    pub fn run(self, body: impl FnOnce()) {
        self.run_with_refusals(0, body);
    }

    /// The same, for a test that makes this many wrong calls on purpose.
    pub fn run_with_refusals(self, refusals: u64, body: impl FnOnce()) {
        if env::var_os("NULL_CARD_CAPABILITY").is_some() {
            body();
            assert_eq!(
                counts().refusals,
                refusals,
                "the calls that the null card refused"
            );
            return;
        }
        let thread = thread::current();
        let test = thread.name().unwrap();
        let mut command = self.command(env::current_exe().unwrap());
        command.args([test, "--exact", "--nocapture"]);
        let output = command.output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        print!("{stdout}{stderr}");
        assert!(
            output.status.success(),
            "the test's process ended with {}",
            output.status
        );
        assert!(
            stdout.contains(" 1 passed"),
            "the test's process did not find {test}"
        );
    }
}

/// Opens the card. A process does this once.
pub fn open(flags: &str) -> Device {
    let options = rig::options(&format!("--skip-self-check {flags}"));
    Device::open(DeviceChoice::Cuda(0).into(), &options).unwrap()
}

/// Loads a model onto all the CUDA kernels, which could not pass their self-check here.
pub fn load(device: &Device, folder: &Path, flags: &str) -> Runner {
    let runner = start::load(device.clone(), folder, &rig::options(flags).plan).unwrap();
    assert_eq!(runner.backend_name(), "cuda");
    runner
}

/// `Counts` in `library/card.h` says what these are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    pub launches: u64,
    pub graph_launches: u64,
    pub graph_kernels: u64,
    pub uploads: u64,
    pub read_backs: u64,
    pub waits: u64,
    pub allocations: u64,
    pub refusals: u64,
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            launches: self.launches - earlier.launches,
            graph_launches: self.graph_launches - earlier.graph_launches,
            graph_kernels: self.graph_kernels - earlier.graph_kernels,
            uploads: self.uploads - earlier.uploads,
            read_backs: self.read_backs - earlier.read_backs,
            waits: self.waits - earlier.waits,
            allocations: self.allocations - earlier.allocations,
            refusals: self.refusals - earlier.refusals,
        }
    }
}

fn counts() -> Counts {
    let mut counts = Counts::default();
    // SAFETY: the signature is that of `library/card.cpp`.
    unsafe { DRIVER.get::<extern "C" fn(&mut Counts)>(b"null_card_counts") }.unwrap()(&mut counts);
    counts
}

/// What `work` asks of the card.
pub fn count(work: impl FnOnce()) -> Counts {
    let before = counts();
    work();
    counts() - before
}

/// The most that this process has ever held by the driver's books, which is what `nvidia-smi` would
/// show.
pub fn peak_bytes() -> Bytes {
    let mut bytes = 0;
    // SAFETY: the signature is that of `library/card.cpp`.
    unsafe { DRIVER.get::<extern "C" fn(&mut u64)>(b"null_card_peak_bytes") }.unwrap()(&mut bytes);
    Bytes(bytes)
}

/// Makes the next `cuMemSetAccess` run out of memory.
pub fn fail_next_set_access() {
    // SAFETY: the signature is that of `library/card.cpp`.
    unsafe { DRIVER.get::<extern "C" fn()>(b"null_card_fail_next_set_access") }.unwrap()();
}
