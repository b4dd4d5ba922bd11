//! Generates the protocol's Rust code and its descriptors, without `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const KSERVE: &str = "inference/kserve.proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=plimsoll");
    println!("cargo:rerun-if-changed=inference");

    let public = protox::compile(["plimsoll/v1/inference.proto", KSERVE], ["."])?;
    fs::write(
        PathBuf::from(env::var("OUT_DIR")?).join("inference.bin"),
        public.encode_to_vec(),
    )?;

    let mut generator = tonic_prost_build::configure();
    for message in [
        "GetStatusResponse",
        "ModelStatus",
        "TenantStatus",
        "Wait",
        "RefusalCount",
        "WorkerStatus",
        "WorkerModel",
        "Memory",
    ] {
        generator = generator.type_attribute(
            format!(".plimsoll.v1.{message}"),
            "#[derive(serde::Serialize)]",
        );
    }
    generator
        // Images are passed on, and sent again after a hand-back, without being copied.
        .bytes(".plimsoll.v1.Part.image")
        .bytes(".plimsoll.worker.v1.Image.file")
        // Its table of errors is indented, which rustdoc would run as a test.
        .disable_comments([".plimsoll.v1.Inference", "plimsoll.v1.Inference"])
        .compile_fds(protox::compile(
            ["plimsoll/worker/v1/worker.proto", KSERVE],
            ["."],
        )?)?;
    Ok(())
}
