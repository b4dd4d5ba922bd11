//! Compares the cpu backend with the portable one on tiny inputs.

pub mod cases;

use plimsoll_kernels::blocks::BlockLayout;
use plimsoll_model::config::{
    Bits, BlockType, DeltaHeads, Encoding, Heads, ModelSpec, QuantScheme, distinct,
};
use tch::Kind;

use super::{Backend, portable::Portable};
use crate::{Error, Result};

/// Tokens for each sequence in each step. 256 is a page boundary.
const ATTENTION_STEPS: [&[usize]; 4] = [
    &[255, 3, 14], // prompts
    &[1, 1, 1],    // decodes only
    &[1, 1, 1],    // a decode that opens a page
    &[1, 5, 20],   // a mixed batch, with a chunk that crosses a page boundary
];
/// Each form of the gated delta rule comes first, and comes after the other.
const DELTA_STEPS: [&[usize]; 3] = [&[21, 2], &[1, 1], &[3, 18]];

/// What decides which kernels a model runs on.
pub struct ModelShapes {
    pub heads: Vec<Heads>,
    pub delta_heads: Option<DeltaHeads>,
    pub has_affine_weights: bool,
    pub block_types: Vec<BlockType>,
}

impl ModelShapes {
    pub fn of(model: &ModelSpec) -> Self {
        let modules = model.linears().flat_map(|linear| &linear.modules);
        let encodings = distinct(modules.map(|module| module.encoding));
        let block_type = |encoding: &Encoding| match encoding {
            Encoding::Blocks(block_type) => Some(*block_type),
            Encoding::Floats | Encoding::Affine(_) => None,
        };
        // The portable backend, which is the reference, cannot read a quantised cache.
        let of_floats = |heads| Heads {
            cache_bits: None,
            ..heads
        };
        Self {
            heads: distinct(
                model
                    .attentions()
                    .map(|attention| of_floats(attention.heads)),
            ),
            delta_heads: model.delta_heads(),
            has_affine_weights: encodings.iter().any(|own| own.scheme().is_some()),
            block_types: encodings.iter().filter_map(block_type).collect(),
        }
    }
}

/// Returns `fast` if it agrees with `portable`, and otherwise `portable`, with a warning.
pub fn verified(
    fast: Box<dyn Backend>,
    portable: Portable,
    shapes: &ModelShapes,
) -> Result<Box<dyn Backend>> {
    let problem = match compare(&*fast, &portable, shapes) {
        Ok(error) if error <= 1.0 => return Ok(fast),
        Ok(error) => format!("its results are off by {error} times what is allowed"),
        Err(Error::Torch(message)) => message,
        Err(other) => return Err(other),
    };
    tracing::warn!(
        "THE {} BACKEND FAILED ITS SELF-CHECK: {problem}. Falling back to the portable \
         backend, which is much slower. Please report this, with the name of your device.",
        fast.name().to_uppercase()
    );
    Ok(Box::new(portable))
}

/// The largest difference that is allowed: a few roundings of a result near 1.
pub fn tolerance(kind: Kind) -> f32 {
    match kind {
        Kind::BFloat16 => 0.03,
        Kind::Half => 0.004,
        _ => 0.0001,
    }
}

/// The same for a matmul by packed weights, whose input may have been rounded to bytes.
pub fn packed_tolerance(kind: Kind) -> f32 {
    match kind {
        Kind::Float => tolerance(kind),
        _ => tolerance(Kind::BFloat16),
    }
}

/// The largest difference in any of the kernels, as a multiple of what is allowed.
pub fn compare(fast: &dyn Backend, portable: &Portable, shapes: &ModelShapes) -> Result<f32> {
    let mut worst = 0_f32;
    let usual = tolerance(fast.layout().weights);
    let packed = packed_tolerance(fast.layout().weights);
    let mut run = |allowed: f32, case: &dyn Fn(&dyn Backend) -> Result<Vec<f32>>| {
        worst = worst.max(difference(&case(fast)?, &case(portable)?) / allowed);
        Result::Ok(())
    };

    // The model's own head sizes pick the kernels. Its numbers of heads would only add time.
    for heads in shapes.heads.iter().filter(|heads| heads.has_own_kv) {
        let few_heads = Heads {
            window: heads.window.map(|_| 100),
            soft_cap: heads.soft_cap,
            is_bidirectional: heads.is_bidirectional,
            ..Heads::new(2 * heads.group().max(2), 2, heads.dim)
        };
        run(usual, &|backend| {
            cases::attention(backend, few_heads, false, &ATTENTION_STEPS)
        })?;
    }
    if let Some(heads) = shapes.delta_heads {
        let few_heads = DeltaHeads {
            key: 2,
            value: 4,
            ..heads
        };
        run(usual, &|backend| {
            cases::delta_rule(backend, few_heads, &DELTA_STEPS)
        })?;
    }
    if shapes.has_affine_weights {
        // Only groups of 64 reach the CPU's kernel for bytes.
        for group in [32, 64] {
            for bits in [Bits::Four, Bits::Eight] {
                let scheme = QuantScheme { bits, group };
                run(packed, &|backend| {
                    cases::matmuls(backend, [19, 40, 128], Some(scheme))
                })?;
            }
        }
    }
    for &block_type in &shapes.block_types {
        let layout = BlockLayout::new(block_type, 40, 512);
        run(packed, &|backend| {
            cases::block_experts(backend, &[7, 0, 1], layout)
        })?;
    }
    // Floats get a width that fills no vector.
    run(usual, &|backend| {
        cases::matmuls(backend, [19, 40, 72], None)
    })?;
    Ok(worst)
}

/// The largest difference, which is infinite if a value is not a number.
pub fn difference(left: &[f32], right: &[f32]) -> f32 {
    if left.len() != right.len() {
        return f32::INFINITY;
    }
    let mut largest = 0_f32;
    for (left, right) in left.iter().zip(right) {
        let gap = (left - right).abs();
        if gap.is_nan() {
            return f32::INFINITY;
        }
        largest = largest.max(gap);
    }
    largest
}
