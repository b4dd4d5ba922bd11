//! Attention and the gated delta net, around what a backend does of them.

use plimsoll_plan::CacheSlot;
use tch::{Kind, Tensor};

use super::Stepwise;
use crate::{
    Result,
    backend::{AttentionInput, DeltaInput, attend_to_all},
    model::{
        mixers::{GatedDeltaNet, SelfAttention},
        parts::Norm,
    },
    threads::lend_to_libtorch,
};

impl Stepwise<'_> {
    pub(super) fn self_attention(
        &self,
        attention: &SelfAttention,
        slot: CacheSlot,
        qkv: &Tensor,
    ) -> Result<Tensor> {
        let heads = attention.heads;
        let query = heads.query as i64;
        let own_kv = heads.own_kv() as i64;
        let qkv = qkv.f_view([-1, heads.projected() as i64, heads.dim as i64])?;
        norm_heads(&attention.q_norm, &qkv, 0, query)?;
        norm_heads(&attention.k_norm, &qkv, query, own_kv)?;
        norm_heads(&attention.v_norm, &qkv, query + own_kv, own_kv)?;
        if let Some(rope) = attention.rope {
            let rotation = &self.sequences()?.rotations[rope];
            self.rowwise
                .rotate(&qkv, heads.query + heads.own_kv(), &rotation.angles)?;
            if let Some(scales) = &rotation.query_scales {
                let _ = qkv.f_narrow(1, 0, query)?.f_mul_(scales)?;
            }
        }

        let shape = [qkv.size3()?.0, query, heads.dim as i64];
        let mut attended = Tensor::f_empty(shape, (qkv.f_kind()?, qkv.device()))?;
        match &self.sequences {
            Some(sequences) => {
                let input = AttentionInput {
                    heads,
                    qkv: &qkv,
                    sinks: attention.sinks.as_ref(),
                    cache: &sequences.cache.layer(slot)?,
                };
                let batch = &sequences.batches[slot.group];
                sequences.backend.attend(&input, batch, &attended)?;
            }
            None => lend_to_libtorch(|| attend_to_all(heads, &qkv, &attended))?,
        }
        if heads.has_gates {
            let gates = qkv.f_narrow(1, query + 2 * own_kv, query)?;
            attended = attended.f_mul_(&gates.f_sigmoid()?)?;
        }
        Ok(attended.f_view([-1, heads.query_width() as i64])?)
    }

    pub(super) fn delta_net(
        &self,
        net: &GatedDeltaNet,
        slot: CacheSlot,
        projected: &Tensor,
    ) -> Result<Tensor> {
        let heads = net.heads;
        let sequences = self.sequences()?;
        let input = DeltaInput {
            heads,
            projected,
            conv1d: &net.conv1d,
            a_log: &net.a_log,
            dt_bias: &net.dt_bias,
            cache: &sequences.cache.tensors[slot.cell],
            layout: sequences.cache.state_layout,
            first_page: slot.first_state_page,
        };
        let core_attn_out = sequences.backend.delta_rule(&input, self.batch()?)?;

        let normed = net
            .norm
            .in_f32(&core_attn_out.f_view([-1, heads.value_dim as i64])?)?;
        let gates = projected.f_narrow(1, heads.conv_width() as i64, heads.value_width() as i64)?;
        let gated = normed.f_view_as(&core_attn_out)?.f_mul_(&gates.f_silu()?)?;
        Ok(gated.f_to_kind(projected.f_kind()?)?)
    }
}

/// Normalises some heads of `[tokens, heads, dim]` in place.
fn norm_heads(norm: &Option<Norm>, all_heads: &Tensor, first: i64, count: i64) -> Result<()> {
    if let Some(norm) = norm {
        let mut heads = all_heads.f_narrow(1, first, count)?;
        let normed = norm.in_f32(&heads.f_to_kind(Kind::Float)?)?;
        heads.f_copy_(&normed)?;
    }
    Ok(())
}
