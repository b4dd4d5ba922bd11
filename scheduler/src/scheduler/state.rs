//! The parts of a scheduler, which all requests share.

use std::{sync::Arc, time::Duration};

use plimsoll_units::Bytes;
use tokio_util::task::TaskTracker;

use crate::{
    access::Access,
    fleet::Fleet,
    gate::Gate,
    in_flight::InFlight,
    request::{BlockingThreads, ChatOptions, GrammarValidator},
    stream::StreamLimits,
};

pub struct Scheduler {
    pub fleet: Arc<Fleet>,
    pub access: Access,
    pub threads: BlockingThreads,
    /// The host memory for requests and their answers.
    pub in_flight: InFlight,
    /// Counts each request for the workers until its last event has been read.
    pub unfinished: TaskTracker,
    pub stream_limits: StreamLimits,
    pub(super) grammar_validator: GrammarValidator,
    pub(super) gate: Arc<Gate>,
}

impl Scheduler {
    /// A worker that sends no report for `worker_timeout` is taken to be lost.
    pub fn new(
        access: Access,
        stream_limits: StreamLimits,
        max_queue: usize,
        max_bytes_in_flight: Bytes,
        worker_timeout: Duration,
        chat_options: ChatOptions,
    ) -> Self {
        let gate = Gate::open(max_queue, stream_limits.stall_timeout);
        let in_flight = InFlight::new(max_bytes_in_flight);
        let max_request_memory = in_flight.max_for_request();
        let fleet = Fleet::new(
            Arc::clone(&gate),
            worker_timeout,
            max_request_memory,
            chat_options,
        );
        Self {
            fleet: Arc::new(fleet),
            access,
            threads: BlockingThreads::new(max_queue),
            in_flight,
            unfinished: TaskTracker::new(),
            stream_limits,
            grammar_validator: GrammarValidator::new(),
            gate,
        }
    }
}
