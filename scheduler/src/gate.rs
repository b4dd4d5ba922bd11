//! The one owner of [`Admission`]: feeds it events, and wakes the requests that it decides on.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use plimsoll_proto::{Failure, Shortfall};
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};

use crate::admission::{Admission, Demand, Placement, Refusal, RequestId};

/// How often a waiting request looks at why it waits.
const STALL_CHECK: Duration = Duration::from_millis(100);

pub struct Gate(Mutex<State>);

struct State {
    admission: Admission,
    tickets: HashMap<RequestId, mpsc::Sender<Placement>>,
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
    pub fn enter(self: &Arc<Self>, demand: Demand) -> Result<Ticket, Failure> {
        let mut state = self.lock();
        let request = state.admission.enqueue(demand)?;
        Ok(self.issue(&mut state, request, demand))
    }

    fn issue(self: &Arc<Self>, state: &mut State, request: RequestId, demand: Demand) -> Ticket {
        let (sender, placements) = mpsc::channel(1);
        state.tickets.insert(request, sender);
        state.announce();
        Ticket { gate: Arc::clone(self), request, demand, placements }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn announce(&mut self) {
        for (request, placement) in self.admission.decide() {
            // There is room: a request is placed again only after it has read the last placement.
            let _ = self.tickets.get(&request).map(|ticket| ticket.try_send(placement));
        }
    }
}

/// A request's place in the queue, and later its lease. Dropping it gives up either.
pub struct Ticket {
    gate: Arc<Gate>,
    request: RequestId,
    demand: Demand,
    placements: mpsc::Receiver<Placement>,
}

impl Ticket {
    /// Waits for as long as other requests are in the way, but only for `stall_timeout` while
    /// no worker could run the request at all.
    pub async fn placed(&mut self, stall_timeout: Duration) -> Result<Placement, Failure> {
        let mut last_hopeful = Instant::now();
        loop {
            if let Ok(placement) = time::timeout(STALL_CHECK, self.placements.recv()).await {
                return placement.ok_or(Failure::NoWorker);
            }
            match self.gate.read(|admission| admission.obstacle(self.demand)) {
                None => last_hopeful = Instant::now(),
                Some(obstacle) if last_hopeful.elapsed() >= stall_timeout => return Err(obstacle.into()),
                Some(_) => {}
            }
        }
    }

    /// A ticket for another choice of the same request.
    pub fn fork(&self, choice: usize, demand: Demand) -> Self {
        let mut state = self.gate.lock();
        let request = state.admission.fork(self.request, choice, demand);
        self.gate.issue(&mut state, request, demand)
    }

    /// Goes back to the queue, because the worker did not take the request or handed it back.
    pub fn requeue(&mut self, demand: Demand) {
        self.demand = demand;
        self.gate.update(|admission| admission.declined(self.request, demand));
    }

    /// The failure of a request that workers keep handing back.
    pub fn out_of_memory(&self) -> Failure {
        self.gate.read(|admission| admission.shortfall(self.demand)).into()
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
            Refusal::ImagesTooLarge { available } => Self::image(
                "messages",
                format!("have images that need more than a worker's {available} for them"),
            ),
            Refusal::NoMemory { needed, available } => {
                Self::OutOfMemory(Shortfall { needed_bytes: needed.0, available_bytes: available.0 })
            }
            Refusal::TooLong { prompt, largest } => Self::ContextLengthExceeded {
                prompt_tokens: prompt.0,
                counted: true,
                image_tokens: 0,
                max_context_tokens: largest.max_context.0,
                shortfall: Shortfall {
                    needed_bytes: (largest.token_bytes() * (prompt.0 + 1)).0,
                    available_bytes: (largest.token_bytes() * largest.max_context.0).0,
                },
            },
        }
    }
}
