//! libtorch's kernel for 4-bit weights on Ampere and newer. It computes `(code − 8) × scale + offset`.

use tch::{Device, Kind, Tensor};

use super::Matrix;
use crate::{Error, Result, weights::Quantized};

pub struct Int4Matrix {
    /// In the kernel's own order, which nothing unpacks.
    codes: Tensor,
    group: i64,
    /// `[groups, rows, 2]`, bf16.
    scales_and_offsets: Tensor,
}

impl Int4Matrix {
    /// The matrix must [suit the kernel](plimsoll_plan::cost::suits_int4_kernel).
    pub fn upload(weight: &Quantized, device: Device) -> Result<Box<dyn Matrix>> {
        let pair = |(scale, zero): (&half::f16, &half::f16)| {
            [scale.to_f32(), (8.0 - zero.to_f32()) * scale.to_f32()]
        };
        let pairs: Vec<f32> = weight.scales.iter().zip(&weight.zeros).flat_map(pair).collect();
        let pairs =
            Tensor::f_from_slice(&pairs)?.f_view([weight.rows as i64, -1, 2])?.f_to_kind(Kind::BFloat16)?;
        // The kernel loads this many tiles of 16 columns at once.
        let tiles = [8, 4].into_iter().find(|tiles| weight.columns.is_multiple_of(16 * tiles)).unwrap_or(2);
        let codes = Tensor::f_from_slice(&weight.codes)?.f_view([weight.rows as i64, -1])?;
        Ok(Box::new(Self {
            scales_and_offsets: pairs.f_transpose(0, 1)?.f_contiguous()?.f_to_device(device)?,
            codes: codes.f_to_device(device)?.f_internal_convert_weight_to_int4pack(tiles as i64)?,
            group: weight.packing.group as i64,
        }))
    }
}

impl Matrix for Int4Matrix {
    fn multiply(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.f_contiguous()?.f_internal_weight_int4pack_mm(
            &self.codes,
            self.group,
            &self.scales_and_offsets,
        )?)
    }

    fn select(&self, _: &Tensor) -> Result<Tensor> {
        Err(Error::Torch("a table of embeddings cannot be packed for the int4 kernel".to_owned()))
    }
}
