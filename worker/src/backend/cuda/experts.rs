//! One projection of a layer's experts, and the table through which kernels find them.

use std::collections::BTreeMap;

use plimsoll_kernels::{Matrix, Ptr, routing::Expert};
use tch::{Device, Kind, Tensor};

use super::{KernelMatrix, address_of};
use crate::{Result, backend::missing_expert};

pub struct KernelExperts {
    /// The matrices have one shape and one encoding.
    matrices: BTreeMap<usize, KernelMatrix>,
    /// It has an entry for each of the layer's experts. No token may be routed to one that is not
    /// among `matrices`.
    table: Tensor,
}

impl KernelExperts {
    pub fn new(num_experts: usize, device: Device) -> Result<Self> {
        let shape = [num_experts as i64, size_of::<Expert>() as i64];
        Ok(Self {
            matrices: BTreeMap::new(),
            table: Tensor::f_empty(shape, (Kind::Uint8, device))?,
        })
    }

    pub fn insert(&mut self, expert: usize, matrix: KernelMatrix) -> Result<()> {
        let entry = Expert {
            matrix: matrix.matrix,
            arrangement: matrix.arrangement,
        };
        let bytes = Tensor::f_from_slice::<u8>(bytemuck::cast_slice(&entry.to_words()))?;
        self.table.f_get(expert as i64)?.f_copy_(&bytes)?;
        self.matrices.insert(expert, matrix);
        Ok(())
    }

    pub fn remove(&mut self, expert: usize) {
        self.matrices.remove(&expert);
    }

    /// Any one matrix, for the shape and the encoding of them all.
    pub fn first(&self) -> Result<Matrix> {
        let first = self.matrices.values().next();
        Ok(first.ok_or_else(|| missing_expert(0))?.matrix)
    }

    pub fn table(&self) -> Ptr<Expert> {
        address_of(&self.table)
    }
}
