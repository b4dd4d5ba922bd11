//! Adding to the residual stream, and normalising it.

use crate::{Arrangement, Kernel, KernelGroup, NumberType, Program, Ptr, numbers::rms_norm};

const THREADS: u32 = 512;

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Update {
    pub values: Ptr<u16>,
    pub norm_weight: Ptr<f32>,
    pub eps: f32,
    pub multiplier: f32,
    pub stream_multiplier: f32,
}

impl Update {
    pub const NONE: Self = Self {
        values: Ptr::NULL,
        norm_weight: Ptr::NULL,
        eps: 0.0,
        multiplier: 1.0,
        stream_multiplier: 1.0,
    };

    unsafe fn add_to(&self, numbers: NumberType, index: usize, hidden: &mut [f32]) {
        if self.values.is_null() {
            return;
        }
        // SAFETY: as the caller of `reference` promises.
        let mut values = numbers.load(unsafe { self.values.row(index, hidden.len()) });
        // SAFETY: as above.
        let weight = unsafe { self.norm_weight.optional_slice(hidden.len()) };
        rms_norm(&mut values, weight, self.eps);
        for (sum, value) in hidden.iter_mut().zip(values) {
            *sum = (*sum + value as f32 * self.multiplier) * self.stream_multiplier;
        }
    }
}

#[repr(C)]
pub struct AddNorm {
    pub residual: Ptr<f32>,
    pub update: Update,
    pub row_indices: Ptr<u32>,
    pub weight: Ptr<f32>,
    pub bias: Ptr<f32>,
    pub arrangement: Arrangement,
    pub out: Ptr<u16>,
    pub rows: u32,
    pub width: u32,
    pub eps: f32,
    pub replaces_stream: u32,
}

impl AddNorm {
    /// Adds to a `[rows, width]` stream and does nothing else.
    pub fn new(residual: Ptr<f32>, update: Update, rows: usize, width: usize) -> Self {
        Self {
            residual,
            update,
            row_indices: Ptr::NULL,
            weight: Ptr::NULL,
            bias: Ptr::NULL,
            arrangement: Arrangement::NONE,
            out: Ptr::NULL,
            rows: rows as u32,
            width: width as u32,
            eps: 0.0,
            replaces_stream: 0,
        }
    }
}

impl Kernel for AddNorm {
    fn group(&self) -> KernelGroup {
        KernelGroup::Norm
    }

    fn program(&self) -> Program {
        Program::new::<Self>("add_norm", THREADS)
    }

    fn grid(&self) -> [u32; 3] {
        [self.rows, 1, 1]
    }

    unsafe fn reference(&self, numbers: NumberType) {
        let width = self.width as usize;
        // SAFETY: as the caller promises.
        unsafe {
            let indices = self.row_indices.optional_slice(self.rows as usize);
            let bias = self.bias.optional_slice(width);
            for row in 0..self.rows as usize {
                let index = indices.map_or(row, |indices| indices[row] as usize);
                let hidden = self.residual.row(index, width);
                self.update.add_to(numbers, index, hidden);
                if self.out.is_null() {
                    continue;
                }

                let mut values: Vec<f64> = hidden.iter().copied().map(f64::from).collect();
                if bias.is_some() {
                    let mean = values.iter().sum::<f64>() / width as f64;
                    for value in &mut values {
                        *value -= mean;
                    }
                }
                rms_norm(&mut values, self.weight.optional_slice(width), self.eps);
                for (value, &bias) in values.iter_mut().zip(bias.unwrap_or_default()) {
                    *value += f64::from(bias);
                }
                if self.replaces_stream != 0 {
                    for (stream, &value) in hidden.iter_mut().zip(&values) {
                        *stream = value as f32;
                    }
                }
                self.arrangement
                    .store(numbers, values, self.out.row(row, width));
            }
        }
    }
}
