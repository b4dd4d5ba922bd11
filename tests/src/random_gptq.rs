//! A 4-bit GPTQ checkpoint of any size, with random weights.

use std::{
    fs::File,
    io::{BufWriter, Write},
};

use rand::{Rng, RngCore, SeedableRng, rngs::SmallRng};
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::tiny_with;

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

/// A Llama of 2,048 positions with [`tiny`](crate::tiny)'s tokenizer. The widths are multiples of 128.
pub fn random_gptq(layers: usize, hidden: usize, inner: usize) -> TempDir {
    let config = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": hidden, "intermediate_size": inner,
        "num_hidden_layers": layers, "num_attention_heads": hidden / HEAD_SIZE, "max_position_embeddings": 2048,
        "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": GROUP},
    });
    let floats = |exponent, signed| Values::Floats { exponent, signed };
    let mut tensors = vec![
        ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, hidden], floats(-1, true)),
        ("lm_head.weight".to_owned(), vec![VOCABULARY, hidden], floats(-6, true)),
        ("model.norm.weight".to_owned(), vec![hidden], floats(-1, false)),
    ];
    for layer in (0..layers).map(|index| format!("model.layers.{index}")) {
        for norm in ["input_layernorm", "post_attention_layernorm"] {
            tensors.push((format!("{layer}.{norm}.weight"), vec![hidden], floats(-1, false)));
        }
        let attention = ["q", "k", "v", "o"].map(|name| (format!("self_attn.{name}"), hidden, hidden));
        let mlp = [("gate", hidden, inner), ("up", hidden, inner), ("down", inner, hidden)];
        for (name, inputs, outputs) in
            attention.into_iter().chain(mlp.map(|(name, from, to)| (format!("mlp.{name}"), from, to)))
        {
            tensors.extend([
                (format!("{layer}.{name}_proj.qweight"), vec![inputs / 8, outputs], Values::Codes),
                (format!("{layer}.{name}_proj.qzeros"), vec![inputs / GROUP, outputs / 8], Values::Zeros),
                (format!("{layer}.{name}_proj.scales"), vec![inputs / GROUP, outputs], floats(-10, false)),
            ]);
        }
    }
    let folder = tiny_with(&[("config.json", config.to_string().as_bytes())]);
    write(File::create(folder.path().join("model.safetensors")).unwrap(), &tensors);
    folder
}

fn write(file: File, tensors: &[(String, Vec<usize>, Values)]) {
    let kind = |values| if matches!(values, Values::Floats { .. }) { ("F16", 2) } else { ("I32", 4) };
    let bytes = |shape: &[usize], values| shape.iter().product::<usize>() * kind(values).1;
    let (mut header, mut end) = (Map::new(), 0);
    for (name, shape, values) in tensors {
        let start = end;
        end += bytes(shape, *values);
        header.insert(
            name.clone(),
            json!({"dtype": kind(*values).0, "shape": shape, "data_offsets": [start, end]}),
        );
    }
    let (header, mut file, mut rng) =
        (json!(header).to_string(), BufWriter::new(file), SmallRng::seed_from_u64(0));
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    for (_, shape, values) in tensors {
        let mut data = vec![0x77; bytes(shape, *values)];
        match *values {
            Values::Codes => rng.fill_bytes(&mut data),
            Values::Zeros => {}
            Values::Floats { exponent, signed } => {
                let (fixed, random) = (((exponent + 15) as u16) << 10, if signed { 0x83FF } else { 0x03FF });
                data.as_chunks_mut()
                    .0
                    .iter_mut()
                    .for_each(|number| *number = (fixed | rng.random::<u16>() & random).to_le_bytes());
            }
        }
        file.write_all(&data).unwrap();
    }
    file.flush().unwrap();
}
