//! Weights packed so that a product reads them once, in order.

use std::marker::PhantomData;

use tch::{Kind, Tensor};

use super::{
    Buffer, first_dim,
    product::{Product, Strided},
    simd::{Element, Isa, LANES},
};
use crate::{Result, backend::Matrix, device::shim::parallel_for, scalar::scalar};

pub struct PackedMatrix<E> {
    isa: Isa,
    rows: usize,
    columns: usize,
    /// `[panels, columns, LANES]`: lane `l` of panel `p` is row `p × LANES + l`, or zeros.
    panels: Tensor,
    element: PhantomData<E>,
}

impl<E: Element> PackedMatrix<E> {
    pub fn pack(isa: Isa, weight: &Tensor) -> Result<Self> {
        let (rows, columns) = weight.size2()?;
        let padded = match (rows as usize).next_multiple_of(LANES) as i64 - rows {
            0 => weight.shallow_clone(),
            missing => weight.f_constant_pad_nd([0, 0, 0, missing])?,
        };
        let panels = padded.f_view([-1, LANES as i64, columns])?.f_transpose(1, 2)?.f_contiguous()?;
        Ok(Self { isa, rows: rows as usize, columns: columns as usize, panels, element: PhantomData })
    }
}

impl<E: Element> Matrix for PackedMatrix<E> {
    fn multiply(&self, x: &Tensor, out: &Tensor) -> Result<()> {
        let Self { isa, rows, columns, .. } = *self;
        let (tokens, count) = (first_dim(x), rows.div_ceil(LANES));
        let panels = Buffer::<E>::of(&self.panels, &[count, columns, LANES])?;
        let x = Buffer::<f32>::of(x, &[tokens, columns])?;
        let out = Buffer::<f32>::of(out, &[tokens, rows])?;
        parallel_for(count, |panel| {
            let product = Product {
                x: Strided { start: x.at(0), stride: columns },
                rows: tokens,
                panel: Strided { start: panels.at(panel * columns * LANES), stride: LANES },
                blocks: &[0],
                depth: columns,
                out: Strided { start: out.at(panel * LANES), stride: rows },
                columns: LANES.min(rows - panel * LANES),
                next: panels.at((panel + 1) * columns * LANES),
            };
            // SAFETY: the shapes are checked above, and each panel writes its own columns of `out`.
            unsafe { isa.run(product) }
        });
        Ok(())
    }

    fn select(&self, ids: &Tensor) -> Result<Tensor> {
        let (ids, lanes) = (ids.f_to_kind(Kind::Int64)?, scalar(LANES as i64)?);
        let (panel, lane) = (ids.f_floor_divide(&lanes)?, ids.f_remainder_tensor(&lanes)?);
        let rows = self.panels.f_transpose(1, 2)?.f_index(&[Some(panel), Some(lane)])?;
        Ok(rows.f_to_kind(Kind::Float)?.f_contiguous()?)
    }
}
