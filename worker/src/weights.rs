//! Reads a checkpoint one tensor at a time, so that the host never holds the whole model twice.

use plimsoll_plan::headers::Headers;
use tch::{Kind, Tensor};

use crate::{
    Result,
    backend::{Backend, Matrix, kind_of},
};

/// A checkpoint on its way to a backend.
pub struct Weights<'a> {
    pub headers: &'a Headers,
    pub backend: &'a dyn Backend,
}

impl Weights<'_> {
    /// Matrices with `columns` columns, each given as (name, rows), stacked into one.
    pub fn matrix(&self, parts: &[(String, usize)], columns: usize) -> Result<Box<dyn Matrix>> {
        let stacked = self.stack(parts, &[columns], self.backend.layout().weights)?;
        self.backend.matrix(&stacked)
    }

    /// Vectors, each given as (name, length), joined into one f32 vector on the device.
    pub fn vector(&self, parts: &[(String, usize)]) -> Result<Tensor> {
        Ok(self.stack(parts, &[], Kind::Float)?.f_to_device(self.backend.layout().device)?)
    }

    fn stack(&self, parts: &[(String, usize)], rest: &[usize], kind: Kind) -> Result<Tensor> {
        let read = |(name, rows): &(String, usize)| self.read(name, &[&[*rows], rest].concat(), kind);
        match parts {
            [only] => read(only),
            _ => Ok(Tensor::f_cat(&parts.iter().map(read).collect::<Result<Vec<_>>>()?, 0)?),
        }
    }

    fn read(&self, name: &str, shape: &[usize], kind: Kind) -> Result<Tensor> {
        let (stored, dtype) = self.headers.find(name, shape)?;
        let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        let tensor = Tensor::f_from_data_size(&stored.read()?, &shape, kind_of(dtype))?;
        Ok(tensor.f_to_kind(kind)?)
    }
}
