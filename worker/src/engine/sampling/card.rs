//! Sampling on a card: all rows at once, and one read-back.

use tch::{Device, Kind, Tensor};

use super::{Draw, Pick};
use crate::{Result, scalar::scalar};

/// A share of a total that no running total reaches.
const NEVER: f32 = 2.0;

/// The numbers that [`pick`] needs on the card: `[4, draws]`.
pub fn settings(draws: &[Draw], vocabulary: usize) -> Vec<f32> {
    let of = |draw: &Draw| {
        let sampling = draw.sampling;
        let last_candidate = (sampling.candidates(vocabulary) - 1) as f32;
        let top_p = if sampling.top_p < 1.0 { sampling.top_p } else { NEVER };
        let (temperature, uniform) =
            if sampling.is_greedy() { (1.0, NEVER) } else { (sampling.temperature, draw.uniform()) };
        [temperature, last_candidate, top_p, uniform]
    };
    (0..4).flat_map(|setting| draws.iter().map(move |draw| of(draw)[setting])).collect()
}

/// `logits` is `[draws, vocabulary]`, and is overwritten if it is f32.
pub fn pick(logits: &Tensor, settings: &Tensor, draws: &[Draw]) -> Result<Vec<Pick>> {
    let (rows, vocabulary) = logits.size2()?;
    let mut logits = logits.f_to_kind(Kind::Float)?;
    let (max, mut tokens) = logits.f_max_dim(1, true)?; // [draws, 1]; a NaN counts as the largest

    if draws.iter().any(|draw| !draw.sampling.is_greedy()) {
        let zero = scalar(0_f32)?;
        let setting = |index| settings.f_view([4, rows, 1])?.f_get(index);
        let mut weights = logits.f_sub_(&max)?.f_div_(&setting(0)?)?.f_exp_()?;
        if draws.iter().any(|draw| draw.sampling.truncates(vocabulary as usize)) {
            let least = least_weight(&weights, &setting(1)?.f_to_kind(Kind::Int64)?, &setting(2)?)?;
            weights = weights.f_masked_fill_tensor_(&weights.f_lt_tensor(&least)?, &zero)?;
        }
        let totals = weights.f_cumsum(1, None)?;
        let target = totals.f_narrow(1, vocabulary - 1, 1)?.f_mul(&setting(3)?)?;
        // A parallel running total can creep up over weights of 0, so those are ruled out by name.
        let reached = totals.f_gt_tensor(&target)?.f_logical_and(&weights.f_gt_tensor(&zero)?)?;
        let (found, first) = reached.f_max_dim(1, true)?;
        tokens = first.f_where_self(&found, &tokens)?;
    }

    // f32 holds every token id exactly, so the ids travel with the maxima.
    let both = Tensor::f_cat(&[tokens.f_to_kind(Kind::Float)?, max], 1)?;
    let both: Vec<f32> = both.f_to_device(Device::Cpu)?.f_view(-1)?.try_into()?;
    Ok(both.as_chunks().0.iter().map(|&[token, max]| max.is_finite().then_some(token as u32)).collect())
}

/// `[draws, 1]`: the weight of the last token that top-k and top-p keep.
fn least_weight(weights: &Tensor, last_candidate: &Tensor, top_p: &Tensor) -> Result<Tensor> {
    let sorted = weights.f_sort(1, true)?.0;
    let totals = sorted.f_cumsum(1, None)?;
    let wanted = totals.f_gather(1, last_candidate, false)?.f_mul(top_p)?;
    let enough = wanted.f_searchsorted(&totals, false, false, "left", None::<Tensor>)?;
    Ok(sorted.f_gather(1, &enough.f_minimum(last_candidate)?, false)?)
}
