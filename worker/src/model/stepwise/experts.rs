//! A mixture of experts on a backend. The host routes the tokens, and sorts them by expert.

use plimsoll_kernels::ops::choose_experts;
use tch::{Device, Kind, Tensor};

use crate::{
    Error, Result,
    backend::{ExpertMatrices, ExpertRows, Rowwise},
    model::feed_forward::{ExpertLinear, ExpertWeights, Experts, Router},
};

pub fn moe(
    rowwise: &dyn Rowwise,
    experts: &Experts,
    x: &Tensor,
    router_logits: &Tensor,
    shared_output: Option<&Tensor>,
) -> Result<Tensor> {
    let routes = Routes::new(&experts.router, router_logits)?;
    let routed = {
        let gathered = rowwise.gather(x, &routes.tokens)?;
        let gate_up = routes.multiply(&experts.gate_up_proj, &gathered)?;
        let activated = rowwise.activate(experts.activation, &gate_up)?;
        routes.multiply(&experts.down_proj, &activated)?
    };

    let top_k = experts.router.top_k;
    let mut sum = rowwise.weighted_sums(&routed, &routes.routed_rows, &routes.weights, top_k)?;
    if let Some(norm) = &experts.routed_norm {
        sum = norm.in_f32(&sum)?;
    }

    if let Some((shared, output)) = experts.shared.as_ref().zip(shared_output) {
        let mut output = output.f_to_kind(Kind::Float)?;
        if let Some(norm) = &shared.output_norm {
            output = norm.in_f32(&output)?;
        }
        if shared.is_gated {
            let logits = router_logits.f_narrow(1, experts.router.num_experts as i64, 1)?;
            output = output.f_mul_(&logits.f_to_kind(Kind::Float)?.f_sigmoid()?)?;
        }
        sum = sum.f_add_(&output)?;
    }
    Ok(sum.f_to_kind(x.f_kind()?)?)
}

/// Each token has `top_k` choices. Each choice has a routed row, and those are sorted by expert.
struct Routes {
    /// The weight and the routed row of each choice.
    weights: Vec<f32>,
    routed_rows: Vec<i64>,
    /// The token of each routed row.
    tokens: Vec<i64>,
    groups: Vec<ExpertRows>,
}

impl Routes {
    fn new(router: &Router, logits: &Tensor) -> Result<Self> {
        let logits_each = logits.size2()?.1 as usize;
        let scales = router.per_expert_scale.as_ref().map(download).transpose()?;
        let mut choices = Vec::new();
        for own in download(logits)?.chunks(logits_each) {
            choices.extend(choose_experts(
                &own[..router.num_experts],
                router.top_k,
                router.norm_topk_prob,
            ));
        }
        let weight_of = |&(expert, weight): &(usize, f32)| match &scales {
            Some(scales) => weight * scales[expert],
            None => weight,
        };
        let mut routes = Self {
            weights: choices.iter().map(weight_of).collect(),
            routed_rows: vec![0; choices.len()],
            tokens: Vec::new(),
            groups: Vec::new(),
        };

        let mut order: Vec<usize> = (0..choices.len()).collect();
        order.sort_by_key(|&choice| choices[choice].0);
        for (row, choice) in order.into_iter().enumerate() {
            let (expert, _) = choices[choice];
            routes.routed_rows[choice] = row as i64;
            routes.tokens.push((choice / router.top_k) as i64);
            match routes.groups.last_mut() {
                Some(group) if group.expert == expert => group.rows.end += 1,
                _ => routes.groups.push(ExpertRows {
                    expert,
                    rows: row..row + 1,
                }),
            }
        }
        Ok(routes)
    }

    fn multiply(&self, linear: &ExpertLinear, x: &Tensor) -> Result<Tensor> {
        let ExpertWeights::ForBackend(parts) = &linear.weights else {
            return Err(Error::Torch(
                "only the CUDA kernels can read these experts".to_owned(),
            ));
        };
        let biases = linear.biases.as_ref();
        let multiply = |part: &dyn ExpertMatrices| part.multiply(x, &self.groups, biases);
        match &parts[..] {
            [only] => multiply(&**only),
            several => {
                let outputs = several.iter().map(|part| multiply(&**part));
                Ok(Tensor::f_cat(&outputs.collect::<Result<Vec<_>>>()?, 1)?)
            }
        }
    }
}

fn download(tensor: &Tensor) -> Result<Vec<f32>> {
    let on_host = tensor.f_to_device(Device::Cpu)?.f_to_kind(Kind::Float)?;
    Ok(on_host.f_view(-1)?.try_into()?)
}
