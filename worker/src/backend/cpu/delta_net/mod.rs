//! The gated delta net. The convolution is shared out by token, and the rule by sequence and head.

mod chunked;
mod convolution;

use std::slice;

use plimsoll_kernels::sizes::MAX_RECURRENT_TOKENS;
use plimsoll_model::config::DeltaHeads;
use tch::{Kind, Tensor};

use super::{Buffer, inputs::dot, simd::Isa, softmax::sigmoid};
use crate::{
    Error, Result,
    backend::DeltaInput,
    batch::{Batch, Span},
    memory::PageId,
    threads::parallel_for,
};

pub fn apply(isa: Isa, input: &DeltaInput, batch: &Batch) -> Result<Tensor> {
    let heads = input.heads;
    let tokens = batch.tokens();
    let cache = input.cache.f_view_dtype(Kind::Float)?;
    let runs = batch.spans.iter().map(|span| Run::new(input, &cache, span));
    let runs: Vec<_> = runs.collect::<Result<_>>()?;
    let (_convolved, convolved) = Buffer::result(tokens, heads.conv_width())?;
    let (result, out) = Buffer::result(tokens, heads.value_width())?;
    let net = Net {
        isa,
        heads,
        projected: floats(input.projected, &[tokens, heads.projected_width()])?,
        conv1d: floats(input.conv1d, &[heads.conv_width() * heads.taps])?,
        a_log: floats(input.a_log, &[heads.value])?,
        dt_bias: floats(input.dt_bias, &[heads.value])?,
        convolved,
        out,
    };

    net.convolve(&runs);
    parallel_for(runs.len() * heads.value, |index| {
        let run = &runs[index / heads.value];
        let head = index % heads.value;
        if run.span.rows.len() <= MAX_RECURRENT_TOKENS {
            net.advance_by_tokens(run, head);
        } else {
            net.advance_by_chunks(run, head);
        }
    });
    Ok(result)
}

fn floats<'a>(tensor: &'a Tensor, shape: &[usize]) -> Result<&'a [f32]> {
    // SAFETY: the tensor has that many floats, and no step writes to it.
    Ok(unsafe { Buffer::of(tensor, shape)?.shared(shape.iter().product()) })
}

/// One layer's operands. Each task writes only its own part of `convolved`, of `out` and of a
/// run's target.
struct Net<'a> {
    isa: Isa,
    heads: DeltaHeads,
    projected: &'a [f32],
    conv1d: &'a [f32],
    a_log: &'a [f32],
    dt_bias: &'a [f32],
    convolved: Buffer<f32>,
    out: Buffer<f32>,
}

/// What the rule reads for one token and one value head.
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    beta: f32,
    log_decay: f32,
}

impl Net<'_> {
    fn projected_row(&self, row: usize) -> &[f32] {
        let width = self.heads.projected_width();
        &self.projected[row * width..][..width]
    }

    /// The convolution must be done.
    fn token(&self, row: usize, head: usize) -> Token<'_> {
        let heads = self.heads;
        let width = heads.conv_width();
        // SAFETY: the batch has this row, and nothing writes to it any more.
        let convolved = unsafe { Buffer(self.convolved.at(row * width)).shared(width) };
        let first_query = heads.key_head(head) * heads.key_dim;
        let gates = &self.projected_row(row)[heads.first_beta()..];
        let time_step = gates[heads.value + head] + self.dt_bias[head];
        let softplus = time_step.max(0.0) + (-time_step.abs()).exp().ln_1p();
        Token {
            query: &convolved[first_query..][..heads.key_dim],
            key: &convolved[heads.key_width() + first_query..][..heads.key_dim],
            value: &convolved[2 * heads.key_width() + head * heads.value_dim..][..heads.value_dim],
            beta: sigmoid(gates[head]),
            log_decay: -self.a_log[head].exp() * softplus,
        }
    }

    /// # Safety
    /// Only the task of this row's run and this head may call it.
    unsafe fn result<'a>(&self, row: usize, head: usize) -> &'a mut [f32] {
        // SAFETY: as the caller promises.
        unsafe {
            self.out
                .row(row * self.heads.value + head, self.heads.value_dim)
        }
    }

    /// The recurrent form. The rows of a state do not depend on each other, so each is read from
    /// memory once and taken through all the tokens.
    fn advance_by_tokens(&self, run: &Run, head: usize) {
        let DeltaHeads {
            key_dim, value_dim, ..
        } = self.heads;
        let rows = run.span.rows.clone();
        let tokens: Vec<_> = rows.clone().map(|row| self.token(row, head)).collect();
        let decays: Vec<_> = tokens.iter().map(|token| token.log_decay.exp()).collect();
        let mut held = vec![0.0; key_dim];
        self.isa.vectorise(
            #[inline(always)]
            || {
                for channel in 0..value_dim {
                    let first = (head * value_dim + channel) * key_dim;
                    run.read(first, &mut held);
                    for ((row, token), decay) in rows.clone().zip(&tokens).zip(&decays) {
                        let recalled = decay * dot(&held, token.key);
                        let correction = token.beta * (token.value[channel] - recalled);
                        for (held, key) in held.iter_mut().zip(token.key) {
                            *held = decay * *held + correction * key;
                        }
                        // SAFETY: this is the task of the run and the head.
                        unsafe { self.result(row, head)[channel] = dot(&held, token.query) };
                    }
                    // SAFETY: as above.
                    unsafe { run.write(first, &held) };
                }
            },
        );
    }
}

/// One sequence's tokens, and its state in this layer. The state's numbers run on from page to
/// page.
struct Run<'a> {
    span: &'a Span,
    /// A sequence that starts has no source, and its state is zeros.
    source: Option<Vec<Buffer<f32>>>,
    target: Vec<Buffer<f32>>,
    page_numbers: usize,
}

impl<'a> Run<'a> {
    fn new(input: &DeltaInput, cache: &Tensor, span: &'a Span) -> Result<Self> {
        let (cache, num_pages, cell_numbers) = Buffer::of_matrix(cache)?;
        let page_numbers = input.layout.rows_per_page * input.heads.key_dim;
        let address = |page: &PageId| {
            if page.index() >= num_pages || page_numbers > cell_numbers {
                return Err(Error::Torch(
                    "a recurrent state lies outside the KV cache".to_owned(),
                ));
            }
            Ok(Buffer(cache.at(page.index() * cell_numbers)))
        };
        let addresses = |list| input.own_pages(list)?.iter().map(address).collect();
        Ok(Self {
            span,
            source: (span.start > 0)
                .then(|| addresses(&span.state_source))
                .transpose()?,
            target: addresses(&span.state_target)?,
            page_numbers,
        })
    }

    /// Reads numbers of the state from before the step.
    #[inline(always)]
    fn read(&self, mut first: usize, mut numbers: &mut [f32]) {
        let Some(source) = &self.source else {
            return numbers.fill(0.0);
        };
        while !numbers.is_empty() {
            let (start, length) = self.piece(source, first, numbers.len());
            let (own, rest) = numbers.split_at_mut(length);
            // SAFETY: the piece is inside a page, and no step writes to its source.
            own.copy_from_slice(unsafe { slice::from_raw_parts(start, length) });
            numbers = rest;
            first += length;
        }
    }

    /// Writes numbers of the state after the step.
    ///
    /// # Safety
    /// No other task may write the same numbers.
    #[inline(always)]
    unsafe fn write(&self, mut first: usize, mut numbers: &[f32]) {
        while !numbers.is_empty() {
            let (start, length) = self.piece(&self.target, first, numbers.len());
            // SAFETY: the piece is inside a page, and is the caller's.
            unsafe { start.copy_from_nonoverlapping(numbers.as_ptr(), length) };
            numbers = &numbers[length..];
            first += length;
        }
    }

    /// Where the number `first` is, and how many of `count` numbers from there are in its page.
    #[inline(always)]
    fn piece(&self, pages: &[Buffer<f32>], first: usize, count: usize) -> (*mut f32, usize) {
        let offset = first % self.page_numbers;
        let start = pages[first / self.page_numbers].at(offset);
        (start, count.min(self.page_numbers - offset))
    }
}
