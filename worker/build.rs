//! Compiles the C++ beside libtorch, and records libtorch's place in the binaries.

use std::{env, error::Error, path::PathBuf};

const SOURCES: [&str; 4] = [
    "src/device/shim.cpp",
    "src/device/sim/allocator.cpp",
    "src/device/sim/dispatch.cpp",
    "src/device/sim/stand_ins.cpp",
];

fn main() -> Result<(), Box<dyn Error>> {
    let lib = PathBuf::from(env::var("DEP_TCH_LIBTORCH_LIB")?);
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| lib.join(".."), PathBuf::from);
    for source in SOURCES
        .iter()
        .chain(&["src/device/capped_allocator.h", "src/device/sim/sim.h"])
    {
        println!("cargo:rerun-if-changed={source}");
    }
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(1)
        .flag("-isystem")
        .flag(root.join("include"))
        .files(SOURCES)
        .try_compile("plimsoll_device")?;
    // An installed worker has libtorch near it. An old-style rpath comes before LD_LIBRARY_PATH,
    // where another may lie.
    let installed = "$ORIGIN/../lib/plimsoll/torch/lib";
    println!(
        "cargo:rustc-link-arg=-Wl,--disable-new-dtags,-rpath,{installed}:{}",
        lib.display()
    );
    Ok(())
}
