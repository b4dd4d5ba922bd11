//! Sampling on a card: all rows at once, and one read-back. A step does only the parts that one of
//! its draws needs, and none of them takes more memory than the sort.

use plimsoll_text::Mask;
use tch::{Device, Kind, Tensor};

use super::{Draw, Pick, Picked, Scores, likeliest_first};
use crate::{Result, scalar::scalar};

/// A share of a total that no running total reaches.
const NEVER: f32 = 2.0;

/// The rows of [`settings`].
#[derive(Clone, Copy)]
enum Setting {
    Temperature,
    LastCandidate,
    TopP,
    MinP,
    Uniform,
    /// Negative where a token is to be picked.
    Given,
}

const SETTINGS: usize = Setting::Given as usize + 1;

/// The numbers that [`pick`] needs on the card: `[settings, draws]`. f32 holds every token id exactly.
pub fn settings(draws: &[Draw], vocabulary: usize) -> Vec<f32> {
    let of = |draw: &Draw| {
        let sampling = draw.sampling;
        let last_candidate = (sampling.candidates(vocabulary) - 1) as f32;
        let top_p = if sampling.top_p < 1.0 { sampling.top_p } else { NEVER };
        let (temperature, uniform) =
            if sampling.is_greedy() { (1.0, NEVER) } else { (sampling.temperature, draw.uniform()) };
        let given = draw.given.map_or(-1.0, |token| token as f32);
        [temperature, last_candidate, top_p, sampling.min_p, uniform, given]
    };
    (0..SETTINGS).flat_map(|setting| draws.iter().map(move |draw| of(draw)[setting])).collect()
}

/// `logits` is `[draws, vocabulary]`.
pub fn pick(logits: &Tensor, settings: &Tensor, draws: &[Draw]) -> Result<Vec<Pick>> {
    let (rows, vocabulary) = logits.size2()?;
    let settings = settings.f_view([SETTINGS as i64, rows, 1])?;
    let working = logits.f_to_dtype(Kind::Float, false, true)?;
    let (own_max, likeliest) = working.f_max_dim(1, true)?; // [draws, 1]; a NaN counts as the largest
    let top = draws.iter().filter_map(|draw| draw.logprobs).max().map(|top| vocabulary.min(top as i64));
    let scoring = top.map(|top| Scoring::read(&working, &own_max, top)).transpose()?;

    let (max, mut tokens) = if steer(&working, draws)? {
        working.f_max_dim(1, true)?
    } else {
        (own_max.shallow_clone(), likeliest)
    };
    if draws.iter().any(|draw| !draw.sampling.is_greedy()) {
        tokens = sample(working, &max, &tokens, &settings, draws)?;
    }
    if draws.iter().any(|draw| draw.given.is_some()) {
        let given = settings.f_get(Setting::Given as i64)?;
        tokens = tokens.f_where_self(&given.f_lt_tensor(&scalar(0_f32)?)?, &given.f_to_kind(Kind::Int64)?)?;
    }

    let mut columns = vec![tokens.f_to_kind(Kind::Float)?, own_max, max];
    if let Some(Scoring { log_total, top_ids, top_logits }) = scoring {
        let picked = logits.f_gather(1, &tokens, false)?.f_to_kind(Kind::Float)?;
        columns.extend([log_total, picked, top_ids.f_to_kind(Kind::Float)?, top_logits]);
    }
    let table: Vec<f32> = Tensor::f_cat(&columns, 1)?.f_to_device(Device::Cpu)?.f_view(-1)?.try_into()?;
    Ok(table
        .chunks_exact(table.len() / rows as usize)
        .zip(draws)
        .map(|(row, draw)| read(row, draw))
        .collect())
}

/// One row of what [`pick`] reads back.
fn read(row: &[f32], draw: &Draw) -> Pick {
    let (&[token, own_max, max], scoring) = row.split_first_chunk()?;
    let scores =
        draw.logprobs.zip(scoring.split_first_chunk()).map(|(count, (&[log_total, picked], top))| {
            let logprob = |logit: f32| logit - own_max - log_total;
            let (ids, logits) = top.split_at(top.len() / 2);
            let mut top: Vec<_> =
                ids.iter().zip(logits).map(|(&id, &logit)| (id as u32, logprob(logit))).collect();
            top.sort_by(likeliest_first);
            top.truncate(count);
            Scores { logprob: logprob(picked), top }
        });
    (own_max.is_finite() && max.is_finite()).then_some(Picked { token: token as u32, scores })
}

/// What log-probabilities need of the logits before they are changed.
struct Scoring {
    /// `[draws, 1]`: the logarithm of the sum of `exp(logit − max)`.
    log_total: Tensor,
    /// `[draws, top]`
    top_ids: Tensor,
    /// `[draws, top]`
    top_logits: Tensor,
}

impl Scoring {
    fn read(logits: &Tensor, max: &Tensor, top: i64) -> Result<Self> {
        let log_total = logits.f_sub(max)?.f_exp_()?.f_sum_dim_intlist(1, true, None)?.f_log()?;
        let (top_logits, top_ids) = logits.f_topk(top.max(1), 1, true, false)?;
        Ok(Self { log_total, top_ids, top_logits })
    }
}

/// Applies edits and masks, and says whether there were any.
///
/// They can be as large as the logits, so they do not ride with the batch, whose upload is held through the
/// whole step. They take a second upload, which is gone before the sort.
fn steer(logits: &Tensor, draws: &[Draw]) -> Result<bool> {
    let (rows, vocabulary) = logits.size2()?;
    let edits = || (0..).zip(draws).flat_map(|(row, draw)| draw.edits.iter().map(move |edit| (row, edit)));
    let mut words: Vec<i32> =
        edits().map(|(row, edit)| row * vocabulary as i32 + edit.token as i32).collect();
    let count = words.len() as i64;
    words.extend(edits().map(|(_, edit)| edit.penalty.to_bits() as i32));
    words.extend(edits().map(|(_, edit)| edit.offset.to_bits() as i32));
    let masks = draws.iter().any(|draw| draw.allowed.is_some());
    if masks {
        let all = Mask::all(vocabulary as usize);
        words.extend((0..32).map(|bit| 1 << bit));
        words.extend(
            draws.iter().flat_map(|draw| draw.allowed.unwrap_or(&all).words()).map(|&word| word as i32),
        );
    }
    if words.is_empty() {
        return Ok(false);
    }

    let uploaded = Tensor::f_from_slice(&words)?.f_to_device(logits.device())?;
    if count > 0 {
        let part = |index| uploaded.f_narrow(0, index * count, count);
        let (places, penalty) = (part(0)?.f_to_kind(Kind::Int64)?, part(1)?.f_view_dtype(Kind::Float)?);
        let mut flat = logits.f_view(-1)?;
        let old = flat.f_index_select(0, &places)?;
        let mut new =
            old.f_div(&penalty)?.f_where_self(&old.f_gt_tensor(&scalar(0_f32)?)?, &old.f_mul(&penalty)?)?;
        let _ = flat.f_index_copy_(0, &places, &new.f_add_(&part(2)?.f_view_dtype(Kind::Float)?)?)?;
    }
    if masks {
        let (bits, start) = (uploaded.f_narrow(0, 3 * count, 32)?, 3 * count + 32);
        let masks = uploaded.f_narrow(0, start, words.len() as i64 - start)?.f_view([rows, -1, 1])?;
        let banned = masks.f_bitwise_and_tensor(&bits)?.f_eq_tensor(&scalar(0_i32)?)?; // [draws, words, 32]
        let banned = banned.f_view([rows, -1])?.f_narrow(1, 0, vocabulary)?;
        let _ = logits.shallow_clone().f_masked_fill_tensor_(&banned, &scalar(f32::NEG_INFINITY)?)?;
    }
    Ok(true)
}

/// `[draws, 1]`: the sampled tokens, and `likeliest` for greedy draws.
fn sample(
    mut logits: Tensor,
    max: &Tensor,
    likeliest: &Tensor,
    settings: &Tensor,
    draws: &[Draw],
) -> Result<Tensor> {
    let vocabulary = logits.size2()?.1;
    let setting = |which: Setting| settings.f_get(which as i64);
    let zero = scalar(0_f32)?;
    let mut weights = logits.f_sub_(max)?.f_div_(&setting(Setting::Temperature)?)?.f_exp_()?;
    let mut least = setting(Setting::MinP)?;
    let truncates = draws.iter().any(|draw| draw.sampling.truncates(vocabulary as usize));
    if truncates {
        let last_candidate = setting(Setting::LastCandidate)?.f_to_kind(Kind::Int64)?;
        least = least.f_maximum(&least_weight(&weights, &last_candidate, &setting(Setting::TopP)?)?)?;
    }
    if truncates || draws.iter().any(|draw| draw.sampling.min_p > 0.0) {
        weights = weights.f_masked_fill_tensor_(&weights.f_lt_tensor(&least)?, &zero)?;
    }
    let totals = weights.f_cumsum(1, None)?;
    let target = totals.f_narrow(1, vocabulary - 1, 1)?.f_mul(&setting(Setting::Uniform)?)?;
    // A parallel running total can creep up over weights of 0, so those are ruled out by name.
    let reached = totals.f_gt_tensor(&target)?.f_logical_and(&weights.f_gt_tensor(&zero)?)?;
    let (found, first) = reached.f_max_dim(1, true)?;
    Ok(first.f_where_self(&found, likeliest)?)
}

/// `[draws, 1]`: the weight of the last token that top-k and top-p keep.
fn least_weight(weights: &Tensor, last_candidate: &Tensor, top_p: &Tensor) -> Result<Tensor> {
    let sorted = weights.f_sort(1, true)?.0;
    let totals = sorted.f_cumsum(1, None)?;
    let wanted = totals.f_gather(1, last_candidate, false)?.f_mul(top_p)?;
    let enough = wanted.f_searchsorted(&totals, false, false, "left", None::<Tensor>)?;
    Ok(sorted.f_gather(1, &enough.f_minimum(last_candidate)?, false)?)
}
