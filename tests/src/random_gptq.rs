//! A 4-bit GPTQ checkpoint of any size, with random weights.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
};

use plimsoll_model::config::ModelSpec;
use rand::{Rng, RngCore, SeedableRng, rngs::SmallRng};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{model_with, tiny_with};

const GROUP: usize = 128;
const VOCABULARY: usize = 32_000;
const HEAD_SIZE: usize = 128;

#[derive(Clone, Copy)]
enum Values {
    Codes,
    /// The middle code, as version 1 stores it.
    Zeros,
    /// f16 numbers from `2^exponent` up to twice that, or their negatives too.
    Floats {
        exponent: i16,
        signed: bool,
    },
}

impl Values {
    fn dtype(self) -> &'static str {
        match self {
            Self::Floats { .. } => "F16",
            Self::Codes | Self::Zeros => "I32",
        }
    }

    fn element_bytes(self) -> usize {
        match self {
            Self::Floats { .. } => 2,
            Self::Codes | Self::Zeros => 4,
        }
    }
}

/// A Llama of 2,048 positions with [`tiny`](crate::tiny)'s tokenizer.
/// The widths are multiples of 128.
pub fn random_gptq(layers: usize, hidden: usize, inner: usize) -> TempDir {
    random_gptq_of(llama(layers, hidden, inner))
}

/// Any model, with the same tokenizer.
pub fn random_gptq_of(config: Value) -> TempDir {
    fill(tiny_with(&[]), config)
}

/// The smallest such Llama, with another `tokenizer.json` of `vocab_size` tokens.
pub fn random_gptq_with_tokenizer(tokenizer: &[u8], vocab_size: usize) -> TempDir {
    let mut config = llama(1, HEAD_SIZE, HEAD_SIZE);
    config["vocab_size"] = vocab_size.into();
    fill(tiny_with(&[("tokenizer.json", tokenizer)]), config)
}

/// A LLaVA with such a Llama, and the tiny one's tokenizer.
/// `tower` is its `vision_config`, for 336 pixels.
pub fn random_llava(layers: usize, hidden: usize, inner: usize, tower: &Value) -> TempDir {
    let settings = br#"{"image_processor": {"size": 336, "crop_size": 336}}"#;
    let config = json!({
        "model_type": "llava",
        "image_token_index": 259,
        "text_config": llama(layers, hidden, inner),
        "vision_config": tower,
    });
    let folder = model_with("llava", &[("processor_config.json", settings)]);
    fill(folder, config)
}

fn llama(layers: usize, hidden: usize, inner: usize) -> Value {
    json!({
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden / HEAD_SIZE,
        "max_position_embeddings": 2048,
    })
}

fn fill(folder: TempDir, mut config: Value) -> TempDir {
    config["quantization_config"] = json!({"quant_method": "gptq", "bits": 4, "group_size": GROUP});
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let config = ModelSpec::read(folder.path()).unwrap();
    let floats = |exponent, signed| Values::Floats { exponent, signed };
    let values = |name: &str| match name {
        "model.embed_tokens.weight" => floats(-1, true),
        _ if name.contains("norm") && name.ends_with("weight") => floats(-1, false),
        _ => floats(-6, true),
    };
    let mut tensors = Vec::new();
    for (name, shape) in config.tensors() {
        let values = values(&name);
        tensors.push((name, shape, values));
    }
    for linear in config.linears() {
        let inputs = linear.inputs;
        let groups = inputs / GROUP;
        for module in &linear.modules {
            if !module.encoding.is_packed() {
                continue;
            }
            let outputs = module.outputs;
            for (suffix, shape, values) in [
                ("qweight", vec![inputs / 8, outputs], Values::Codes),
                ("qzeros", vec![groups, outputs / 8], Values::Zeros),
                ("scales", vec![groups, outputs], floats(-10, false)),
            ] {
                tensors.push((format!("{}.{suffix}", module.name), shape, values));
            }
        }
    }
    let file = File::create(folder.path().join("model.safetensors")).unwrap();
    write(file, &tensors);
    folder
}

fn write(file: File, tensors: &[(String, Vec<usize>, Values)]) {
    let bytes =
        |shape: &[usize], values: Values| shape.iter().product::<usize>() * values.element_bytes();
    let mut header = Map::new();
    let mut end = 0;
    for (name, shape, values) in tensors {
        let start = end;
        end += bytes(shape, *values);
        let entry = json!({"dtype": values.dtype(), "shape": shape, "data_offsets": [start, end]});
        header.insert(name.clone(), entry);
    }
    let header = json!(header).to_string();
    let mut file = BufWriter::new(file);
    let mut rng = SmallRng::seed_from_u64(0);
    file.write_all(&header.len().to_le_bytes()).unwrap();
    file.write_all(header.as_bytes()).unwrap();
    for (_, shape, values) in tensors {
        let mut data = vec![0x77; bytes(shape, *values)];
        match *values {
            Values::Codes => rng.fill_bytes(&mut data),
            Values::Zeros => {}
            Values::Floats { exponent, signed } => {
                let exponent_bits = ((exponent + 15) as u16) << 10;
                let random_mask = if signed { 0x83FF } else { 0x03FF };
                for number in data.as_chunks_mut().0 {
                    let random_bits = rng.random::<u16>() & random_mask;
                    *number = (exponent_bits | random_bits).to_le_bytes();
                }
            }
        }
        file.write_all(&data).unwrap();
    }
    file.flush().unwrap();
}
