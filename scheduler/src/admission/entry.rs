//! What admission knows of one request, from its arrival to its end.

use std::{cell::OnceCell, time::Duration};

use plimsoll_units::Pages;

use super::{
    Demand, ModelId, Placement, Prefixes, TenantId, TenantLimits, WorkerId, queue::QueuePosition,
    tenants::Tenants,
};

/// A worker's count of the pages for a request holds for this long. By then the worker may have the
/// request's prefix after all, so the request is offered again.
const TRUST_DECLINE_FOR: Duration = Duration::from_secs(1);

/// A new request.
#[derive(Debug, Clone)]
pub struct Arrival {
    pub model: ModelId,
    pub tenant: TenantId,
    pub limits: TenantLimits,
    /// Among the requests of one tenant, a lower number goes first.
    pub priority: i32,
    pub demand: Demand,
    pub prefixes: Prefixes,
    pub kind: ArrivalKind,
}

/// Which limits may refuse an arrival.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ArrivalKind {
    /// The rate limit and the limit on the queue both apply.
    First,
    /// A later prompt of a request whose first has been let in is not refused for its rate.
    LaterPrompt,
    /// The next input of a request takes the place in the queue that the last one has just left, so
    /// neither limit refuses it.
    NextInput,
}

/// Where a request is. It starts as `Queued`, and may end in any state.
///
/// ```text
/// Unschedulable <--> Queued <--> Running
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RequestState {
    /// The request waits for its turn, and for a worker with room.
    Queued,
    /// No worker could run the request even if it were idle. The request is out of the queue, where
    /// it would be in the way, until a worker joins or gains memory.
    Unschedulable,
    /// The request has a lease on a worker. It is queued again if it is declined, handed back or
    /// displaced, or if the worker is lost.
    Running,
}

#[derive(Debug, Clone)]
pub(super) struct RequestEntry {
    pub state: RequestState,
    pub tenant: TenantId,
    pub priority: i32,
    pub position: QueuePosition,
    /// The demand's tokens grow as the request runs.
    pub demand: Demand,
    pub prefixes: Prefixes,
    /// The tenant has been charged for the prompt, which happens at the first placement.
    pub prompt_charged: bool,
    pub history: WaitHistory,
}

impl RequestEntry {
    /// The demand of a waiting request, which is no lower than a worker has lately said it is.
    pub fn demand_at(&self, now: Duration) -> Demand {
        match self.history.last_decline {
            Some(decline) if now < decline.at + TRUST_DECLINE_FOR => Demand {
                min_pages: decline.needed,
                ..self.demand
            },
            _ => self.demand,
        }
    }

    /// Whether the tenant's rate limit lets the request start. One that has run before always may.
    pub fn is_within_rate(&self, tenants: &Tenants, now: Duration) -> bool {
        self.prompt_charged || tenants.has_tokens(self.tenant, now)
    }
}

/// What has happened to a request since it last began to wait.
#[derive(Debug, Clone, Default)]
pub(super) struct WaitHistory {
    /// When a scan of the queue first found no room for the request.
    pub blocked_since: OnceCell<Duration>,
    /// When the request last displaced others, and from which worker.
    pub last_displacement: Option<(Duration, WorkerId)>,
    /// The tenants that it displaced because they had more than their share.
    pub displaced_tenants: Vec<TenantId>,
    pub last_decline: Option<Decline>,
    /// The request was itself displaced, so it passes no other request.
    pub was_displaced: bool,
}

/// When a worker declined a request, and how many pages it wanted for it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Decline {
    pub at: Duration,
    pub needed: Pages,
}

/// A request's time on one worker.
#[derive(Debug, Clone, Copy)]
pub(super) struct RunningRequest {
    pub placement: Placement,
    /// When the request was placed, if it then passed an earlier one that could have run there.
    pub passed_at: Option<Duration>,
    /// The request has been told to leave its worker.
    pub is_displaced: bool,
    /// The worker was lost while it ran another request that is a suspect, so the loss does not
    /// count against this one.
    pub is_excused: bool,
}
