//! Weights on the GPU, in the kernels' layout. They are rearranged on the host, so loading strands
//! no memory on the GPU.

use plimsoll_kernels::{Arrangement, Matrix, PackedRows, PackedWeights};
use tch::{Device, Kind, Tensor};

use super::{address_of, address_or_null};
use crate::{
    Result,
    backend::{Layout, dense},
    weights::{Blocks, Columns, Floats, HostMatrix, Quantized},
};

pub struct KernelMatrix {
    pub matrix: Matrix,
    pub arrangement: Arrangement,
    /// `[rows, columns]`, unless the weights are packed.
    pub numbers: Option<Tensor>,
    /// The other tensors that `matrix` and `arrangement` point into.
    _tensors: Vec<Tensor>,
}

impl KernelMatrix {
    pub fn upload(weight: HostMatrix, layout: Layout) -> Result<Self> {
        match weight {
            HostMatrix::Floats(floats) => Self::of_floats(floats, layout),
            HostMatrix::Quantized(packed) => Self::of_affine(packed, layout.device),
            HostMatrix::Blocks(blocks) => Self::of_blocks(blocks, layout.device),
        }
    }

    fn of_floats(weight: &Floats, layout: Layout) -> Result<Self> {
        let numbers = dense::upload(weight, layout)?;
        Ok(Self {
            matrix: Matrix::of_numbers(address_of(&numbers), weight.rows, weight.columns),
            arrangement: Arrangement::NONE,
            numbers: Some(numbers),
            _tensors: Vec::new(),
        })
    }

    fn of_blocks(weight: Blocks, device: Device) -> Result<Self> {
        let layout = weight.layout;
        let empty = |panel_bytes: usize| {
            let shape = [layout.panels() as i64, panel_bytes as i64];
            Tensor::f_empty(shape, (Kind::Uint8, device))
        };
        let codes = empty(layout.panel_code_bytes())?;
        let levels = empty(layout.panel_level_bytes())?;
        for piece in weight.pieces() {
            let (first, piece) = piece?;
            for (whole, bytes) in [(&codes, piece.codes), (&levels, piece.levels)] {
                let panels = Tensor::f_from_slice(&bytes)?.f_view([-1, whole.size2()?.1])?;
                whole
                    .f_narrow(0, first as i64, panels.size2()?.0)?
                    .f_copy_(&panels)?;
            }
        }
        Ok(Self {
            matrix: Matrix::of_blocks(address_of(&codes), address_of(&levels), &layout),
            arrangement: Arrangement::NONE,
            numbers: None,
            _tensors: vec![codes, levels],
        })
    }

    fn of_affine(weight: Quantized, device: Device) -> Result<Self> {
        let Quantized {
            scheme,
            rows,
            columns,
            codes,
            zeros,
            scales,
            arrangement,
        } = weight;
        let tiles = PackedWeights::new(&PackedRows {
            scheme,
            rows,
            columns,
            codes: &codes,
            scales: &scales,
            zeros: &zeros,
        });
        drop(codes);
        let upload = |bytes: &[u8]| Tensor::f_from_slice(bytes)?.f_to_device(device);
        let codes = upload(&tiles.codes)?;
        let levels = upload(&tiles.levels)?;

        let mut order = None;
        let mut factors = None;
        let mut is_rotated = false;
        match arrangement {
            Columns::Plain => {}
            Columns::Reordered(indices) => order = Some(upload(bytemuck::cast_slice(&indices))?),
            Columns::Mixed {
                factors: values,
                rotated,
            } => {
                factors = Some(upload(bytemuck::cast_slice(&values))?);
                is_rotated = rotated;
            }
        }
        Ok(Self {
            matrix: tiles.matrix(address_of(&codes), address_of(&levels)),
            arrangement: Arrangement {
                order: address_or_null(order.as_ref()),
                factors: address_or_null(factors.as_ref()),
                is_rotated: is_rotated.into(),
            },
            numbers: None,
            _tensors: [codes, levels]
                .into_iter()
                .chain(order)
                .chain(factors)
                .collect(),
        })
    }

    pub fn rows(&self) -> usize {
        self.matrix.rows as usize
    }
}
