//! Who waits for a sequence, and what they are told.

use std::time::Instant;

use plimsoll_units::{Pages, Tokens};
use tokio::sync::mpsc;

use super::job::{Job, Progress};

/// A scheduler's booking for one sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lease(pub u64);

/// Why a worker does not take a sequence, or hands it back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeclineReason {
    /// The sequence would take `needed` spare pages, and there are fewer.
    NoPages {
        needed: Pages,
    },
    NoSequenceSlot,
    NoHostMemory,
    /// The device no longer has the memory to run the sequence, even alone.
    OutOfMemory,
    Draining,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Accepted,
    /// The scheduler has the sequence back.
    Declined(DeclineReason),
    /// This comes with the number of the job's tokens that came from the prefix cache.
    Progress(Progress, Tokens),
    DeadlineExceeded,
    /// The model's weights cannot be read, for this reason.
    CannotLoad(String),
}

/// Whoever waits for a sequence. Dropping the receiver of its events cancels the sequence.
pub struct Client {
    pub lease: Lease,
    deadline: Option<Instant>,
    /// The channel has room for every event of its job, so the step loop never waits for a reader.
    events: mpsc::Sender<Event>,
}

impl Client {
    pub fn new(
        job: &Job,
        lease: Lease,
        deadline: Option<Instant>,
    ) -> (Self, mpsc::Receiver<Event>) {
        let max_tokens = job.max_length.0 - job.tokens_before_logits();
        let (events, receiver) = mpsc::channel(max_tokens + 1);
        let client = Self {
            lease,
            deadline,
            events,
        };
        (client, receiver)
    }

    pub(super) fn tell(&self, event: Event) {
        // Sending fails only if the client has left, which the next turn of the loop notices.
        let _ = self.events.try_send(event);
    }

    pub(super) fn tell_progress(&self, progress: Progress, num_cached_tokens: Tokens) {
        self.tell(Event::Progress(progress, num_cached_tokens));
    }

    /// A client whose deadline has passed is told so.
    pub(super) fn still_waits(&self, now: Instant) -> bool {
        let late = self.deadline.is_some_and(|deadline| deadline <= now);
        if late {
            self.tell(Event::DeadlineExceeded);
        }
        !late && !self.events.is_closed()
    }
}
