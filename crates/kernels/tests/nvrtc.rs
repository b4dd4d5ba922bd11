//! Every kernel through the real NVRTC, for every GPU that we support. Nothing is run.
#![cfg(test)]
#![allow(unsafe_code)]

use std::{cell::RefCell, collections::HashSet, env, path::Path, rc::Rc};

use plimsoll_kernels::{
    Kernel, KernelGroup, KernelVariant, NumberType, Program, Result,
    check::{Suite, compare},
    driver::Nvrtc,
    host::{Executor, HostGpu},
};
use plimsoll_testing::sample;

/// Notes each kernel's program, and runs its reference.
struct Collector(Rc<RefCell<HashSet<Program>>>);

impl Executor for Collector {
    unsafe fn execute(&self, kernel: &dyn Kernel, variant: KernelVariant) -> Result<()> {
        self.0.borrow_mut().insert(kernel.program());
        // SAFETY: as the caller promises.
        unsafe { kernel.reference(variant.numbers) };
        Ok(())
    }
}

fn programs(variant: KernelVariant) -> HashSet<Program> {
    let programs = Rc::default();
    let gpu = HostGpu::new(variant, Collector(Rc::clone(&programs)));
    for case in KernelGroup::all().flat_map(|group| Suite::general().cases(group)) {
        compare(&gpu, &*case).unwrap();
    }
    programs.take()
}

/// A sample has some programs of every kernel, and each `seed` picks others.
fn sample_of(programs: HashSet<Program>, seed: u64) -> Vec<Program> {
    let mut programs = Vec::from_iter(programs);
    programs.sort_by_cached_key(|program| format!("{program:?}"));
    programs
        .chunk_by(|one, next| one.name == next.name)
        .flat_map(|of_one_kernel| sample(of_one_kernel, 2, seed))
        .cloned()
        .collect()
}

/// A GPU's other variants differ in a few instructions, and are compiled for 9.0 alone.
fn assert_compiles_without_spills(
    capability: &str,
    numbers: NumberType,
    is_turing: bool,
    seed: u64,
) {
    let variant = KernelVariant { numbers, is_turing };
    let nvrtc = Nvrtc::open(&Path::new(&env::var("LIBTORCH").unwrap()).join("lib")).unwrap();
    let programs = sample_of(programs(variant), seed);
    let kernel_names: HashSet<_> = programs.iter().map(|program| program.name).collect();
    assert_eq!(kernel_names.len(), 17);
    let mut faults = Vec::new();
    for program in programs {
        let compiled = nvrtc.compile(&program, variant, capability.parse().unwrap());
        let log = compiled.unwrap().log;
        let resources = log.lines().find(|line| line.contains("Used")).unwrap();
        println!("{capability} {program:?}: {resources}");
        let no_spills = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
        if !log.contains(no_spills) || log.contains("warning") {
            faults.push(format!("{program:?}: {log}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

macro_rules! architectures {
    ($($name:ident: $capability:literal, $numbers:ident, $is_turing:literal, $seed:literal;)*) => {
        $(#[test]
        fn $name() {
            assert_compiles_without_spills($capability, NumberType::$numbers, $is_turing, $seed);
        })*
    };
}

architectures! {
    sm_75: "7.5", F16, true, 1;
    sm_80: "8.0", Bf16, false, 2;
    sm_86: "8.6", Bf16, false, 3;
    sm_89: "8.9", Bf16, false, 4;
    sm_90: "9.0", Bf16, false, 5;
    sm_90_in_f16: "9.0", F16, false, 6;
    sm_90_in_the_turing_form: "9.0", F16, true, 7;
    sm_100: "10.0", Bf16, false, 8;
    sm_120: "12.0", Bf16, false, 9;
}
