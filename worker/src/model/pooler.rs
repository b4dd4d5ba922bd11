//! From the hidden rows of a step to one vector for each of its inputs.
//!
//! `plimsoll_plan` counts the tensors that are made here, so a change here may need one there.

use std::{ops::Range, rc::Rc};

use plimsoll_model::config::{self, PoolingMode};
use tch::{Kind, Tensor};

use super::{loader::Loader, parts::Linear};
use crate::{Result, backend::Rowwise, batch::Chunk, scalar::scalar};

/// See [`config::Pooler`].
pub struct Pooler {
    mode: PoolingMode,
    dimensions: usize,
    classifier: Option<Classifier>,
    rowwise: Rc<dyn Rowwise>,
}

struct Classifier {
    dense: Linear,
    out_proj: Linear,
    has_sigmoid: bool,
}

impl Pooler {
    pub fn load(loader: &Loader, pooler: &config::Pooler) -> Result<Self> {
        let classifier = match pooler.classifier() {
            Some(classifier) => Some(Classifier {
                dense: Linear::load(loader, &classifier.dense)?,
                out_proj: Linear::load(loader, &classifier.out_proj)?,
                has_sigmoid: classifier.has_sigmoid,
            }),
            None => None,
        };
        Ok(Self {
            mode: pooler.mode,
            dimensions: pooler.dimensions(),
            classifier,
            rowwise: loader.backend.rowwise(),
        })
    }

    /// From `[tokens, hidden]` to `[chunks, dimensions]`. No chunk's result reads another's rows.
    pub fn forward(&self, hidden: &Tensor, chunks: &[Chunk]) -> Result<Tensor> {
        let pooled = self.pool(hidden, chunks)?;
        match &self.classifier {
            Some(classifier) => classifier.forward(&pooled.f_to_kind(hidden.f_kind()?)?),
            None => Ok(pooled
                .f_narrow(1, 0, self.dimensions as i64)?
                .f_contiguous()?),
        }
    }

    fn pool(&self, hidden: &Tensor, chunks: &[Chunk]) -> Result<Tensor> {
        let mut spans = Vec::new();
        let mut first_row = 0;
        for chunk in chunks {
            let end = first_row + chunk.tokens.len() as i64;
            spans.push(first_row..end);
            first_row = end;
        }
        let take = |row: fn(&Range<i64>) -> i64| {
            let rows: Vec<i64> = spans.iter().map(row).collect();
            self.rowwise.gather(hidden, &rows)
        };
        match self.mode {
            PoolingMode::Cls => take(|span| span.start),
            PoolingMode::LastToken => take(|span| span.end - 1),
            PoolingMode::Mean => reduce_spans(hidden, &spans, mean),
            PoolingMode::Max => reduce_spans(hidden, &spans, |rows| Ok(rows.f_amax(0, false)?)),
        }
    }
}

/// Reduces each span of rows to one row, in f32.
fn reduce_spans(
    x: &Tensor,
    spans: &[Range<i64>],
    reduce: fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let x = x.f_to_kind(Kind::Float)?;
    let mut reduced = Vec::new();
    for span in spans {
        reduced.push(reduce(&x.f_narrow(
            0,
            span.start,
            span.end - span.start,
        )?)?);
    }
    Ok(Tensor::f_stack(&reduced, 0)?)
}

fn mean(rows: &Tensor) -> Result<Tensor> {
    let count = scalar(rows.size2()?.0 as f32)?;
    Ok(rows.f_sum_dim_intlist(0, false, None)?.f_div_(&count)?)
}

impl Classifier {
    fn forward(&self, pooled: &Tensor) -> Result<Tensor> {
        let features = self.dense.forward(pooled)?.f_tanh_()?;
        let mut scores = self.out_proj.forward(&features)?.f_to_kind(Kind::Float)?;
        if self.has_sigmoid {
            scores = scores.f_sigmoid_()?;
        }
        Ok(scores)
    }
}
