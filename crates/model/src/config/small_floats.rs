//! Reads the settings of checkpoints whose weights are floats of 8 or 4 bits. Scales for
//! activations and for the KV cache are not used, because only weights are held in these types.

use serde::Deserialize;

use super::{BlockType, CHUNK_COLUMNS, Encoding, FeedForward, Mlp, ModelSpec, Stored, WHOLE_ROW};
use crate::{ModelError, files::JsonFile, format::Format, tensor_names::spellings};

/// The keys of `transformers`' FP8, of FBGEMM's, and of NVIDIA's Model Optimizer.
#[derive(Deserialize)]
struct Fp8Keys {
    weight_block_size: Option<[usize; 2]>,
    quant_algo: Option<String>,
    #[serde(default)]
    modules_to_not_convert: Vec<String>,
    #[serde(default)]
    ignored_layers: Vec<String>,
    #[serde(default)]
    exclude_modules: Vec<String>,
    #[serde(default)]
    ignore: Vec<String>,
}

pub(super) fn apply_fp8(settings: &JsonFile, mut spec: ModelSpec) -> Result<ModelSpec, ModelError> {
    let keys: Fp8Keys = settings.parse()?;
    spec.stated_block = match keys.quant_algo.as_deref() {
        Some("FP8_PB_WO") => Some([128, 128]),
        _ => keys.weight_block_size,
    };
    let block = spec.stated_block.map_or(WHOLE_ROW, |[_, columns]| columns);
    let lm_head = spec.lm_head.modules[0].name.clone();
    for linear in spec.packable_linears() {
        for module in &mut linear.modules {
            if module.name == lm_head || module.prefers_floats || keys.excludes(&module.name) {
                continue;
            }
            module.encoding = fp8(&module.name, block, linear.inputs)
                .map_err(|problem| settings.refuse(problem))?;
        }
    }
    spec.format = Format::Fp8;
    Ok(spec)
}

/// The encoding of a module that has a scale for each `block` of its `inputs`.
pub(crate) fn fp8(module: &str, block: usize, inputs: usize) -> Result<Encoding, String> {
    let refusal = || {
        format!(
            "FP8 is supported in multiples of {CHUNK_COLUMNS} columns, but {module} has {inputs}, \
             and a scale for every {}",
            block.min(inputs)
        )
    };
    let block_type = BlockType::fp8(block, inputs).ok_or_else(refusal)?;
    Ok(Encoding::Blocks(block_type))
}

impl Fp8Keys {
    /// The lists only size a model whose weights are not there yet, since the tensors have the last
    /// word. An entry is a part of a module's name, and a `*` in it stands for anything.
    fn excludes(&self, module: &str) -> bool {
        let lists = [
            &self.modules_to_not_convert,
            &self.ignored_layers,
            &self.exclude_modules,
            &self.ignore,
        ];
        let names = spellings(module);
        let mut patterns = lists.into_iter().flatten();
        patterns.any(|pattern| names.iter().any(|name| has_parts_in_order(name, pattern)))
    }
}

fn has_parts_in_order(name: &str, pattern: &str) -> bool {
    let mut parts = pattern.split('*');
    let rest = parts.try_fold(name, |rest, part| Some(rest.split_once(part)?.1));
    // "mlp.gate" is not a part of "mlp.gate_proj", nor "layers.1" of "layers.10".
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.') || pattern.ends_with('*'))
}

/// `transformers` packs only the experts of gpt-oss, which alone are stored transposed.
pub(super) fn apply_mxfp4(
    settings: &JsonFile,
    mut spec: ModelSpec,
) -> Result<ModelSpec, ModelError> {
    for layer in &mut spec.layers {
        let FeedForward::Experts(experts) = &mut layer.feed_forward else {
            continue;
        };
        for linear in experts.routed.iter_mut().flat_map(Mlp::linears_mut) {
            if linear.stored == Stored::Transposed && linear.inputs.is_multiple_of(CHUNK_COLUMNS) {
                linear.modules[0].encoding = Encoding::Blocks(BlockType::Mxfp4);
                spec.format = Format::Mxfp4;
            }
        }
    }
    if spec.format != Format::Mxfp4 {
        let problem = "`quant_method` \"mxfp4\" is supported only for the experts of gpt-oss";
        return Err(settings.refuse(problem));
    }
    Ok(spec)
}
