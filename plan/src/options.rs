//! The flags that `plimsoll serve` shares with `plimsoll-worker` and passes on to it.

use std::num::NonZeroUsize;

use clap::{Args, ValueEnum};

use crate::{device::Dtype, units::Bytes};

/// Which model to serve.
#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A Hugging Face model id, or a folder with config.json, tokenizer.json and safetensors files
    #[arg(long, env = "PLIMSOLL_MODEL", value_name = "ID_OR_DIR")]
    pub model: String,

    /// The branch, tag or commit of a Hugging Face model [default: main]
    #[arg(long, env = "PLIMSOLL_REVISION")]
    pub revision: Option<String>,

    /// The name that clients use for the model [default: the value of --model]
    #[arg(long, env = "PLIMSOLL_MODEL_NAME", value_name = "NAME")]
    pub model_name: Option<String>,
}

impl ModelOptions {
    pub fn name(&self) -> &str {
        self.model_name.as_deref().unwrap_or(&self.model)
    }
}

/// How a worker runs its model.
#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Worker")]
pub struct EngineOptions {
    /// The number type of weights and the KV cache
    #[arg(long, env = "PLIMSOLL_DTYPE", value_enum, ignore_case = true, default_value_t)]
    pub dtype: DtypeChoice,

    /// The kernels to use
    #[arg(long, env = "PLIMSOLL_BACKEND", value_enum, ignore_case = true, default_value_t)]
    pub backend: BackendChoice,

    /// The most memory that a worker may use, such as 6GiB [default: what is free]
    #[arg(long, env = "PLIMSOLL_MEMORY_LIMIT", value_name = "SIZE")]
    pub memory_limit: Option<Bytes>,

    /// The tokens in a worker's KV cache [default: as many as fit and can be used]
    #[arg(long, env = "PLIMSOLL_KV_CACHE_TOKENS", value_name = "N")]
    pub kv_cache_tokens: Option<NonZeroUsize>,

    /// The CPU threads of a worker [default: all cores, shared out among workers]
    #[arg(long, env = "PLIMSOLL_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

impl EngineOptions {
    /// The command line that parses to these options.
    pub fn to_args(&self) -> Vec<String> {
        fn name(choice: impl ValueEnum) -> Option<String> {
            choice.to_possible_value().map(|value| value.get_name().to_owned())
        }
        let Self { dtype, backend, memory_limit, kv_cache_tokens, threads } = *self;
        [
            ("dtype", name(dtype)),
            ("backend", name(backend)),
            ("memory-limit", memory_limit.map(|bytes| bytes.0.to_string())),
            ("kv-cache-tokens", kv_cache_tokens.map(|tokens| tokens.to_string())),
            ("threads", threads.map(|count| count.to_string())),
        ]
        .into_iter()
        .filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)))
        .collect()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum DtypeChoice {
    /// bf16 on Ampere and newer, f16 on Turing, and the checkpoint's own type on the CPU
    #[default]
    Auto,
    #[value(aliases = ["float32", "fp32"])]
    F32,
    #[value(aliases = ["float16", "fp16", "half"])]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
}

impl DtypeChoice {
    pub fn or(self, auto: Dtype) -> Dtype {
        match self {
            Self::Auto => auto,
            Self::F32 => Dtype::F32,
            Self::F16 => Dtype::F16,
            Self::Bf16 => Dtype::Bf16,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum BackendChoice {
    /// The fastest that the device and the model allow
    #[default]
    Auto,
    /// Plain libtorch operations
    Portable,
}
