//! The flags that `plimsoll serve` shares with `plimsoll-worker` and passes on to it.

use std::{num::NonZeroUsize, time::Duration};

use clap::{Args, ValueEnum};
use plimsoll_kernels::{KernelGroups, quantized_head::GROUP_CHANNELS};
use plimsoll_model::{Dtype, ResolvedModel, config::Bits, format::Quantize};
use plimsoll_units::Bytes;

use crate::device::{SimFault, SimKernels};

/// The settings that a memory plan depends on.
#[derive(Debug, Clone, Copy, Default, Args)]
#[command(next_help_heading = "Memory")]
pub struct PlanOptions {
    /// The number type of weights and the KV cache
    #[arg(
        long,
        env = "PLIMSOLL_DTYPE",
        value_enum,
        ignore_case = true,
        default_value_t
    )]
    pub dtype: DtypeChoice,

    /// Pack the weights into fewer bits as they are loaded, at some cost in quality [default:
    /// never]
    #[arg(long, env = "PLIMSOLL_QUANTIZE", value_enum, ignore_case = true)]
    pub quantize: Option<Quantize>,

    /// Keep keys and values in fewer bits, at some cost in quality
    #[arg(
        long,
        env = "PLIMSOLL_KV_CACHE_DTYPE",
        value_enum,
        ignore_case = true,
        default_value_t
    )]
    pub kv_cache_dtype: KvCacheDtype,

    /// The kernels to use
    #[arg(
        long,
        env = "PLIMSOLL_BACKEND",
        value_enum,
        ignore_case = true,
        default_value_t
    )]
    pub backend: BackendChoice,

    /// Do without these CUDA kernels: embed, norm, activation, attention, matmul, dequantize,
    /// sample or graphs
    #[arg(long, env = "PLIMSOLL_DISABLE_KERNELS", value_name = "NAME,...")]
    pub disable_kernels: Option<KernelGroups>,

    /// The most sequences that run at once, where memory allows [default: 512 on a GPU, and 64 on
    /// the CPU]
    #[arg(
        long,
        env = "PLIMSOLL_MAX_NUM_SEQS",
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..=512)
    )]
    pub max_num_seqs: Option<u16>,

    /// The most tokens in one step, where memory allows [default: 2048 on a GPU, and 256 on the
    /// CPU]
    #[arg(
        long,
        env = "PLIMSOLL_MAX_NUM_BATCHED_TOKENS",
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(16..=32768)
    )]
    pub max_num_batched_tokens: Option<u16>,

    /// The most memory that a worker may use, such as 6GiB [default: the whole card, or the free
    /// host memory]
    #[arg(long, env = "PLIMSOLL_MEMORY_LIMIT", value_name = "SIZE")]
    pub memory_limit: Option<Bytes>,

    /// The longest prompt plus output, which must fit [default: as much as the model allows and
    /// fits]
    #[arg(
        long,
        visible_alias = "max-model-len",
        env = "PLIMSOLL_CONTEXT",
        value_name = "N"
    )]
    pub context: Option<NonZeroUsize>,

    /// The most tokens in a worker's KV cache [default: as many as fit and can be used]
    #[arg(long, env = "PLIMSOLL_KV_CACHE_TOKENS", value_name = "N")]
    pub kv_cache_tokens: Option<NonZeroUsize>,

    /// Whether weights move to the host when a long context or another process needs the card
    #[arg(
        long,
        env = "PLIMSOLL_OFFLOAD",
        value_enum,
        ignore_case = true,
        default_value_t
    )]
    pub offload: Offload,

    /// The most host memory that a worker may take for offloaded layers, cached prefixes, images
    /// and grammars [default: what the host has free]
    #[arg(long, env = "PLIMSOLL_HOST_MEMORY", value_name = "SIZE")]
    pub host_memory: Option<Bytes>,

    /// The part of that in which a worker decodes and keeps images [default: 1GiB, or less on a
    /// small host]
    #[arg(long, env = "PLIMSOLL_IMAGE_MEMORY", value_name = "SIZE")]
    pub image_memory: Option<Bytes>,
}

impl PlanOptions {
    /// The model as `--quantize` and `--kv-cache-dtype` have it.
    pub fn apply_to(&self, stored: &ResolvedModel) -> Result<ResolvedModel, String> {
        self.kv_cache_dtype
            .apply_to(&stored.quantized(self.quantize)?)
    }

    /// The command line that parses to these options.
    pub fn to_args(&self) -> Vec<String> {
        fn name(choice: impl ValueEnum) -> Option<String> {
            choice
                .to_possible_value()
                .map(|value| value.get_name().to_owned())
        }
        let PlanOptions {
            dtype,
            quantize,
            kv_cache_dtype,
            backend,
            disable_kernels,
            max_num_seqs,
            max_num_batched_tokens,
            memory_limit,
            context,
            kv_cache_tokens,
            offload,
            host_memory,
            image_memory,
        } = *self;
        as_flags([
            ("dtype", name(dtype)),
            ("quantize", quantize.and_then(name)),
            ("kv-cache-dtype", name(kv_cache_dtype)),
            ("backend", name(backend)),
            (
                "disable-kernels",
                disable_kernels.map(|groups| groups.to_string()),
            ),
            ("max-num-seqs", max_num_seqs.map(|count| count.to_string())),
            (
                "max-num-batched-tokens",
                max_num_batched_tokens.map(|count| count.to_string()),
            ),
            (
                "memory-limit",
                memory_limit.map(|bytes| bytes.0.to_string()),
            ),
            ("context", context.map(|tokens| tokens.to_string())),
            (
                "kv-cache-tokens",
                kv_cache_tokens.map(|tokens| tokens.to_string()),
            ),
            ("offload", name(offload)),
            ("host-memory", host_memory.map(|bytes| bytes.0.to_string())),
            (
                "image-memory",
                image_memory.map(|bytes| bytes.0.to_string()),
            ),
        ])
    }
}

/// How a worker runs its model.
#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Worker")]
pub struct EngineOptions {
    /// Give the KV cache's memory back after this long without a request
    #[arg(
        long,
        env = "PLIMSOLL_IDLE_RELEASE",
        value_name = "DURATION",
        default_value = "5m",
        value_parser = duration
    )]
    pub idle_release: Duration,

    /// Free the weights too after this long; the next request loads them again [default: never]
    #[arg(long, env = "PLIMSOLL_IDLE_UNLOAD", value_name = "DURATION", value_parser = duration)]
    pub idle_unload: Option<Duration>,

    /// The CPU threads of a worker [default: the cores that its CPU quota allows, shared out among
    /// workers]
    #[arg(
        long,
        env = "PLIMSOLL_THREADS",
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..=1024)
    )]
    pub threads: Option<u16>,

    /// While streams run, prompts are computed in pieces that keep a step under this long
    #[arg(
        long,
        env = "PLIMSOLL_MAX_GAP",
        value_name = "DURATION",
        default_value = "500ms",
        value_parser = duration
    )]
    pub max_gap: Duration,

    /// Guess up to this many tokens a step from the text so far, and check them all at once
    #[arg(
        long,
        env = "PLIMSOLL_SPECULATE",
        value_name = "N",
        default_value_t = 0,
        value_parser = clap::value_parser!(u8).range(..=32)
    )]
    pub speculate: u8,

    /// A worker whose device makes no progress for this long gives its streams up and exits
    #[arg(
        long,
        env = "PLIMSOLL_STEP_TIMEOUT",
        value_name = "DURATION",
        default_value = "60s",
        value_parser = duration
    )]
    pub step_timeout: Duration,

    /// Trust the CUDA kernels without comparing them with the CPU at start-up
    #[arg(
        long,
        env = "PLIMSOLL_SKIP_SELF_CHECK",
        value_parser = clap::builder::BoolishValueParser::new()
    )]
    pub skip_self_check: bool,

    /// How a simulated card runs the CUDA kernels: reference, source, or with one broken, as in
    /// skip:attention or crash:norm
    #[arg(
        long,
        env = "PLIMSOLL_SIM_KERNELS",
        value_name = "HOW",
        default_value_t
    )]
    pub sim_kernels: SimKernels,

    /// A simulated card crashes, or hangs, at a token with this id
    #[arg(long, env = "PLIMSOLL_SIM_FAULT", value_name = "crash:ID|hang:ID")]
    pub sim_fault: Option<SimFault>,

    /// On a simulated card, another process holds the size written in this file, which may change.
    /// 1GiB+2GiB gives each card of a split model its own
    #[arg(long, env = "PLIMSOLL_SIM_NEIGHBOUR", value_name = "FILE")]
    pub sim_neighbour: Option<String>,

    #[command(flatten)]
    pub plan: PlanOptions,
}

impl EngineOptions {
    /// The command line that parses to these options.
    pub fn to_args(&self) -> Vec<String> {
        let time = |time: Duration| humantime::format_duration(time).to_string();
        let Self {
            idle_release,
            idle_unload,
            threads,
            max_gap,
            speculate,
            step_timeout,
            skip_self_check,
            sim_kernels,
            sim_fault,
            sim_neighbour,
            plan,
        } = self.clone();
        let own = as_flags([
            ("idle-release", Some(time(idle_release))),
            ("idle-unload", idle_unload.map(time)),
            ("threads", threads.map(|count| count.to_string())),
            ("max-gap", Some(time(max_gap))),
            ("speculate", Some(speculate.to_string())),
            ("step-timeout", Some(time(step_timeout))),
            ("sim-kernels", Some(sim_kernels.to_string())),
            ("sim-fault", sim_fault.map(|fault| fault.to_string())),
            ("sim-neighbour", sim_neighbour),
        ]);
        let skips = skip_self_check.then(|| "--skip-self-check".to_owned());
        plan.to_args().into_iter().chain(own).chain(skips).collect()
    }
}

fn as_flags(values: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Vec<String> {
    let as_flag = |(flag, value): (_, Option<_>)| Some(format!("--{flag}={}", value?));
    values.into_iter().filter_map(as_flag).collect()
}

/// Reads `90s`, `5m`, `1h 30m`, or a bare number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text
        .trim()
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration =
        seconds.or_else(|| humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok());
    duration
        .ok_or_else(|| format!("{text:?} is not a duration; write one like 500ms, 90s, 5m or 1h"))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Offload {
    /// Move as few weights as make room, and bring them back afterwards
    #[default]
    Auto,
    /// Offer only the context that fits beside all the weights
    Never,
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
pub enum KvCacheDtype {
    /// The type of --dtype
    #[default]
    Auto,
    /// 8.5 bits a number
    #[value(alias = "q8_0")]
    Int8,
    /// 4.5 bits a number
    #[value(alias = "q4_0")]
    Int4,
}

impl KvCacheDtype {
    pub(crate) fn apply_to(self, model: &ResolvedModel) -> Result<ResolvedModel, String> {
        let bits = match self {
            Self::Auto => return Ok(model.clone()),
            Self::Int8 => Bits::Eight,
            Self::Int4 => Bits::Four,
        };
        if model.is_encoder() {
            return Err("an encoder keeps no KV cache; leave --kv-cache-dtype out".to_owned());
        }
        let mut sizes = model.attentions().map(|attention| attention.heads.dim);
        match sizes.find(|size| !size.is_multiple_of(GROUP_CHANNELS)) {
            Some(size) => Err(format!(
                "--kv-cache-dtype needs a head size that is a multiple of {GROUP_CHANNELS}, and the \
                 model has {size}; leave the flag out"
            )),
            None => Ok(model.with_cache_bits(Some(bits))),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_write_them() {
        for text in [
            "90",
            "90s",
            "90 seconds",
            "1m30s",
            "1M 30S",
            "1.5min",
            "90000ms",
        ] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert!(
            ["", "-1", "soon", "inf"]
                .into_iter()
                .all(|text| duration(text).is_err())
        );
    }
}
