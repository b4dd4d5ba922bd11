//! The gated delta net: a convolution, the delta rule in one of two forms, and a gated norm.

mod conv;
mod norm;
mod rule;

use plimsoll_model::config::DeltaHeads;

pub use self::{
    conv::DeltaConv,
    norm::DeltaNorm,
    rule::{DeltaChunked, DeltaRecurrent},
};
use crate::{
    Program, Ptr,
    step::{KvLayer, Run},
};

/// What all of a layer's kernels are given. `cuda/delta_net.cuh` explains the fields.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct DeltaNet {
    pub projected: Ptr<u16>,
    pub convolved: Ptr<u16>,
    pub a_log: Ptr<f32>,
    pub dt_bias: Ptr<f32>,
    pub runs: Ptr<Run>,
    pub page_lists: Ptr<u32>,
    pub cache: KvLayer,
    pub first_page: u32,
    pub rows_per_page: u32,
    pub tokens: u32,
    pub run_count: u32,
    pub key_heads: u32,
    pub value_heads: u32,
    /// Both head sizes must be multiples of 16.
    pub key_dim: u32,
    pub value_dim: u32,
    pub is_tiled: u32,
}

impl DeltaNet {
    fn program<Args>(&self, name: &'static str, threads: u32) -> Program {
        Program::new::<Args>(name, threads).define("KEY_DIM", self.key_dim)
    }

    /// The number of taps is left out, because only the convolution knows it.
    fn heads(&self) -> DeltaHeads {
        DeltaHeads {
            key: self.key_heads as usize,
            value: self.value_heads as usize,
            key_dim: self.key_dim as usize,
            value_dim: self.value_dim as usize,
            taps: 1,
            is_tiled: self.is_tiled != 0,
        }
    }

    /// # Safety
    /// As for [`Kernel::reference`](crate::Kernel::reference), and the list must have that row.
    unsafe fn state_row<'a>(&self, list: u32, row: usize) -> &'a mut [f32] {
        let rows_per_page = self.rows_per_page as usize;
        let entry = (list + self.first_page) as usize + row / rows_per_page;
        // SAFETY: as the caller promises.
        unsafe {
            let page = self.cache.page(self.page_lists.read(entry));
            page.cast().row(row % rows_per_page, self.key_dim as usize)
        }
    }
}
