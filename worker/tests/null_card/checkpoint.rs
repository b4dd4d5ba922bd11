//! Checkpoints in the shapes of large models. Their files are sparse: they take no space, and hold
//! zeros.

use std::{
    fs::{self, File},
    io::Write,
};

use plimsoll_model::config::ModelSpec;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const GPTQ_GROUP: usize = 128;
const CODES_PER_WORD: usize = 8;

#[derive(Debug, Clone, Copy)]
pub struct Llama3 {
    pub layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    heads: usize,
    /// With any, the model is a Mixtral whose experts have `intermediate_size`.
    experts: usize,
}

pub const LLAMA_3_8B: Llama3 = Llama3 {
    layers: 32,
    hidden_size: 4096,
    intermediate_size: 14_336,
    heads: 32,
    experts: 0,
};
/// Each expert is much smaller than a page of libtorch's allocator.
pub const SMALL_EXPERTS: Llama3 = Llama3 {
    layers: 6,
    hidden_size: 2048,
    intermediate_size: 768,
    heads: 16,
    experts: 64,
};
pub const LLAMA_3_70B: Llama3 = Llama3 {
    layers: 80,
    hidden_size: 8192,
    intermediate_size: 28_672,
    heads: 64,
    experts: 0,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Bf16,
    Gptq4,
}

struct StoredTensor {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
}

impl Llama3 {
    pub fn write(self, encoding: Encoding) -> TempDir {
        // Reading a hole takes no memory in tmpfs, whereas on a disk it fills the page cache.
        let folder = TempDir::new_in("/dev/shm").unwrap();
        let config_json = self.config(encoding).to_string();
        fs::write(folder.path().join("config.json"), config_json).unwrap();
        let config = ModelSpec::read(folder.path()).unwrap();
        let file = File::create(folder.path().join("model.safetensors")).unwrap();
        write_sparse(file, &stored_tensors(&config));
        folder
    }

    fn config(self, encoding: Encoding) -> Value {
        let mut config = json!({
            "model_type": "llama",
            "vocab_size": 128_256,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": 8,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": false,
        });
        if self.experts > 0 {
            config["model_type"] = "mixtral".into();
            config["num_local_experts"] = self.experts.into();
            config["num_experts_per_tok"] = 4.into();
        }
        if encoding == Encoding::Gptq4 {
            config["quantization_config"] =
                json!({"quant_method": "gptq", "bits": 4, "group_size": GPTQ_GROUP});
        }
        config
    }
}

fn stored_tensors(config: &ModelSpec) -> Vec<StoredTensor> {
    let mut tensors = Vec::new();
    for (name, shape) in config.tensors() {
        tensors.push(StoredTensor {
            name,
            dtype: "BF16",
            shape,
        });
    }
    for linear in config.linears() {
        let groups = linear.inputs / GPTQ_GROUP;
        for module in &linear.modules {
            if !module.encoding.is_packed() {
                continue;
            }
            let part = |part, dtype, shape| StoredTensor {
                name: format!("{}.{part}", module.name),
                dtype,
                shape,
            };
            let codes_shape = vec![linear.inputs / CODES_PER_WORD, module.outputs];
            let zeros_shape = vec![groups, module.outputs / CODES_PER_WORD];
            tensors.push(part("qweight", "I32", codes_shape));
            tensors.push(part("qzeros", "I32", zeros_shape));
            tensors.push(part("scales", "F16", vec![groups, module.outputs]));
        }
    }
    tensors
}

fn write_sparse(mut file: File, tensors: &[StoredTensor]) {
    let mut header = Map::new();
    let mut end = 0;
    for StoredTensor { name, dtype, shape } in tensors {
        let element_bytes = if *dtype == "I32" { 4 } else { 2 };
        let start = end;
        end += shape.iter().product::<usize>() * element_bytes;
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
        header.insert(name.clone(), entry);
    }
    let header = Value::Object(header).to_string();
    file.write_all(&(header.len() as u64).to_le_bytes())
        .unwrap();
    file.write_all(header.as_bytes()).unwrap();
    let data_start = file.metadata().unwrap().len();
    file.set_len(data_start + end as u64).unwrap();
}
