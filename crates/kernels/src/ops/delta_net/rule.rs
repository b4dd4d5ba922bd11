//! The gated delta rule. Its two kernels compute the same, and each takes the runs that suit it.

use super::DeltaNet;
use crate::{
    Kernel, KernelGroup, NumberType, Program,
    numbers::{dot, sigmoid},
    ops::WARP_SIZE,
    sizes::{DELTA_CHUNK, MAX_RECURRENT_TOKENS},
    step::{NONE, Run},
};

const RECURRENT_WARPS: u32 = 8;
const RECURRENT_WARP_ROWS: u32 = 4;

#[repr(C)]
pub struct DeltaRecurrent(pub DeltaNet);

impl Kernel for DeltaRecurrent {
    fn group(&self) -> KernelGroup {
        KernelGroup::Attention
    }

    fn program(&self) -> Program {
        self.0
            .program::<Self>("delta_recurrent", RECURRENT_WARPS * WARP_SIZE)
    }

    fn grid(&self) -> [u32; 3] {
        let state_rows = self.0.value_heads * self.0.value_dim;
        let blocks = state_rows.div_ceil(RECURRENT_WARPS * RECURRENT_WARP_ROWS);
        [self.0.run_count, blocks, 1]
    }

    unsafe fn reference(&self, numbers: NumberType) {
        let takes = |tokens| (1..=MAX_RECURRENT_TOKENS).contains(&tokens);
        // SAFETY: as the caller promises.
        unsafe { self.0.apply_rule(numbers, takes) }
    }
}

#[repr(C)]
pub struct DeltaChunked(pub DeltaNet);

impl Kernel for DeltaChunked {
    fn group(&self) -> KernelGroup {
        KernelGroup::Attention
    }

    fn program(&self) -> Program {
        self.0.program::<Self>("delta_chunked", WARP_SIZE)
    }

    fn grid(&self) -> [u32; 3] {
        let Self(net) = self;
        [
            net.run_count,
            net.value_heads,
            net.value_dim / DELTA_CHUNK as u32,
        ]
    }

    unsafe fn reference(&self, numbers: NumberType) {
        // SAFETY: as the caller promises.
        unsafe {
            self.0
                .apply_rule(numbers, |tokens| tokens > MAX_RECURRENT_TOKENS)
        }
    }
}

impl DeltaNet {
    /// Applies the rule token by token, to the runs whose number of tokens the kernel `takes`.
    unsafe fn apply_rule(&self, numbers: NumberType, takes: impl Fn(usize) -> bool) {
        // SAFETY: as the caller of `reference` promises.
        unsafe {
            let runs = self.runs.slice(self.run_count as usize);
            for run in runs.iter().filter(|run| takes(run.rows as usize)) {
                for head in 0..self.value_heads as usize {
                    self.advance_head(numbers, run, head);
                }
            }
        }
    }

    unsafe fn advance_head(&self, numbers: NumberType, run: &Run, head: usize) {
        let heads = self.heads();
        let state_rows = head * heads.value_dim..(head + 1) * heads.value_dim;
        let first_query = heads.key_head(head) * heads.key_dim;
        // SAFETY: as the caller of `reference` promises.
        unsafe {
            let stored = |row| match run.source {
                NONE => vec![0.0; heads.key_dim],
                list => self
                    .state_row(list, row)
                    .iter()
                    .map(|&x| x.into())
                    .collect(),
            };
            let mut state: Vec<Vec<f64>> = state_rows.clone().map(stored).collect();

            for row in run.row_range() {
                let projected = self.projected.row(row, heads.projected_width());
                let gates = numbers.load(&projected[heads.first_beta()..]);
                let beta = sigmoid(gates[head]);
                let time_step = gates[heads.value + head] + f64::from(self.dt_bias.read(head));
                let rate = f64::from(self.a_log.read(head)).exp();
                let decay = (-rate * time_step.exp().ln_1p()).exp();

                let convolved = self.convolved.row(row, heads.conv_width());
                let key_head = |first: usize| numbers.load(&convolved[first..][..heads.key_dim]);
                let query = key_head(first_query);
                let key = key_head(heads.key_width() + first_query);
                let slot = &mut convolved[2 * heads.key_width()..][state_rows.clone()];
                let mut values = numbers.load(slot);
                for (value, state_row) in values.iter_mut().zip(&mut state) {
                    let correction = beta * (*value - decay * dot(state_row, &key));
                    for (held, key) in state_row.iter_mut().zip(&key) {
                        *held = decay * *held + correction * key;
                    }
                    *value = dot(state_row, &query);
                }
                numbers.store(&values, slot);
            }

            for (row, held) in state_rows.zip(state) {
                for (stored, held) in self.state_row(run.target, row).iter_mut().zip(held) {
                    *stored = held as f32;
                }
            }
        }
    }
}
