//! A sequence's tries on one worker after another, and the limits on them.
//!
//! A request may be what kills its workers, so its replays are capped. If a worker dies before a
//! request has produced a new token, the request may be the cause, and it is a suspect until it
//! produces one. It is also a suspect throughout its last replay. Suspects never share a worker,
//! and the loss of a suspect's worker counts against no other request. A request that kills workers
//! therefore fails alone.

use std::time::Duration;

use plimsoll_proto::{
    Failure,
    worker::v1::{self as proto, DeclineReason},
};
use plimsoll_units::Pages;
use tokio::time::{self, Instant};

use super::StreamLimits;
use crate::{
    admission::{Demand, Placement},
    gate::Ticket,
    metrics::RequestRecord,
};

/// The pause before a retry, when workers keep handing a sequence back without advancing it.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A retry waits up to this long for its worker's next report. The rest of a longer wait is time
/// in the queue, which does not count towards the stall timeout.
const REPORT_WAIT: Duration = Duration::from_millis(250);

/// Dropping this ends the sequence's ticket.
pub(super) struct Attempts<'a> {
    pub ticket: Ticket,
    limits: &'a StreamLimits,
    record: &'a RequestRecord,
    /// How many lost workers count against the sequence's replays.
    num_losses: u32,
    /// The sequence lost its last worker before it produced a token there, and has none since.
    lost_without_progress: bool,
    /// Since when workers have handed the sequence back for lack of memory, without advancing it.
    stalled_since: Option<Instant>,
}

impl<'a> Attempts<'a> {
    pub fn new(ticket: Ticket, limits: &'a StreamLimits, record: &'a RequestRecord) -> Self {
        Self {
            ticket,
            limits,
            record,
            num_losses: 0,
            lost_without_progress: false,
            stalled_since: None,
        }
    }

    pub fn is_suspect(&self) -> bool {
        let is_last_replay = self.num_losses > 0 && self.num_losses == self.limits.max_replays;
        self.lost_without_progress || is_last_replay
    }

    /// The fields of a call to a worker that say how the sequence was placed there.
    pub fn worker_request(
        &self,
        placement: Placement,
        deadline: Option<Instant>,
    ) -> proto::GenerateRequest {
        let time_left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let outranked = self.ticket.outranked_leases();
        proto::GenerateRequest {
            lease: placement.lease.0,
            insists: placement.force_admit,
            outranks: outranked.iter().map(|lease| lease.0).collect(),
            timeout: time_left.and_then(|left| left.try_into().ok()),
            ..Default::default()
        }
    }

    /// Ends any stall, because a worker has advanced the sequence.
    pub fn advanced(&mut self) {
        self.stalled_since = None;
    }

    pub fn generated(&mut self) {
        self.lost_without_progress = false;
        self.ticket.generated(self.is_suspect());
    }

    /// Keeps a wait for a worker out of the time of a stall.
    pub fn waited(&mut self, time: Duration) {
        if let Some(since) = &mut self.stalled_since {
            *since += time.saturating_sub(REPORT_WAIT);
        }
    }

    /// Puts the sequence back in the queue, with what its worker said of the pages that it needs.
    pub fn requeue_declined(&self, declined: proto::Declined, demand: Demand) {
        self.log_decline(declined.reason());
        let needed = match declined.reason() {
            DeclineReason::Unspecified => None,
            _ => Some(Pages(declined.needed_pages as usize)),
        };
        self.ticket.declined(demand, needed);
    }

    /// Returns `Ok` when the sequence may try again. It may not once workers have handed it back
    /// without advancing it for all of the stall timeout.
    pub async fn handed_back(
        &mut self,
        reason: DeclineReason,
        demand: Demand,
    ) -> Result<(), Failure> {
        self.log_decline(reason);
        match (reason, self.stalled_since) {
            // A drain says nothing about memory.
            (DeclineReason::Draining, _) => self.stalled_since = None,
            (_, None) => self.stalled_since = Some(Instant::now()),
            (_, Some(since)) if since.elapsed() >= self.limits.stall_timeout => {
                return Err(self.ticket.out_of_memory(demand));
            }
            (_, Some(_)) => time::sleep(RETRY_AFTER).await,
        }
        Ok(())
    }

    /// Returns `Ok` if the sequence may resume: the failure is the loss of its worker, and the
    /// sequence has a replay left.
    pub fn count_loss(&mut self, failure: Failure, made_progress: bool) -> Result<(), Failure> {
        if !matches!(failure, Failure::WorkerLost(_)) {
            return Err(failure);
        }
        self.lost_without_progress = !made_progress;
        if !self.ticket.excuse_loss() {
            self.num_losses += 1;
        }
        if self.num_losses > self.limits.max_replays {
            return Err(failure);
        }
        Ok(())
    }

    fn log_decline(&self, reason: DeclineReason) {
        let request_id = self.record.caller.request_id.as_str();
        tracing::debug!(request_id, ?reason, "a worker gave the request back");
    }
}
