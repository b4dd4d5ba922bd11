//! Norms, rotations and activations in one pass each. For a few rows, calling libtorch costs more
//! than they do.

use plimsoll_model::config::Activation;
use tch::Tensor;

use super::{Buffer, activations::activate_row, for_rows, inputs::sum, simd::Isa};
use crate::{
    Error, Result,
    backend::{Angles, Libtorch, Rowwise},
};

/// Runs the body for each row, on all threads if there are enough. Each row must touch only its own
/// memory.
macro_rules! each_row {
    ($isa:expr, $row:ident in $rows:expr, $body:block) => {
        // SAFETY: the shapes are checked by `Buffer::of`, and each row has its own part of what is
        // written.
        for_rows($rows, |$row| unsafe {
            $isa.vectorise(
                #[inline(always)]
                || $body,
            )
        })
    };
}

impl Rowwise for Isa {
    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f64) -> Result<Tensor> {
        let Ok((input, rows, width)) = Buffer::of_matrix(x) else {
            return Libtorch.rms_norm(x, weight, eps);
        };
        let weight = Buffer::<f32>::of(weight, &[width])?;
        let (result, out) = Buffer::result(rows, width)?;
        each_row!(self, row in rows, {
            let input = &*input.row(row, width);
            let mean_square = sum(input, |value| value * value) / width as f32;
            let scale = (mean_square + eps as f32).sqrt().recip();
            let out = out.row(row, width);
            for ((out, value), weight) in out.iter_mut().zip(input).zip(weight.shared(width)) {
                *out = value * scale * weight;
            }
        });
        Ok(result)
    }

    fn layer_norm(&self, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f64) -> Result<Tensor> {
        let (input, rows, width) = Buffer::of_matrix(x)?;
        let weight = Buffer::<f32>::of(weight, &[width])?;
        let bias = Buffer::<f32>::of(bias, &[width])?;
        let (result, out) = Buffer::result(rows, width)?;
        each_row!(self, row in rows, {
            let input = &*input.row(row, width);
            let mean = sum(input, |value| value) / width as f32;
            let variance = sum(input, |value| (value - mean) * (value - mean)) / width as f32;
            let scale = (variance + eps as f32).sqrt().recip();
            let results = out.row(row, width).iter_mut().zip(input);
            let parameters = weight.shared(width).iter().zip(bias.shared(width));
            for ((out, value), (weight, bias)) in results.zip(parameters) {
                *out = (value - mean) * scale * weight + bias;
            }
        });
        Ok(result)
    }

    fn rotate(&self, heads: &Tensor, count: usize, angles: &Angles) -> Result<()> {
        let [rows, all, dim] = <[i64; 3]>::from(heads.size3()?).map(|size| size as usize);
        let heads = Buffer::<f32>::of(heads, &[rows, all, dim])?;
        let half = angles.pairs()? as usize;
        let cos = Buffer::<f32>::of(&angles.cos, &[rows, 1, 1, half])?;
        let sin = Buffer::<f32>::of(&angles.signed_sin, &[rows, 1, 2, half])?;
        each_row!(self, row in rows, {
            let cos = &*cos.row(row, half);
            let sin = &sin.row(row, 2 * half)[half..];
            for head in heads.row(row, all * dim).chunks_exact_mut(dim).take(count) {
                let (first, second) = head.split_at_mut(half);
                let pairs = first.iter_mut().zip(second);
                for ((first, second), (cos, sin)) in pairs.zip(cos.iter().zip(sin)) {
                    let rotated_first = *first * cos - *second * sin;
                    *second = *second * cos + *first * sin;
                    *first = rotated_first;
                }
            }
        });
        Ok(())
    }

    fn activate(&self, activation: Activation, x: &Tensor) -> Result<Tensor> {
        let (input, rows, width) = Buffer::of_matrix(x)?;
        let out_width = if activation.is_gated() {
            width / 2
        } else {
            width
        };
        let (result, out) = Buffer::result(rows, out_width)?;
        each_row!(self, row in rows, {
            activate_row(activation, input.row(row, width), out.row(row, out_width));
        });
        Ok(result)
    }

    fn add(&self, x: &mut Tensor, more: &Tensor) -> Result<()> {
        let (x, rows, width) = Buffer::of_matrix(x)?;
        let more = Buffer::<f32>::of(more, &[rows, width])?;
        each_row!(self, row in rows, {
            for (value, more) in x.row(row, width).iter_mut().zip(&*more.row(row, width)) {
                *value += more;
            }
        });
        Ok(())
    }

    fn add_bias(&self, x: &mut Tensor, bias: &Tensor) -> Result<()> {
        let (x, rows, width) = Buffer::of_matrix(x)?;
        let bias = Buffer::<f32>::of(bias, &[width])?;
        each_row!(self, row in rows, {
            for (value, bias) in x.row(row, width).iter_mut().zip(bias.shared(width)) {
                *value += bias;
            }
        });
        Ok(())
    }

    fn gather(&self, x: &Tensor, rows: &[i64]) -> Result<Tensor> {
        let (input, width) = with_rows(x, rows)?;
        let (result, out) = Buffer::result(rows.len(), width)?;
        each_row!(self, row in rows.len(), {
            let source = Buffer(input.at(rows[row] as usize * width)).shared(width);
            out.row(row, width).copy_from_slice(source);
        });
        Ok(result)
    }

    fn weighted_sums(
        &self,
        x: &Tensor,
        rows: &[i64],
        weights: &[f32],
        terms: usize,
    ) -> Result<Tensor> {
        let (input, width) = with_rows(x, rows)?;
        let (result, out) = Buffer::result(rows.len() / terms, width)?;
        each_row!(self, row in rows.len() / terms, {
            let sums = out.row(row, width);
            sums.fill(0.0);
            for term in row * terms..(row + 1) * terms {
                let source = Buffer(input.at(rows[term] as usize * width)).shared(width);
                let weight = weights[term];
                for (sum, value) in sums.iter_mut().zip(source) {
                    *sum += weight * value;
                }
            }
        });
        Ok(result)
    }
}

/// A matrix's elements and its width, if it has all these rows.
fn with_rows(x: &Tensor, rows: &[i64]) -> Result<(Buffer<f32>, usize)> {
    let (elements, count, width) = Buffer::of_matrix(x)?;
    if rows.iter().any(|&row| row as usize >= count) {
        return Err(Error::Torch("a row is outside the matrix".to_owned()));
    }
    Ok((elements, width))
}
