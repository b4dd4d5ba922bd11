//! The one owner of [`Admission`]: feeds it events, and wakes the requests that it decides on.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use plimsoll_plan::units::Tokens;
use plimsoll_proto::Failure;
use tokio::sync::mpsc;

use crate::admission::{Admission, Placement, Refusal, RequestId};

type Decision = Result<Placement, Refusal>;

pub struct Gate(Mutex<State>);

struct State {
    admission: Admission,
    tickets: HashMap<RequestId, mpsc::Sender<Decision>>,
}

impl Gate {
    pub fn new(max_queue: usize) -> Self {
        Self(Mutex::new(State {
            admission: Admission::new(max_queue, rand::random()),
            tickets: HashMap::new(),
        }))
    }

    pub fn read<T>(&self, look: impl FnOnce(&Admission) -> T) -> T {
        look(&self.lock().admission)
    }

    pub fn update(&self, change: impl FnOnce(&mut Admission)) {
        let mut state = self.lock();
        change(&mut state.admission);
        state.announce();
    }

    /// Queues a request.
    pub fn enter(self: &Arc<Self>, prompt: Tokens) -> Result<Ticket, Failure> {
        let mut state = self.lock();
        let request = state.admission.enqueue(prompt)?;
        let (sender, decisions) = mpsc::channel(1);
        state.tickets.insert(request, sender);
        state.announce();
        Ok(Ticket { gate: Arc::clone(self), request, decisions })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn announce(&mut self) {
        for (request, decision) in self.admission.decide() {
            // There is room: a request is decided again only after it has read the last decision.
            let _ = self.tickets.get(&request).map(|ticket| ticket.try_send(decision));
        }
    }
}

/// A request's place in the queue, and later its lease. Dropping it gives up either.
pub struct Ticket {
    gate: Arc<Gate>,
    request: RequestId,
    decisions: mpsc::Receiver<Decision>,
}

impl Ticket {
    pub async fn placed(&mut self) -> Result<Placement, Failure> {
        Ok(self.decisions.recv().await.unwrap_or(Err(Refusal::NoWorker))?)
    }

    /// Goes back to the queue, because the worker did not take the request.
    pub fn requeue(&mut self) {
        self.gate.update(|admission| admission.declined(self.request));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.gate.lock();
        state.tickets.remove(&self.request);
        state.admission.ended(self.request);
        state.announce();
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NoWorker => Self::NoWorker,
            Refusal::QueueFull { max_queue } => Self::QueueFull { max_queue },
            Refusal::TooLong { prompt, max_context } => Self::ContextLengthExceeded {
                prompt_tokens: prompt.0,
                counted: true,
                max_context_tokens: max_context.0,
            },
        }
    }
}
