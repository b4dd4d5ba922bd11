//! The gated delta rule, a sequence and a token at a time. All arithmetic is in f32.

use plimsoll_model::config::DeltaHeads;
use tch::{Kind, Tensor};

use super::{columns_of, rows_of};
use crate::{
    Result,
    backend::DeltaInput,
    batch::{Batch, Span},
    heartbeat,
    memory::PageId,
    scalar::scalar,
};

pub fn apply(input: &DeltaInput, batch: &Batch) -> Result<Tensor> {
    let heads = input.heads;
    let options = (Kind::Float, input.projected.device());
    let out = Tensor::f_empty([batch.tokens() as i64, heads.value_width() as i64], options)?;

    let page_numbers = input.layout.rows_per_page * heads.key_dim;
    let mut pages = columns_of(&input.cache.f_view_dtype(Kind::Float)?, 0, page_numbers)?;
    let indices = |list: &[PageId]| {
        let own = input.own_pages(list)?.iter().map(|page| i64::from(page.0));
        Result::Ok(Tensor::f_from_slice(&Vec::from_iter(own))?.f_to_device(options.1)?)
    };
    for span in &batch.spans {
        let state = if span.start == 0 {
            Tensor::f_zeros(
                [input.layout.pages_per_layer as i64, page_numbers as i64],
                options,
            )?
        } else {
            pages.f_index_select(0, &indices(&span.state_source)?)?
        };
        advance(input, span, &state.f_view(-1)?, &rows_of(&out, &span.rows)?)?;
        pages = pages.f_index_copy_(0, &indices(&span.state_target)?, &state)?;
    }
    Ok(out)
}

/// Takes `state`, which is all the [rows](DeltaHeads::state_rows) end to end, through a span.
fn advance(input: &DeltaInput, span: &Span, state: &Tensor, out: &Tensor) -> Result<()> {
    let heads = input.heads;
    let value_heads = heads.value as i64;
    let projected = rows_of(input.projected, &span.rows)?;
    let matrix_numbers = heads.value_width() * heads.key_dim;
    let history = rows_of(
        state,
        &(matrix_numbers..matrix_numbers + heads.history_numbers()),
    )?;
    let convolved = convolve(input, &projected, history)?;

    let queries = unit_heads(heads, &columns_of(&convolved, 0, heads.key_width())?)?
        .f_mul_(&scalar((heads.key_dim as f32).sqrt().recip())?)?;
    let keys = unit_heads(
        heads,
        &columns_of(&convolved, heads.key_width(), heads.key_width())?,
    )?;
    let values = columns_of(&convolved, 2 * heads.key_width(), heads.value_width())?;
    let gate =
        |first| Result::Ok(columns_of(&projected, first, heads.value)?.f_to_kind(Kind::Float)?);
    let betas = gate(heads.first_beta())?.f_sigmoid()?;
    let time_steps = gate(heads.first_beta() + heads.value)?
        .f_add(input.dt_bias)?
        .f_softplus()?;
    let rates = input.a_log.f_exp()?.f_mul_(&scalar(-1_f32)?)?;
    let decays = time_steps.f_mul(&rates)?.f_exp_()?;

    let matrices = rows_of(state, &(0..matrix_numbers))?;
    let mut matrices = matrices.f_view([value_heads, -1, heads.key_dim as i64])?;
    let key_heads = Vec::from_iter((0..heads.value).map(|head| heads.key_head(head) as i64));
    let key_heads = Tensor::f_from_slice(&key_heads)?.f_to_device(state.device())?;
    for token in 0..span.rows.len() as i64 {
        heartbeat::beat();
        let of_token = |numbers: &Tensor| numbers.f_get(token)?.f_view([value_heads, -1, 1]);
        let of_key_heads = |vectors: &Tensor| vectors.f_get(token)?.f_index_select(0, &key_heads);
        let key = of_key_heads(&keys)?;
        matrices = matrices.f_mul_(&of_token(&decays)?)?;
        let correction = of_token(&values)?
            .f_sub(&matrices.f_bmm(&key)?)?
            .f_mul_(&of_token(&betas)?)?;
        matrices = matrices.f_addcmul_(&correction, &key.f_transpose(1, 2)?)?;
        let result = matrices.f_bmm(&of_key_heads(&queries)?)?;
        out.f_get(token)?.f_copy_(&result.f_view(-1)?)?;
    }
    Ok(())
}

/// Returns `[tokens, channels]`, and leaves the latest inputs in `history`.
fn convolve(input: &DeltaInput, projected: &Tensor, history: Tensor) -> Result<Tensor> {
    let width = input.heads.conv_width();
    let taps = input.heads.taps;
    let tokens = projected.size2()?.0 as usize;
    let mut history = history.f_view([taps as i64 - 1, width as i64])?;
    let new = columns_of(projected, 0, width)?.f_to_kind(Kind::Float)?;
    let inputs = Tensor::f_cat(&[&history, &new], 0)?;
    history.f_copy_(&rows_of(&inputs, &(tokens..tokens + taps - 1))?)?;

    let mut sums = new.f_zeros_like()?;
    for tap in 0..taps {
        let weights = input
            .conv1d
            .f_view([-1, taps as i64])?
            .f_select(1, tap as i64)?;
        sums = sums.f_addcmul_(&rows_of(&inputs, &(tap..tap + tokens))?, &weights)?;
    }
    Ok(sums.f_silu_()?)
}

/// `[tokens, key heads, key dim, 1]`, in which each head has a length of 1.
fn unit_heads(heads: DeltaHeads, channels: &Tensor) -> Result<Tensor> {
    let by_head = channels.f_unflatten(1, [heads.key as i64, -1, 1])?;
    let squared_lengths = by_head.f_mul(&by_head)?.f_sum_dim_intlist(2, true, None)?;
    let factors = squared_lengths
        .f_add(&scalar(DeltaHeads::LENGTH_EPS)?)?
        .f_rsqrt()?;
    Ok(by_head.f_mul(&factors)?)
}
