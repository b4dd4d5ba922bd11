//! The worker's library, on the CPU and on the simulated GPU.
#![cfg(test)]

mod accuracy;
mod backends;
mod batcher;
mod card_step;
mod divided_experts;
mod elastic;
mod fallback;
mod families;
mod family_plans;
mod faults;
mod grammars;
mod host_cache;
mod host_plan;
mod hybrids;
mod lora;
mod max_gap;
mod moves;
mod offload;
mod packed;
mod plan;
mod pooling;
mod quantized_cache;
mod rig;
mod sampling;
mod sharing;
mod simulator;
mod split;
mod stand_in;
mod streaming;
mod threads;
mod turns;
mod vision;
mod windows;
