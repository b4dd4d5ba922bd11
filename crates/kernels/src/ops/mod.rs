//! One struct for each kernel: its arguments, its grid and its reference implementation. The file
//! of the same name in `cuda/` explains the arguments.

mod activate;
mod add_norm;
mod attention;
mod combine;
mod delta_net;
mod dequantize;
mod embed;
mod matmul;
mod rope_store;
mod route;
mod sample;
mod store_quantized;
mod sum_experts;

pub use self::{
    activate::{Activate, Formula},
    add_norm::{AddNorm, Update},
    attention::Attention,
    combine::Combine,
    delta_net::{DeltaChunked, DeltaConv, DeltaNet, DeltaNorm, DeltaRecurrent},
    dequantize::Dequantize,
    embed::{Embed, TableIndex},
    matmul::{ExpertMatmul, Matmul},
    rope_store::RopeStore,
    route::{Route, SortRoutes, choose_experts},
    sample::Sample,
    store_quantized::StoreQuantized,
    sum_experts::SumExperts,
};

const WARP_SIZE: u32 = 32;
/// The threads of a kernel that gives each thread two columns of a row.
const PAIR_THREADS: u32 = 128;

fn pair_grid(rows: u32, width: u32) -> [u32; 3] {
    [rows, width.div_ceil(2 * PAIR_THREADS), 1]
}
