//! The kernels of attention and of the gated delta net.

use plimsoll_kernels::{
    Ptr,
    ops::{
        Attention, Combine, DeltaChunked, DeltaConv, DeltaNet, DeltaNorm, DeltaRecurrent,
        RopeStore, StoreQuantized,
    },
    sizes::MAX_RECURRENT_TOKENS,
    step::{KvLayer, Row},
};
use plimsoll_model::config::DeltaHeads;
use plimsoll_plan::CacheSlot;
use tch::Tensor;

use super::{Fused, KernelStep, weight_or_null};
use crate::{
    Result,
    backend::cuda::{address_of, address_or_null},
    memory::Slabs,
    model::{
        mixers::{GatedDeltaNet, SelfAttention},
        ops::Input,
    },
};

impl Fused<'_> {
    pub(super) fn self_attention(
        &self,
        attention: &SelfAttention,
        slabs: &Slabs,
        slot: CacheSlot,
        qkv: &Tensor,
    ) -> Result<Input> {
        let KernelStep {
            workspace, shape, ..
        } = self.step;
        let heads = attention.heads;
        let cache = slabs.layer(slot, self.slab_table(slabs)?);
        let rows = self.rows(slot.group)?;
        self.rotate_and_store(attention, qkv, rows, cache)?;

        let width = heads.query_width();
        let window = heads.window.unwrap_or(0).min(u32::MAX as usize);
        let attend = Attention {
            qkv: address_of(qkv),
            tasks: shape.tasks_in(self.packet()?, slot.group),
            block_tables: shape.page_lists_in(self.packet()?),
            cache,
            sinks: address_or_null(attention.sinks.as_ref()),
            out: workspace.attended.array(shape.tokens * width)?,
            partials: workspace.partials.array(shape.splits * width)?,
            log_sums: workspace.log_sums.array(shape.splits * heads.query)?,
            scale: heads.scale,
            soft_cap: heads.soft_cap.unwrap_or(0.0),
            window: window as u32,
            task_count: shape.tasks as u32,
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            row_heads: heads.projected() as u32,
            head_dim: heads.dim as u32,
            cache_bits: heads.cache_bits.map_or(0, |bits| bits as u32),
        };
        let (input, arrangement) = self.input_for(Some(&attention.o_proj), shape.tokens, width)?;
        let combine = Combine {
            rows,
            attended: attend.out,
            partials: attend.partials,
            log_sums: attend.log_sums,
            sinks: attend.sinks,
            gates: if heads.has_gates {
                attend.qkv.at(heads.qkv_width() - width)
            } else {
                Ptr::NULL
            },
            arrangement,
            out: address_of(&input.rows),
            tokens: shape.tokens as u32,
            query_heads: attend.query_heads,
            head_dim: attend.head_dim,
            gate_stride: heads.qkv_width() as u32,
        };
        self.launch(attend)?;
        self.launch(combine)?;
        Ok(input)
    }

    fn rotate_and_store(
        &self,
        attention: &SelfAttention,
        qkv: &Tensor,
        rows: Ptr<Row>,
        cache: KvLayer,
    ) -> Result<()> {
        let heads = attention.heads;
        let rotary = attention.rope.map(|index| &self.rotaries[index]);
        let query_scaling = rotary.and_then(|rotary| rotary.query_scaling);
        let rope = RopeStore {
            qkv: address_of(qkv),
            rows,
            cache,
            query_norm: weight_or_null(attention.q_norm.as_ref()),
            key_norm: weight_or_null(attention.k_norm.as_ref()),
            value_norm: weight_or_null(attention.v_norm.as_ref()),
            frequencies: address_or_null(rotary.map(|rotary| &rotary.frequencies)),
            pairs: rotary.map_or(0, |rotary| rotary.pairs as u32),
            amplitude: rotary.map_or(1.0, |rotary| rotary.amplitude),
            eps: attention
                .q_norm
                .as_ref()
                .map_or(0.0, |norm| norm.eps as f32),
            query_beta: query_scaling.map_or(0.0, |scaling| scaling.beta),
            query_period: query_scaling.map_or(1, |scaling| scaling.period),
            tokens: self.step.shape.tokens as u32,
            query_heads: heads.query as u32,
            kv_heads: heads.own_kv() as u32,
            row_heads: heads.projected() as u32,
            head_dim: heads.dim as u32,
            cache_bits: heads.cache_bits.map_or(0, |bits| bits as u32),
        };
        let quantize = StoreQuantized::after(&rope);
        self.launch(rope)?;
        quantize.map_or(Ok(()), |kernel| self.launch(kernel))
    }

    pub(super) fn delta_net(
        &self,
        net: &GatedDeltaNet,
        slabs: &Slabs,
        slot: CacheSlot,
        projected: &Tensor,
    ) -> Result<Input> {
        let shape = self.step.shape;
        let heads = net.heads;
        let rows = self.rows(0)?;
        let operands = DeltaNet {
            projected: address_of(projected),
            convolved: self
                .step
                .workspace
                .attended
                .array(shape.tokens * heads.conv_width())?,
            a_log: address_of(&net.a_log),
            dt_bias: address_of(&net.dt_bias),
            runs: shape.runs_in(self.packet()?),
            page_lists: shape.page_lists_in(self.packet()?),
            cache: slabs.cell(slot.cell, self.slab_table(slabs)?),
            first_page: slot.first_state_page as u32,
            rows_per_page: slabs.state_layout.rows_per_page as u32,
            tokens: shape.tokens as u32,
            run_count: shape.runs as u32,
            key_heads: heads.key as u32,
            value_heads: heads.value as u32,
            key_dim: heads.key_dim as u32,
            value_dim: heads.value_dim as u32,
            is_tiled: heads.is_tiled.into(),
        };
        self.launch(DeltaConv {
            net: operands,
            rows,
            weights: address_of(&net.conv1d),
            taps: heads.taps as u32,
            eps: DeltaHeads::LENGTH_EPS,
        })?;
        self.launch(DeltaRecurrent(operands))?;
        if shape.longest_run > MAX_RECURRENT_TOKENS {
            self.launch(DeltaChunked(operands))?;
        }

        let (input, arrangement) =
            self.input_for(Some(&net.out_proj), shape.tokens, heads.value_width())?;
        self.launch(DeltaNorm {
            net: operands,
            rows,
            weight: address_of(&net.norm.weight),
            arrangement,
            out: address_of(&input.rows),
            eps: net.norm.eps as f32,
        })?;
        Ok(input)
    }

    fn slab_table(&self, slabs: &Slabs) -> Result<Ptr<Ptr<u16>>> {
        self.step
            .workspace
            .slab_table
            .array(slabs.addresses().len())
    }
}
