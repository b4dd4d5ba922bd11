//! A step through experts of which some are on the host. The GPU's experts are launched first, and
//! run while the CPU computes its own.
//!
//! `plimsoll_plan` counts the tensors that are made here, so a change here may need one there.

use plimsoll_plan::{HOST_STEP_TOKENS, LEAST_STREAMED_ROWS};
use tch::{Device, Kind, Tensor};

use super::{ExpertSet, MixtureInput, Route, RoutedExperts, Router, SortedRoutes, routed::has};
use crate::{
    Error, Result,
    backend::{Libtorch, Rowwise},
    model::ops::Ops,
};

/// The weighted sum of each token's routed experts, in f32 on the device of the input.
pub fn sum(
    router: &Router,
    experts: &RoutedExperts,
    input: MixtureInput,
    ops: &dyn Ops,
) -> Result<Tensor> {
    let x = input.x;
    let Some(on_host) = &experts.on_host else {
        return Err(Error::Torch("a layer's experts are not loaded".to_owned()));
    };
    let routes = router.choose(input.router_logits)?;
    let mut rows = vec![0; router.num_experts];
    for route in &routes {
        rows[route.expert] += 1;
    }
    experts.usage.borrow_mut().note_step(&rows);

    let (resident, mut offloaded): (Vec<Route>, Vec<Route>) = routes
        .into_iter()
        .partition(|route| has(&experts.on_device, route.expert));
    offloaded.sort_by_key(|route| route.expert);
    let is_streamed = |route: &Route| {
        x.device() != Device::Cpu
            && rows[route.expert] >= LEAST_STREAMED_ROWS
            && on_host.streamed(route.expert).is_some()
    };
    let (streamed, for_cpu): (Vec<Route>, Vec<Route>) =
        offloaded.into_iter().partition(is_streamed);

    // A download waits for the GPU, so it comes before the GPU is given its work.
    let x_on_host = if for_cpu.is_empty() {
        None
    } else {
        Some(on_host.layout.receive(x)?)
    };
    let mut sum = match &experts.on_device {
        Some(on_device) if !resident.is_empty() => {
            ops.sum_routes(router, on_device, x, &resident)?
        }
        _ => zeros_like(x)?,
    };
    if let Some(x) = x_on_host {
        let of_cpu = sum_on_cpu(on_host, &x, &for_cpu, HOST_STEP_TOKENS * router.top_k)?;
        sum = sum.f_add_(&of_cpu.f_to_device(sum.device())?)?;
    }
    add_streamed(&sum, on_host, x, &streamed)?;
    Ok(sum)
}

/// The rows of `x` as zeros in f32.
pub fn zeros_like(x: &Tensor) -> Result<Tensor> {
    Ok(Tensor::f_zeros(x.size(), (Kind::Float, x.device()))?)
}

fn sum_on_cpu(
    experts: &ExpertSet,
    x: &Tensor,
    routes: &[Route],
    max_rows: usize,
) -> Result<Tensor> {
    let sum = zeros_like(x)?;
    for piece in routes.chunks(max_rows) {
        let sorted = SortedRoutes::new(piece);
        sorted.add_to(&sum, || experts.forward(x, &sorted))?;
    }
    Ok(sum)
}

/// `routes` are in the order of their experts.
fn add_streamed(sum: &Tensor, experts: &ExpertSet, x: &Tensor, routes: &[Route]) -> Result<()> {
    for own in routes.chunk_by(|one, next| one.expert == next.expert) {
        if let Some(mlp) = experts.streamed(own[0].expert) {
            let sorted = SortedRoutes::new(own);
            sorted.add_to(sum, || mlp.forward(&Libtorch.gather(x, &sorted.tokens)?))?;
        }
    }
    Ok(())
}
