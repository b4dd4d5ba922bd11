//! Reads the settings of GPTQ and AWQ, which say which modules are packed, and how.

use std::collections::BTreeMap;

use regex::Regex;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Bits, Encoding, ModelSpec, QuantScheme,
    quant_method::{Found, Method},
};
use crate::{ModelError, format::Format, tensor_names::spellings};

#[derive(Deserialize)]
struct Keys {
    bits: Option<f64>,
    #[serde(alias = "wbits")]
    w_bit: Option<f64>,
    group_size: Option<i64>,
    q_group_size: Option<i64>,
    checkpoint_format: Option<String>,
    format: Option<String>,
    version: Option<serde_json::Value>,
    backend: Option<String>,
    pack_dtype: Option<String>,
    zero_point: Option<bool>,
    #[serde(default)]
    is_marlin_format: bool,
    #[serde(default)]
    awq_gemm_checkpoint: bool,
    #[serde(default)]
    desc_act: bool,
    #[serde(default)]
    static_groups: bool,
    #[serde(default)]
    lm_head: bool,
    #[serde(default)]
    dynamic: BTreeMap<String, BTreeMap<String, IgnoredAny>>,
    rotation: Option<IgnoredAny>,
    adapter: Option<IgnoredAny>,
    activation: Option<IgnoredAny>,
    #[serde(default)]
    modules_to_not_convert: Vec<String>,
    modules_in_block_to_quantize: Option<Vec<Vec<String>>>,
}

pub(super) fn apply(found: &Found, spec: ModelSpec) -> Result<ModelSpec, ModelError> {
    let mut keys: Keys = found.settings.parse()?;
    // `transformers` has not always kept the one key that tells the versions of GPTQ apart.
    let lacks_format = keys.checkpoint_format.is_none() && keys.format.is_none();
    if lacks_format && let Some(further) = &found.further_settings {
        let other: Keys = further.parse()?;
        keys.checkpoint_format = other.checkpoint_format;
        keys.format = other.format;
    }
    keys.apply(found.method, spec)
        .map_err(|problem| found.settings.refuse(problem))
}

fn lowercase(name: &Option<String>) -> Option<String> {
    name.as_deref().map(str::to_lowercase)
}

impl Keys {
    fn apply(&self, method: Method, mut spec: ModelSpec) -> Result<ModelSpec, String> {
        let format = self.format(method)?;
        let bits = match (self.bits.or(self.w_bit).unwrap_or(4.0), format) {
            (4.0, _) => Bits::Four,
            (8.0, Format::GptqV1 | Format::GptqV2) => Bits::Eight,
            (bits, _) => {
                return Err(format!(
                    "`bits` is {bits}; GPTQ is supported with 4 or 8, and AWQ with 4"
                ));
            }
        };
        let group = match self.group_size.or(self.q_group_size).unwrap_or(128) {
            -1 => usize::MAX,
            group @ 1.. => group as usize,
            group => {
                return Err(format!(
                    "`group_size` is {group}, but must be positive, or -1 for whole rows"
                ));
            }
        };
        let scheme = QuantScheme { bits, group };
        let float_rules = self.float_rules();
        let lm_head = spec.lm_head.modules[0].name.clone();
        for linear in spec.packable_linears() {
            for module in &mut linear.modules {
                let is_packed = if module.name == lm_head {
                    self.lm_head
                } else {
                    self.packs(&module.name, &float_rules) && !module.prefers_floats
                };
                if is_packed {
                    module.encoding = Encoding::affine(scheme, linear.inputs);
                }
            }
        }
        spec.act_order = self.desc_act && !self.static_groups && format.may_reorder_columns();
        spec.tied_embeddings &= !self.lm_head;
        spec.format = format;
        spec.stated_scheme = Some(scheme);
        Ok(spec)
    }

    /// Refuses the settings that would change what the stored codes mean. A rule of `dynamic` that
    /// starts with `-:` only leaves modules as floats, and an empty rule changes nothing.
    fn refuse_unsupported(&self) -> Result<(), String> {
        let mut rules = self.dynamic.iter();
        let has_overrides = rules.any(|(rule, keys)| !rule.starts_with("-:") && !keys.is_empty());
        let unsupported = [
            ("is_marlin_format", self.is_marlin_format),
            ("dynamic", has_overrides),
            ("rotation", self.rotation.is_some()),
            ("activation", self.activation.is_some()),
            ("awq_gemm_checkpoint", self.awq_gemm_checkpoint),
            ("adapter", self.adapter.is_some()),
            ("zero_point", self.zero_point == Some(false)),
            (
                "pack_dtype",
                lowercase(&self.pack_dtype).is_some_and(|name| !name.ends_with("int32")),
            ),
            (
                "backend",
                lowercase(&self.backend).is_some_and(|name| name == "llm-awq"),
            ),
        ];
        match unsupported.into_iter().find(|(_, is_set)| *is_set) {
            Some((key, _)) => Err(format!("this value of `{key}` is not supported")),
            None => Ok(()),
        }
    }

    /// The key that names the checkpoint's layout, and its value.
    fn layout(&self, method: Method) -> Option<(&'static str, String)> {
        let version = self.version.as_ref().and_then(serde_json::Value::as_str);
        if method == Method::Awq
            && let Some(version) = version
        {
            return Some(("version", version.to_lowercase()));
        }
        match lowercase(&self.checkpoint_format) {
            Some(name) => Some(("checkpoint_format", name)),
            None => lowercase(&self.format).map(|name| ("format", name)),
        }
    }

    fn format(&self, method: Method) -> Result<Format, String> {
        let layout = self.layout(method);
        let layout = layout.as_ref().map(|(key, name)| (key, name.as_str()));
        let format = match (method, layout) {
            (Method::Gptq, None | Some((_, "gptq"))) => Format::GptqV1,
            (Method::Gptq, Some((_, "gptq_v2"))) => Format::GptqV2,
            (Method::Awq, Some((_, "gemm"))) | (_, None) => Format::Awq,
            (_, Some((key, name))) => {
                return Err(format!(
                    "`{key}` {name:?} is not supported; GPTQ must be \"gptq\" or \"gptq_v2\", and \
                     AWQ \"GEMM\""
                ));
            }
        };
        self.refuse_unsupported()?;
        Ok(format)
    }

    /// The rules of `dynamic` that leave modules as floats. They only size a model whose weights
    /// are not there yet, since the tensors have the last word, so a rule in a syntax that only
    /// Python has is passed over.
    fn float_rules(&self) -> Vec<Regex> {
        let patterns = self
            .dynamic
            .keys()
            .filter_map(|rule| rule.strip_prefix("-:"));
        let from_the_start = |pattern| Regex::new(&format!("^(?:{pattern})")).ok();
        patterns.filter_map(from_the_start).collect()
    }

    fn packs(&self, module: &str, float_rules: &[Regex]) -> bool {
        let is_listed = match &self.modules_in_block_to_quantize {
            Some(lists) => lists.iter().flatten().any(|end| module.ends_with(end)),
            None => true,
        };
        let is_excluded = |name: &str| {
            let mut parts = self.modules_to_not_convert.iter();
            parts.any(|part| name.contains(part))
                || float_rules.iter().any(|rule| rule.is_match(name))
        };
        is_listed && !spellings(module).iter().any(|name| is_excluded(name))
    }
}
