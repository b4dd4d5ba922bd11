//! Whole models on the GPU against the CPU, which covers norms, rotations, activations and the
//! vision tower.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use plimsoll_plan::{
    device::DeviceChoice,
    options::{DtypeChoice, EngineOptions, PlanOptions},
};
use plimsoll_units::{CacheSpec, Pages};
use serde_json::{Value, json};

use super::{Report, write_random_model};
use crate::{
    backend::self_check::difference,
    batch::Chunk,
    device::Device,
    engine::start,
    memory::{BlockTable, PageId, PageMoves},
};

/// The allowed error, as a fraction of the largest result. A wrong kernel is off by about all of
/// it.
const ALLOWED: f32 = 0.1;
const TILE: usize = 28;

pub fn check(gpu: &Device, options: &EngineOptions, report: &mut Report) -> Result<()> {
    let llava = json!({
        "model_type": "llava", "image_token_index": 299,
        "text_config": {
            "model_type": "llama", "vocab_size": 300, "max_position_embeddings": 256,
            "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
        "vision_config": {
            "model_type": "clip_vision_model", "image_size": TILE, "patch_size": 7,
            "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
    });
    let gpt2 = json!({
        "model_type": "gpt2", "vocab_size": 300, "n_positions": 256, "n_embd": 128, "n_layer": 2,
        "n_head": 2,
    });
    for (name, config) in [("Llama with a tower", llava), ("GPT-2", gpt2)] {
        report.note(name, compare(&config, gpu, options))?;
    }
    Ok(())
}

fn compare(config: &Value, gpu: &Device, options: &EngineOptions) -> Result<String> {
    let folder = tempfile::tempdir()?;
    write_random_model(config, folder.path())?;
    let preprocessor = json!({
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": TILE},
        "crop_size": {"height": TILE, "width": TILE},
    });
    let preprocessor_path = folder.path().join("preprocessor_config.json");
    fs::write(preprocessor_path, preprocessor.to_string())?;

    let exact = PlanOptions {
        dtype: DtypeChoice::F32,
        ..options.plan
    };
    let on_gpu = results(gpu.clone(), folder.path(), &options.plan)?;
    let cpu = Device::open(DeviceChoice::Cpu.into(), options)?;
    let on_cpu = results(cpu, folder.path(), &exact)?;
    let mut worst = 0_f32;
    for (actual, expected) in on_gpu.iter().zip(&on_cpu) {
        let magnitudes = expected.iter().map(|value| value.abs());
        let largest = magnitudes.fold(f32::MIN_POSITIVE, f32::max);
        worst = worst.max(difference(actual, expected) / largest);
    }
    let found = format!(
        "{:.1}% from the CPU's results; {:.0}% is allowed",
        100.0 * worst,
        100.0 * ALLOWED
    );
    ensure!(worst <= ALLOWED, found);
    Ok(found)
}

/// The logits of a prompt and of one more token, and a tile's embeddings if the model has a vision
/// tower.
fn results(device: Device, folder: &Path, options: &PlanOptions) -> Result<Vec<Vec<f32>>> {
    let mut runner = start::load(device, folder, options)?;
    let tokens: Vec<_> = (0..31).map(|at| at * 37 % 290).collect();
    let block_tables = [BlockTable::new(CacheSpec::Full, vec![PageId(0), PageId(1)])];
    runner.resize_cache(&PageMoves::new(), Pages(2))?;
    let mut results = Vec::new();
    for (start, end) in [(0, 30), (30, 31)] {
        let chunk = Chunk {
            tokens: &tokens[start..end],
            start,
            block_tables: &block_tables,
            logit_rows: 1,
            ..Chunk::default()
        };
        results.push(runner.logits(&[chunk])?);
    }
    if runner.preprocessor.is_some() {
        let pixels: Vec<u8> = (0..3 * TILE * TILE)
            .map(|at| (at * 31 % 251) as u8)
            .collect();
        results.push(runner.encode(&pixels)?);
    }
    Ok(results)
}
