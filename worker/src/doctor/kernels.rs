//! A card's kernels against the portable backend, and that against the CPU.

use anyhow::{Result, ensure};
use plimsoll_plan::{
    config::{Bits, Heads, Packing},
    device::{Capability, Dtype},
};
use tch::{Device, Kind, Tensor};

use super::Report;
use crate::{
    backend::{
        Backend,
        cuda::Cuda,
        kind_of,
        portable::Portable,
        self_check::{compare, difference, products, tolerance},
    },
    engine::sampling::{Draw, Edit, Sampling, card, host},
};

/// Flash attention has a kernel for each of these head sizes, and pads others.
const HEAD_SIZES: [usize; 6] = [32, 64, 96, 128, 192, 256];
const INT4_GROUPS: [usize; 4] = [32, 64, 128, 256];

pub fn check(card: Device, capability: Capability, report: &mut Report) -> Result<()> {
    let heads = |dim| Heads { query: 4, kv: 2, dim, window: Some(100) };
    let is_ampere = capability >= Capability::AMPERE;
    for dtype in [Dtype::F16].into_iter().chain(is_ampere.then_some(Dtype::Bf16)) {
        let portable = Portable::new(card, dtype);
        let error = compare(&portable, &Portable::new(Device::Cpu, dtype), heads(64), true);
        report.note(&format!("portable, {dtype}"), within(dtype, [error], "the CPU"))?;
        if is_ampere {
            let errors = HEAD_SIZES.map(|dim| compare(&Cuda::new(dtype), &portable, heads(dim), dim == 64));
            report.note(&format!("flash attention, {dtype}"), within(dtype, errors, "portable"))?;
        }
    }
    if is_ampere {
        let errors = INT4_GROUPS.map(|group| {
            let of = |backend: &dyn Backend| {
                products(backend, [19, 64, 2 * group], Some(Packing { bits: Bits::Four, group }))
            };
            Ok(difference(&of(&Cuda::new(Dtype::Bf16))?, &of(&Portable::new(card, Dtype::Bf16))?))
        });
        report.note("4-bit products", within(Dtype::Bf16, errors, "portable"))?;
    } else {
        report.line(
            "unused",
            "flash attention, 4-bit",
            "they need Ampere, so this card runs the portable backend",
        )?;
    }
    report.note("sampling", sampling(card))
}

fn within(dtype: Dtype, errors: impl IntoIterator<Item = crate::Result<f32>>, of: &str) -> Result<String> {
    let errors = errors.into_iter().collect::<Result<Vec<_>, _>>()?;
    let (worst, allowed) = (errors.iter().copied().fold(0.0, f32::max), tolerance(kind_of(dtype)));
    ensure!(worst <= allowed, "it differs from {of} by {errors:?}, and {allowed} is allowed");
    Ok(format!("within {worst:.4} of {of}; {allowed} is allowed"))
}

fn sampling(card: Device) -> Result<String> {
    const VOCABULARY: usize = 1000;
    let warm = Sampling { temperature: 0.8, ..Sampling::GREEDY };
    let kinds = [
        Sampling::GREEDY,
        warm,
        Sampling { top_k: 20, ..warm },
        Sampling { top_p: 0.7, ..warm },
        Sampling { min_p: 0.2, ..warm },
    ];
    let edits = [Edit { token: 7, penalty: 1.5, offset: 2.0 }];
    let draw =
        |(position, sampling)| Draw { edits: &edits, logprobs: Some(3), ..Draw::plain(sampling, position) };
    let draws = Vec::from_iter(kinds.repeat(4).into_iter().enumerate().map(draw));
    // Scattered values that f16 holds exactly.
    let logit = |index: usize| (index * 7919 % 1021) as f32 / 128.0;
    let mut logits = Vec::from_iter((0..draws.len() * VOCABULARY).map(logit));

    let on_card = || {
        let upload = |values: &[f32]| Tensor::f_from_slice(values)?.f_to_device(card);
        let rows = upload(&logits)?.f_view([-1, VOCABULARY as i64])?.f_to_kind(Kind::Half)?;
        card::pick(&rows, &upload(&card::settings(&draws, VOCABULARY))?, &draws)
    };
    let picks = on_card()?;
    for ((logits, draw), pick) in logits.chunks_exact_mut(VOCABULARY).zip(&draws).zip(picks) {
        let [theirs, ours] = [pick, host::pick(logits, draw)]
            .map(|pick| pick.and_then(|picked| Some((picked.token, picked.scores?.logprob))));
        let agree = theirs
            .zip(ours)
            .is_some_and(|(theirs, ours)| theirs.0 == ours.0 && (theirs.1 - ours.1).abs() < 0.001);
        ensure!(agree, "it picks {theirs:?} where the CPU picks {ours:?}, with {:?}", draw.sampling);
    }
    Ok(format!("{} draws pick what the CPU picks", draws.len()))
}
