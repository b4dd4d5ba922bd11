//! Fuzz targets for Plimsoll's own parsers. A target takes any bytes, and panics if its parser
//! breaks a property. `make fuzz` searches for such bytes, and `make test` replays `seeds/`.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod gguf;
mod images;
mod json;
mod safetensors;
mod tool_calls;

pub type Target = fn(&[u8]);

/// Each target has the name of its folder in `seeds/`.
pub const TARGETS: [(&str, Target); 5] = [
    ("gguf", gguf::check),
    ("images", images::check),
    ("json", json::check),
    ("safetensors", safetensors::check),
    ("tool_calls", tool_calls::check),
];

/// Runs `work`, and panics if it holds more than `limit_bytes` of the heap at any time.
#[track_caller]
fn within_memory<T>(limit_bytes: usize, work: impl FnOnce() -> T) -> T {
    let mut result = None;
    let peak_bytes = allocation_counter::measure(|| result = Some(work())).bytes_max;
    assert!(
        peak_bytes <= limit_bytes as u64,
        "took {peak_bytes} bytes, but the limit is {limit_bytes}"
    );
    result.unwrap()
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::TARGETS;

    #[test]
    fn every_seed_keeps_the_properties_of_its_target() {
        let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds");
        for (name, target) in TARGETS {
            let entries: Vec<_> = fs::read_dir(seeds.join(name)).unwrap().collect();
            assert!(!entries.is_empty(), "{name} has no seeds");
            for entry in entries {
                let path = entry.unwrap().path();
                println!("{}", path.display());
                target(&fs::read(path).unwrap());
            }
        }
    }
}
