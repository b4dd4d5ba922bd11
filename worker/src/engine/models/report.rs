//! What a worker tells schedulers about all its models.

use crate::{device::Usage, engine::Report};

/// A worker's state between two steps.
#[derive(Debug, Clone)]
pub struct WorkerReport {
    pub serial: u64,
    pub models: Vec<ModelReport>,
    /// What all the models use together.
    pub usage: Usage,
}

#[derive(Debug, Clone)]
pub struct ModelReport {
    pub engine: Report,
    pub state: Residence,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Residence {
    Loaded,
    Loading,
    /// The model has sequences, and other models are in its way.
    Waiting,
    Unloaded,
    /// The last load failed for this reason. The next sequence tries again.
    Failed(String),
}

impl Residence {
    /// The state's name in the status.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Loaded => "loaded",
            Self::Loading => "loading",
            Self::Waiting => "waiting",
            Self::Unloaded => "unloaded",
            Self::Failed(_) => "failed",
        }
    }
}

impl WorkerReport {
    /// Whether a scheduler would admit the same requests by either report.
    pub(super) fn has_headroom_of(&self, other: &Self) -> bool {
        let mut pairs = self.models.iter().zip(&other.models);
        pairs.all(|(own, other)| {
            own.engine.headroom() == other.engine.headroom() && own.state == other.state
        })
    }
}
