//! Weights packed so that a product reads them once, in order.

use std::marker::PhantomData;

use tch::{Device, Kind, Tensor};

use super::{
    Buffer, first_dim,
    product::{Output, Panels, Product, Strided},
    simd::{Element, Isa, LANES},
    tiles::share_out,
};
use crate::{
    Result,
    backend::{Matrix, product_of},
    scalar::scalar,
    weights::Floats,
};

pub struct PackedMatrix<E> {
    isa: Isa,
    rows: usize,
    columns: usize,
    /// `[panels, columns, LANES]`: lane `l` of panel `p` is row `p × LANES + l`, or zeros.
    panels: Tensor,
    element: PhantomData<E>,
}

impl<E: Element> PackedMatrix<E> {
    pub fn pack(isa: Isa, weight: &Floats) -> Result<Self> {
        let (rows, columns, lanes) = (weight.rows, weight.columns, LANES as i64);
        let panels =
            Tensor::f_empty([rows.div_ceil(LANES) as i64, columns as i64, lanes], (E::KIND, Device::Cpu))?;
        for piece in weight.pieces(E::KIND) {
            let (first, piece) = piece?;
            let padded = piece.f_constant_pad_nd([0, 0, 0, (-piece.size2()?.0).rem_euclid(lanes)])?;
            let piece = padded.f_reshape([-1, lanes, columns as i64])?.f_transpose(1, 2)?;
            panels.f_narrow(0, (first / LANES) as i64, piece.size3()?.0)?.f_copy_(&piece)?;
        }
        Ok(Self { isa, rows, columns, panels, element: PhantomData })
    }
}

impl<E: Element> Matrix for PackedMatrix<E> {
    fn multiply(&self, x: &Tensor) -> Result<Tensor> {
        let result = product_of(x, self.rows as i64)?;
        let Self { isa, rows, columns, .. } = *self;
        let (tokens, count) = (first_dim(x), rows.div_ceil(LANES));
        let panels = Buffer::<E>::of(&self.panels, &[count, columns, LANES])?;
        let x = Buffer::<f32>::of(x, &[tokens, columns])?;
        let out = Buffer::<f32>::of(&result, &[tokens, rows])?;
        share_out(count, |range| {
            let product = Product {
                x: Strided { start: x.at(0), stride: columns },
                rows: tokens,
                lines: Strided { start: panels.at(0), stride: LANES },
                panels: Panels::Packed,
                range,
                blocks: &[0],
                depth: columns,
                out: Output { rows: Strided { start: out.at(0), stride: rows }, columns: rows },
            };
            // SAFETY: the shapes are checked above, and each panel writes its own columns of `out`.
            unsafe { isa.run(product) }
        });
        Ok(result)
    }

    fn select(&self, ids: &Tensor) -> Result<Tensor> {
        let (ids, lanes) = (ids.f_to_kind(Kind::Int64)?, scalar(LANES as i64)?);
        let (panel, lane) = (ids.f_floor_divide(&lanes)?, ids.f_remainder_tensor(&lanes)?);
        let rows = self.panels.f_transpose(1, 2)?.f_index(&[Some(panel), Some(lane)])?;
        Ok(rows.f_to_kind(Kind::Float)?.f_contiguous()?)
    }
}
