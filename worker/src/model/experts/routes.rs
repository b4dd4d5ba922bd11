//! Routing on the host: which experts each token takes, and those choices sorted by expert.

use plimsoll_kernels::ops::choose_experts;
use tch::{Device, Kind, Tensor};

use super::Router;
use crate::{Result, backend::ExpertRows};

/// One of a token's choices.
#[derive(Debug, Clone, Copy)]
pub struct Route {
    pub token: usize,
    pub expert: usize,
    pub weight: f32,
}

/// Some routes, each of which has a routed row. The rows are sorted by expert.
pub struct SortedRoutes {
    /// The routed row of each route, in the order in which they were given.
    pub routed_rows: Vec<i64>,
    /// The token and the weight of each routed row.
    pub tokens: Vec<i64>,
    weights: Vec<f32>,
    pub groups: Vec<ExpertRows>,
}

impl Router {
    /// The `top_k` routes of each token in turn.
    pub fn choose(&self, logits: &Tensor) -> Result<Vec<Route>> {
        let logits_each = logits.size2()?.1 as usize;
        let scales = self.per_expert_scale.as_ref().map(download).transpose()?;
        let mut routes = Vec::new();
        for (token, own) in download(logits)?.chunks(logits_each).enumerate() {
            let chosen = choose_experts(&own[..self.num_experts], self.top_k, self.norm_topk_prob);
            routes.extend(chosen.into_iter().map(|(expert, share)| {
                Route {
                    token,
                    expert,
                    weight: scales
                        .as_ref()
                        .map_or(share, |scales| share * scales[expert]),
                }
            }));
        }
        Ok(routes)
    }
}

impl SortedRoutes {
    pub fn new(routes: &[Route]) -> Self {
        let mut sorted = Self {
            routed_rows: vec![0; routes.len()],
            tokens: Vec::new(),
            weights: Vec::new(),
            groups: Vec::new(),
        };
        let mut order: Vec<usize> = (0..routes.len()).collect();
        order.sort_by_key(|&index| routes[index].expert);
        for (row, index) in order.into_iter().enumerate() {
            let Route {
                token,
                expert,
                weight,
            } = routes[index];
            sorted.routed_rows[index] = row as i64;
            sorted.tokens.push(token as i64);
            sorted.weights.push(weight);
            match sorted.groups.last_mut() {
                Some(group) if group.expert == expert => group.rows.end += 1,
                _ => sorted.groups.push(ExpertRows {
                    expert,
                    rows: row..row + 1,
                }),
            }
        }
        sorted
    }

    /// Makes each routed row with `compute`, and adds it with its weight to its token's row of
    /// `sum`, which is in f32.
    ///
    /// An upload waits for a GPU, so the indices go there first. Nothing then keeps the host while
    /// the GPU computes.
    pub fn add_to(&self, sum: &Tensor, compute: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        let tokens = Tensor::f_from_slice(&self.tokens)?.f_to_device(sum.device())?;
        let weights = Tensor::f_from_slice(&self.weights)?.f_to_device(sum.device())?;
        let weighted = compute()?
            .f_to_kind(Kind::Float)?
            .f_mul_(&weights.f_view([-1, 1])?)?;
        if sum.device() == Device::Cpu {
            return Ok(sum
                .shallow_clone()
                .f_index_add_(0, &tokens, &weighted)
                .map(drop)?);
        }
        // A GPU would add a token's rows in any order. One expert has each token only once.
        for ExpertRows { rows, .. } in &self.groups {
            let own = |all: &Tensor| all.f_narrow(0, rows.start as i64, rows.len() as i64);
            let own_tokens = own(&tokens)?;
            let added = sum
                .f_index_select(0, &own_tokens)?
                .f_add_(&own(&weighted)?)?;
            let _ = sum.shallow_clone().f_index_copy_(0, &own_tokens, &added)?;
        }
        Ok(())
    }
}

fn download(tensor: &Tensor) -> Result<Vec<f32>> {
    let on_host = tensor.f_to_device(Device::Cpu)?.f_to_kind(Kind::Float)?;
    Ok(on_host.f_view(-1)?.try_into()?)
}
