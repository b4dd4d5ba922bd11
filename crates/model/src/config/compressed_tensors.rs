//! Reads the settings of compressed-tensors, which llm-compressor writes. Only weights are held in
//! fewer bits, so the settings for activations and for the KV cache are not used.

use std::collections::BTreeMap;

use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::{Bits, Encoding, ModelSpec, QuantScheme, WHOLE_ROW, fp8};
use crate::{ModelError, files::JsonFile, format::Format, tensor_names::spellings};

const FORMATS: [&str; 6] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
];

#[derive(Deserialize)]
struct Keys {
    format: Option<String>,
    #[serde(default)]
    config_groups: BTreeMap<String, Group>,
    #[serde(default)]
    ignore: Vec<String>,
    #[serde(default)]
    sparsity_config: Value,
    #[serde(default)]
    transform_config: Value,
}

#[derive(Deserialize)]
struct Group {
    targets: Vec<String>,
    format: Option<String>,
    weights: Option<Weights>,
}

#[derive(Deserialize)]
struct Weights {
    num_bits: u32,
    r#type: Option<String>,
    group_size: Option<i64>,
    block_structure: Option<[usize; 2]>,
    #[serde(default)]
    actorder: Value,
}

pub(super) fn apply(settings: &JsonFile, spec: ModelSpec) -> Result<ModelSpec, ModelError> {
    let keys: Keys = settings.parse()?;
    keys.apply(spec).map_err(|problem| settings.refuse(problem))
}

impl Keys {
    fn apply(&self, mut spec: ModelSpec) -> Result<ModelSpec, String> {
        self.refuse_unsupported()?;
        let ignored = Selector::new(&self.ignore);
        let mut groups = Vec::new();
        for group in self.config_groups.values() {
            if let Some(weights) = &group.weights {
                groups.push((Selector::new(&group.targets), weights));
            }
        }
        // A group that names a module comes before one that takes every linear layer.
        groups.sort_by_key(|(targets, _)| targets.takes_all);

        for linear in spec.packable_linears() {
            for module in &mut linear.modules {
                let group = groups.iter().find(|(own, _)| own.takes(&module.name));
                if let Some((_, weights)) = group
                    && !ignored.takes(&module.name)
                    && !module.prefers_floats
                {
                    module.encoding = weights.encoding(&module.name, linear.inputs)?;
                }
            }
        }
        let all_weights = || groups.iter().map(|(_, weights)| weights);
        spec.stated_block = all_weights().find_map(|weights| weights.block_structure);
        spec.format = Format::CompressedTensors {
            has_act_order: all_weights().any(|weights| weights.has_act_order()),
        };
        Ok(spec)
    }

    fn refuse_unsupported(&self) -> Result<(), String> {
        let of_groups = self.config_groups.values().flat_map(|group| &group.format);
        let mut formats = of_groups.chain(&self.format);
        if let Some(name) = formats.find(|name| !FORMATS.contains(&name.as_str())) {
            return Err(format!(
                "`format` {name:?} is not supported; integers of 4 or 8 bits and FP8 are"
            ));
        }
        if let Some(name) = self.sparsity_config["format"].as_str()
            && name != "dense"
        {
            return Err(format!("the sparse format {name:?} is not supported"));
        }
        let transforms = self.transform_config["config_groups"].as_object();
        if transforms.is_some_and(|transforms| !transforms.is_empty()) {
            return Err("`transform_config` is not supported".to_owned());
        }
        Ok(())
    }
}

impl Weights {
    fn encoding(&self, module: &str, inputs: usize) -> Result<Encoding, String> {
        let group = match (self.block_structure, self.group_size) {
            (Some([_, columns]), _) if columns > 0 => columns,
            (_, Some(group @ 1..)) => group as usize,
            _ => WHOLE_ROW,
        };
        let affine = |bits| Ok(Encoding::affine(QuantScheme { bits, group }, inputs));
        match (self.r#type.as_deref().unwrap_or("int"), self.num_bits) {
            ("int", 4) => affine(Bits::Four),
            ("int", 8) => affine(Bits::Eight),
            ("float", 8) => fp8(module, group, inputs),
            (kind, bits) => Err(format!(
                "weights of type {kind:?} in {bits} bits are not supported; integers of 4 or 8 \
                 bits and FP8 are"
            )),
        }
    }

    /// The other kinds of `actorder` put the columns back in order before they are saved.
    fn has_act_order(&self) -> bool {
        self.actorder == true || self.actorder == "group" || self.actorder == "dynamic"
    }
}

/// A list of modules, by their names, by patterns after `re:`, or by their class. It only sizes a
/// model whose weights are not there yet, since the tensors have the last word, so a pattern in a
/// syntax that only Python has is passed over.
struct Selector<'a> {
    takes_all: bool,
    names: &'a [String],
    patterns: Vec<Regex>,
}

impl<'a> Selector<'a> {
    fn new(entries: &'a [String]) -> Self {
        let patterns = entries.iter().filter_map(|entry| entry.strip_prefix("re:"));
        let from_the_start = |pattern: &str| {
            // This is Python's way to write the end of a text.
            let pattern = pattern.replace(r"\Z", "$");
            Regex::new(&format!("^(?:{pattern})")).ok()
        };
        Self {
            takes_all: entries.iter().any(|entry| entry == "Linear"),
            names: entries,
            patterns: patterns.filter_map(from_the_start).collect(),
        }
    }

    fn takes(&self, module: &str) -> bool {
        let is_listed = |name: &String| {
            self.names.contains(name) || self.patterns.iter().any(|rule| rule.is_match(name))
        };
        self.takes_all || spellings(module).iter().any(is_listed)
    }
}
