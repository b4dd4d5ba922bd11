//! A packed matrix whose columns were reordered or scaled. The same is done to each input.

use tch::Tensor;

use super::{Backend, Matrix};
use crate::{
    Error, Result,
    weights::{Columns, Quantized},
};

pub enum Arranged {
    /// With the true column of each packed one.
    Reordered(Box<dyn Matrix>, Tensor),
    /// With each column's factor.
    Scaled(Box<dyn Matrix>, Tensor),
}

impl Arranged {
    pub fn upload(backend: &dyn Backend, weight: Quantized) -> Result<Box<dyn Matrix>> {
        let (packed, layout) = (backend.quantized(&weight)?, backend.layout());
        Ok(match weight.arrangement {
            Columns::Plain => packed,
            Columns::Reordered(order) => {
                Box::new(Self::Reordered(packed, Tensor::f_from_slice(&order)?.f_to_device(layout.device)?))
            }
            Columns::Scaled(factors) => {
                let factors = Tensor::f_from_slice(&factors)?.f_to_kind(layout.activations)?;
                Box::new(Self::Scaled(packed, factors.f_to_device(layout.device)?))
            }
        })
    }
}

impl Matrix for Arranged {
    fn multiply(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Reordered(packed, order) => packed.multiply(&x.f_index_select(1, order)?),
            Self::Scaled(packed, factors) => packed.multiply(&x.f_mul(factors)?),
        }
    }

    fn select(&self, ids: &Tensor) -> Result<Tensor> {
        match self {
            Self::Reordered(..) => {
                Err(Error::Torch("a table of embeddings cannot be in act-order".to_owned()))
            }
            Self::Scaled(packed, factors) => Ok(packed.select(ids)?.f_mul_(factors)?),
        }
    }
}
