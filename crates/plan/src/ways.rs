//! What would make a model fit, and the refusal of one that does not.

use std::fmt;

use plimsoll_model::{Dtype, format::Quantize};
use plimsoll_units::{Bytes, Tokens};

use crate::{
    DeviceMemory, MemoryPlan, Placement, Planner, Target, options::KvCacheDtype,
    target::longest_context_in,
};

/// A change of flags with which a model fits.
#[derive(Debug)]
pub struct Way {
    pub flags: String,
    pub plan: MemoryPlan,
}

/// Even the leanest plan needs more than there is.
#[derive(Debug, thiserror::Error)]
pub struct DoesNotFit {
    pub leanest: MemoryPlan,
    pub ways: Vec<Way>,
}

impl Planner<'_> {
    /// The changes that would each make the model fit, or give it a longer context on this device.
    pub fn ways(&self) -> Vec<Way> {
        let whole = self.whole();
        let context_now = MemoryPlan::fitting(self, &whole).map(|plan| plan.max_context);
        let way = |flags: &str, planner: &Planner, placement: &Placement| {
            let plan = MemoryPlan::fitting(planner, placement)?;
            let is_better = Some(plan.max_context) > context_now;
            is_better.then(|| Way {
                flags: flags.to_owned(),
                plan,
            })
        };

        let mut ways = Vec::new();
        if context_now.is_none()
            && let Some((flags, target)) = self.shorter_context()
        {
            let planner = Planner {
                target: &target,
                ..*self
            };
            ways.extend(way(&flags, &planner, &whole));
        }
        if self.target.dtype == Dtype::F32 {
            let target = Target {
                dtype: Dtype::F16,
                ..self.target.clone()
            };
            let planner = Planner {
                target: &target,
                ..*self
            };
            ways.extend(way("--dtype f16", &planner, &whole));
        }
        if self.model.cache_bits().is_none()
            && context_now.is_some()
            && let Ok(model) = KvCacheDtype::Int8.apply_to(self.model)
            && self.target.check_kv_cache(&model).is_ok()
        {
            let planner = Planner {
                model: &model,
                ..*self
            };
            ways.extend(way("--kv-cache-dtype int8", &planner, &whole));
        }
        for choice in [Quantize::Int8, Quantize::Int4] {
            if let Ok(model) = self.model.quantized(Some(choice)) {
                let planner = Planner {
                    model: &model,
                    ..*self
                };
                ways.extend(way(&format!("--quantize {choice}"), &planner, &whole));
            }
        }
        ways.extend(way("--offload auto", self, &self.place_with_offload()));

        let quantizing_suffices = ways.iter().any(|way| way.flags.starts_with("--quantize"));
        if !quantizing_suffices
            && let Ok(model) = self.model.quantized(Some(Quantize::Int4))
            && model != *self.model
        {
            let planner = Planner {
                model: &model,
                ..*self
            };
            let placement = planner.place_with_offload();
            ways.extend(way("--quantize int4 --offload auto", &planner, &placement));
        }
        ways
    }

    /// The target with the longest context and KV cache that fit, and the flags that ask for it.
    fn shorter_context(&self) -> Option<(String, Target)> {
        if self.model.is_encoder() {
            return self.shorter_inputs();
        }
        let target = self.target;
        let leanest = MemoryPlan::leanest(self, &self.whole());
        let largest_cache = leanest.largest_possible_cache();
        if largest_cache == Tokens(0) {
            return None;
        }
        let longest = match target.kv_cache {
            Some(_) => longest_context_in(largest_cache, self.model),
            None => leanest.longest_possible(),
        };
        let allowed = longest.min(self.model.max_positions);
        let context = target.context.unwrap_or(allowed).min(allowed);

        let mut flags = Vec::new();
        if target.kv_cache.is_some() {
            flags.push(format!("--kv-cache-tokens {}", largest_cache.0));
        }
        if target.context.is_some() || target.kv_cache.is_none() {
            flags.push(format!("--context {}", context.0));
        }
        let shorter = Target {
            kv_cache: target.kv_cache.map(|_| largest_cache),
            context: Some(context),
            ..target.clone()
        };
        Some((flags.join(" "), shorter))
    }

    /// An encoder's workspace grows with its context too, so the context is halved until it fits.
    fn shorter_inputs(&self) -> Option<(String, Target)> {
        let mut context = self.target.wanted_context(self.model) / 2;
        while context > Tokens(1) {
            let target = Target {
                context: Some(context),
                ..self.target.clone()
            };
            let planner = Planner {
                target: &target,
                ..*self
            };
            if MemoryPlan::fitting(&planner, &self.whole()).is_some() {
                return Some((format!("--context {}", context.0), target));
            }
            context = context / 2;
        }
        None
    }
}

impl DoesNotFit {
    /// Each way's flags, and then the memory that is missing.
    pub fn remedies(&self) -> Vec<String> {
        let Self { leanest, ways } = self;
        let mut remedies: Vec<_> = ways.iter().map(|way| way.flags.clone()).collect();
        let on_device = leanest.missing();
        if on_device > Bytes(0) {
            remedies.push(format!("{} more memory", on_device.rounded_up()));
        }
        let on_host = leanest
            .host_needed()
            .saturating_sub(leanest.host_available());
        if on_host > Bytes(0) {
            let what = if leanest.has_host_flag {
                "--host-memory"
            } else {
                "host memory"
            };
            remedies.push(format!("{} more {what}", on_host.rounded_up()));
        }
        remedies
    }
}

impl fmt::Display for DoesNotFit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let leanest = &self.leanest;
        let DeviceMemory {
            limit, available, ..
        } = leanest.memory;
        let context = leanest.max_context;
        let host = leanest.host_available();
        if let Some(offloaded) = &leanest.host
            && leanest.host_needed() > host
        {
            let kept = match offloaded.layers {
                0 => "the per-layer embeddings".to_owned(),
                layers => format!("the {layers} layers that do not fit the card"),
            };
            let needed = leanest.host_needed().rounded_up();
            write!(f, "{kept} need {needed} of host memory ")?;
            write!(
                f,
                "with a context of {context}, but only {host} is available"
            )?;
        } else if leanest.on_gpu && leanest.total() <= limit && available < limit {
            let needed = leanest.total().rounded_up();
            write!(
                f,
                "other processes leave only {available} of the card's {limit}, and the model needs \
                 {needed} with a context of {context} ({leanest})"
            )?;
        } else {
            let needed = leanest.total().rounded_up();
            write!(
                f,
                "the model needs {needed} with a context of {context} ({leanest}), but "
            )?;
            if available < limit {
                write!(f, "only {available} of {limit} is available")?;
            } else {
                write!(f, "the limit is {limit}")?;
            }
        }
        write!(
            f,
            "; it would fit with {}",
            self.remedies().join(", or with ")
        )
    }
}
