//! Finds a checkpoint's quantisation settings, and the method that they belong to. An unknown
//! method is refused here, by its name, before the rest of its settings are read.

use std::path::Path;

use serde::Deserialize;

use super::{ModelSpec, compressed_tensors, gptq_awq, small_floats};
use crate::{ModelError, files::JsonFile};

/// The files in which quantisers put their settings, if not in `config.json`.
pub const FILES: [&str; 3] = [AUTO_GPTQ_FILE, AUTO_AWQ_FILE, MODEL_OPTIMIZER_FILE];
const AUTO_GPTQ_FILE: &str = "quantize_config.json";
const AUTO_AWQ_FILE: &str = "quant_config.json";
const MODEL_OPTIMIZER_FILE: &str = "hf_quant_config.json";

/// Early releases of AutoGPTQ and AutoAWQ name no method, but write keys that are theirs alone.
const TELLING_KEYS: [(&str, Method); 4] = [
    ("q_group_size", Method::Awq),
    ("desc_act", Method::Gptq),
    ("damp_percent", Method::Gptq),
    ("true_sequential", Method::Gptq),
];

const WAY_OUT: &str = "use a checkpoint in GGUF, GPTQ, AWQ, FP8 or compressed-tensors, or the \
                       original with --quantize";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    Gptq,
    Awq,
    Mxfp4,
    Fp8,
    CompressedTensors,
}

pub(super) struct Found {
    pub method: Method,
    pub settings: JsonFile,
    /// The quantiser's own file, if `settings` are those in `config.json`.
    pub further_settings: Option<JsonFile>,
}

/// The keys by which quantisers name their methods.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Names {
    quant_method: Option<String>,
    method: Option<String>,
    quant_algo: Option<String>,
    #[serde(default)]
    load_in_4bit: bool,
    #[serde(default)]
    load_in_8bit: bool,
}

/// Returns the model with the encodings that its quantisation settings give, if it has any.
pub(super) fn apply(
    folder: &Path,
    config: &JsonFile,
    spec: ModelSpec,
) -> Result<ModelSpec, ModelError> {
    let Some(found) = find(folder, config)? else {
        return Ok(spec);
    };
    let settings = &found.settings;
    match found.method {
        Method::Gptq | Method::Awq => gptq_awq::apply(&found, spec),
        Method::Mxfp4 => small_floats::apply_mxfp4(settings, spec),
        Method::Fp8 => small_floats::apply_fp8(settings, spec),
        Method::CompressedTensors => compressed_tensors::apply(settings, spec),
    }
}

/// Returns `None` for a checkpoint that is not quantised.
fn find(folder: &Path, config: &JsonFile) -> Result<Option<Found>, ModelError> {
    let mut candidates = Vec::from_iter(settings_in_config(config));
    candidates.extend(settings_in_own_file(folder)?);
    let mut candidates = candidates.into_iter();
    let Some(settings) = candidates.next() else {
        return Ok(None);
    };
    let further_settings = candidates.next();

    let mut method = method_of(&settings)?;
    if method.is_none()
        && let Some(further) = &further_settings
    {
        method = method_of(further)?;
    }
    let Some(method) = method else {
        return Err(settings.refuse(format!(
            "no `quant_method` says how the weights are quantised; set it to \"gptq\" or \"awq\" \
             if that is how, or else {WAY_OUT}"
        )));
    };
    Ok(Some(Found {
        method,
        settings,
        further_settings,
    }))
}

fn settings_in_config(config: &JsonFile) -> Option<JsonFile> {
    let sections = [
        config.section("quantization_config"),
        config.section("text_config").section("quantization_config"),
        // Early releases of compressed-tensors write this key.
        config.section("compression_config"),
    ];
    let of_mlx = Some(config.section("quantization")).filter(|section| section.has("bits"));
    let mut sections = sections.into_iter().chain(of_mlx);
    sections.find(|section| !section.is_empty())
}

fn settings_in_own_file(folder: &Path) -> Result<Option<JsonFile>, ModelError> {
    for name in [AUTO_GPTQ_FILE, AUTO_AWQ_FILE] {
        if let Some(file) = JsonFile::read(&folder.join(name))? {
            return Ok(Some(file));
        }
    }
    // NVIDIA's Model Optimizer leaves `quant_algo` null if it has calibrated only the KV cache.
    let file = JsonFile::read_or_empty(&folder.join(MODEL_OPTIMIZER_FILE))?;
    let section = file.section("quantization");
    Ok(section.has("quant_algo").then_some(section))
}

/// Returns `None` if nothing in the settings says what their method is.
fn method_of(settings: &JsonFile) -> Result<Option<Method>, ModelError> {
    let refuse = |what: &str| settings.refuse(format!("{what} is not supported; {WAY_OUT}"));
    let names: Names = settings.parse()?;
    let method = names.quant_method.or(names.method);
    match method.map(|name| name.to_lowercase()).as_deref() {
        Some("gptq") => return Ok(Some(Method::Gptq)),
        Some("awq") => return Ok(Some(Method::Awq)),
        Some("mxfp4") => return Ok(Some(Method::Mxfp4)),
        Some("fp8" | "fbgemm_fp8") => return Ok(Some(Method::Fp8)),
        Some("compressed-tensors") => return Ok(Some(Method::CompressedTensors)),
        Some("modelopt") | None => {}
        Some(other) => return Err(refuse(&format!("`quant_method` {other:?}"))),
    }
    match names.quant_algo.as_deref() {
        Some("FP8" | "FP8_PER_CHANNEL_PER_TOKEN" | "FP8_PB_WO") => return Ok(Some(Method::Fp8)),
        Some(other) => return Err(refuse(&format!("`quant_algo` {other:?}"))),
        None => {}
    }
    if names.load_in_4bit || names.load_in_8bit {
        return Err(refuse("bitsandbytes"));
    }
    if let Some((_, method)) = TELLING_KEYS.into_iter().find(|(key, _)| settings.has(key)) {
        return Ok(Some(method));
    }
    Ok((settings.name() == AUTO_GPTQ_FILE).then_some(Method::Gptq))
}
