//! Checkpoints of one model differ in what they call its tensors. Every name, whether it comes from
//! a file or from a config's reader, is brought to one spelling before it is compared.

/// Where a model, or a part of one, lies inside another.
const WRAPPERS: [&str; 8] = [
    "model.",
    "transformer.",
    "language_model.",
    "text_model.",
    "vision_tower.",
    "vision_model.",
    "bert.",
    "roberta.",
];

/// Published checkpoints have the first of each pair, and `transformers` 5 has the second.
const RENAMES: [(&str, &str); 10] = [
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
    (".block_sparse_moe.", ".mlp."),
    (".mlp.router.layer.", ".mlp.gate."),
    (".mlp.router.", ".mlp.gate."),
    (".mlp.input_linear.weight", ".mlp.experts.gate_up_proj"),
    (".mlp.output_linear.weight", ".mlp.experts.down_proj"),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
];

pub(crate) fn canonical(name: &str) -> String {
    let mut name = without_wrappers(name).last().unwrap_or(name).to_owned();
    for (old, new) in RENAMES {
        if name.contains(old) {
            name = name.replace(old, new);
        }
    }
    name
}

/// What quantisation settings may call a module. Those of a wrapped model name it from outside the
/// wrapper.
pub(crate) fn spellings(module: &str) -> [String; 3] {
    [
        module.to_owned(),
        module.replacen("model.", "model.language_model.", 1),
        format!("language_model.{module}"),
    ]
}

/// Whether a name starts with `prefix`, inside any of its wrappers.
pub(crate) fn is_under(name: &str, prefix: &str) -> bool {
    let prefix = prefix.strip_prefix("model.").unwrap_or(prefix);
    without_wrappers(name).any(|rest| rest.starts_with(prefix))
}

/// The name, and then what is left of it as each wrapper is taken off.
fn without_wrappers(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| {
        WRAPPERS
            .iter()
            .find_map(|wrapper| name.strip_prefix(wrapper))
    })
}
