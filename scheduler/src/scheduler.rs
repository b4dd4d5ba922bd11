//! What the APIs call: the one path from a request to its events.

use std::sync::Arc;

use futures::Stream;
use plimsoll_plan::units::Tokens;
use plimsoll_proto::{Failure, v1::GetStatusResponse};
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    fleet::Fleet,
    gate::{Gate, Ticket},
    measures,
    request::{Input, Model, Settings},
    stream::{Event, Relay},
};

/// A request to generate, whichever API it came through.
pub struct Request {
    /// Empty for the model served.
    pub model: String,
    pub input: Input,
    pub settings: Settings,
    pub deadline: Option<Instant>,
}

pub struct Scheduler {
    pub fleet: Arc<Fleet>,
    gate: Arc<Gate>,
    max_queue: usize,
    /// Bounds the requests that wait to be tokenized...
    untokenized: Semaphore,
    /// ...and those being tokenized.
    tokenizers: Arc<Semaphore>,
}

impl Scheduler {
    pub fn new(max_queue: usize) -> Self {
        /// A burst that workers have room for must not be refused on its way to them.
        const BURST: usize = 1024;
        let gate = Arc::new(Gate::new(max_queue));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            fleet: Arc::new(Fleet::new(Arc::clone(&gate))),
            gate,
            max_queue,
            untokenized: Semaphore::new(max_queue + BURST),
            tokenizers: Arc::new(Semaphore::new(cores.max(2))),
        }
    }

    pub async fn generate(
        &self,
        request: Request,
    ) -> Result<impl Stream<Item = Result<Event, Failure>> + use<>, Failure> {
        let admitted = self.admit(request).await;
        let (relay, ticket) = admitted.inspect_err(|failure| measures::request_ended(Err(failure)))?;
        Ok(relay.spawn(ticket))
    }

    pub async fn tokenize(&self, model: &str, input: Input) -> Result<Vec<u32>, Failure> {
        let model = self.model(model)?;
        self.on_tokenizer_thread(move || model.tokenize(&input, |_| Ok(()))).await
    }

    pub fn status(&self) -> GetStatusResponse {
        let (waiting, running) = self.gate.read(|admission| (admission.waiting(), admission.running()));
        let workers = self.fleet.statuses();
        GetStatusResponse {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            model: self.fleet.model().map(|model| model.name().to_owned()).unwrap_or_default(),
            ready: workers.iter().any(|worker| worker.ready),
            requests_waiting: waiting as u32,
            requests_running: running as u32,
            workers,
        }
    }

    async fn admit(&self, request: Request) -> Result<(Relay, Ticket), Failure> {
        let (Request { model, input, settings, deadline }, arrived) = (request, Instant::now());
        let model = self.model(&model)?;
        let settings = settings.check(&model, rand::random())?;
        let tokenize = {
            let (model, gate) = (Arc::clone(&model), Arc::clone(&self.gate));
            move || {
                let admissible = |fewest| {
                    gate.read(|admission| admission.check(fewest))
                        .map_err(|refusal| Failure::from(refusal).uncounted())
                };
                let prompt = model.tokenize(&input, admissible)?;
                model.check_prompt(&input, &prompt).map(|()| prompt)
            }
        };
        let prompt = self.on_tokenizer_thread(tokenize).await?;
        let ticket = self.gate.enter(Tokens(prompt.len()))?;
        Ok((Relay { fleet: Arc::clone(&self.fleet), model, prompt, settings, arrived, deadline }, ticket))
    }

    fn model(&self, name: &str) -> Result<Arc<Model>, Failure> {
        let model = self.fleet.model().ok_or(Failure::NoWorker)?;
        if name.is_empty() || name == model.name() {
            return Ok(model);
        }
        Err(Failure::ModelNotFound {
            asked: name.chars().take(200).collect(),
            served: model.name().to_owned(),
        })
    }

    /// Keeps templates and tokenizers off the threads that move other streams' tokens.
    async fn on_tokenizer_thread(
        &self,
        work: impl FnOnce() -> Result<Vec<u32>, Failure> + Send + 'static,
    ) -> Result<Vec<u32>, Failure> {
        let _place =
            self.untokenized.try_acquire().map_err(|_| Failure::QueueFull { max_queue: self.max_queue })?;
        // The thread holds its permit, because it runs on even if the client leaves.
        let thread = Arc::clone(&self.tokenizers).acquire_owned().await;
        let result = tokio::task::spawn_blocking(move || (work(), thread).0).await;
        result.map_err(|_| Failure::Internal("the tokenizer failed".to_owned()))?
    }
}
