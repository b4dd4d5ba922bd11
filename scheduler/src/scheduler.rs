//! What the APIs call: the one path from a request to its events.

use std::{sync::Arc, time::Duration};

use futures::Stream;
use plimsoll_plan::units::{Bytes, Tokens};
use plimsoll_proto::{Failure, v1::GetStatusResponse};
use tokio::time::Instant;

use crate::{
    admission::Demand,
    fleet::Fleet,
    gate::Gate,
    measures::Tally,
    request::{CheckedSettings, Input, Model, Settings, TokenizerThreads},
    stream::{Event, Relay},
};

/// `Tokenize` is not bound by the context, but it must be by something.
const MAX_TOKENIZED: Tokens = Tokens(1_000_000);

/// A request to generate, whichever API it came through.
pub struct Request {
    /// Empty for the model served.
    pub model: String,
    pub input: Input,
    pub settings: Settings,
}

pub struct Estimate {
    pub verdict: Verdict,
    pub prompt: Tokens,
    pub max_tokens: Tokens,
    pub max_context: Tokens,
    pub admission_bytes: Bytes,
    pub max_bytes: Bytes,
    pub waiting: usize,
}

pub enum Verdict {
    RunsNow,
    Waits,
    Refused(Failure),
}

pub struct Scheduler {
    pub fleet: Arc<Fleet>,
    gate: Arc<Gate>,
    tokenizers: TokenizerThreads,
    stall_timeout: Duration,
}

impl Scheduler {
    pub fn new(max_queue: usize, stall_timeout: Duration) -> Self {
        let gate = Arc::new(Gate::new(max_queue));
        Self {
            fleet: Arc::new(Fleet::new(Arc::clone(&gate))),
            gate,
            tokenizers: TokenizerThreads::new(max_queue),
            stall_timeout,
        }
    }

    /// `request` is an error if its API could not read it, which is counted like any other refusal.
    pub async fn generate(
        &self,
        request: Result<Request, Failure>,
        deadline: Option<Instant>,
    ) -> Result<impl Stream<Item = Result<Event, Failure>> + use<>, Failure> {
        let (tally, arrived, stall_timeout) = (Tally::open(), Instant::now(), self.stall_timeout);
        let admitted = async {
            let (model, settings, input) = self.check(request?)?;
            let prompt = self.prompt(&model, input).await?;
            let ticket = self.gate.enter(Demand::of_prompt(Tokens(prompt.len())))?;
            Ok((
                Relay {
                    fleet: Arc::clone(&self.fleet),
                    model,
                    prompt,
                    settings,
                    arrived,
                    deadline,
                    stall_timeout,
                },
                ticket,
            ))
        };
        match admitted.await {
            Ok((relay, ticket)) => Ok(relay.spawn(ticket, tally)),
            Err(failure) => {
                tally.close(Err(&failure));
                Err(failure)
            }
        }
    }

    /// Takes every step that [`generate`](Self::generate) takes, but only rehearses admission.
    pub async fn estimate(&self, request: Request) -> Result<Estimate, Failure> {
        let (model, settings, input) = self.check(request)?;
        let (prompt, refused) = match self.prompt(&model, input).await {
            Ok(prompt) => (Tokens(prompt.len()), None),
            Err(failure @ Failure::ContextLengthExceeded { prompt_tokens, .. }) => {
                (Tokens(prompt_tokens), Some(failure))
            }
            Err(failure) => return Err(failure),
        };
        let (rehearsal, largest, waiting) = self.gate.read(|admission| {
            (admission.rehearse(Demand::of_prompt(prompt)), admission.largest(), admission.waiting())
        });
        let capacity = rehearsal.ok().flatten().or(largest).ok_or(Failure::NoWorker)?;
        let max_tokens = settings.max_tokens(prompt, capacity.max_context);
        Ok(Estimate {
            verdict: match refused.map_or(rehearsal.map_err(Failure::from), Err) {
                Ok(Some(_)) => Verdict::RunsNow,
                Ok(None) => Verdict::Waits,
                Err(failure) => Verdict::Refused(failure),
            },
            prompt,
            max_tokens,
            max_context: capacity.max_context,
            admission_bytes: capacity.bytes_to_run(prompt),
            max_bytes: capacity.bytes_to_run(prompt).max(capacity.bytes_for(prompt + max_tokens)),
            waiting,
        })
    }

    pub async fn tokenize(&self, model: &str, input: Input) -> Result<Vec<u32>, Failure> {
        let model = self.model(model)?;
        let work = move |input: &Input| {
            let too_many =
                || Failure::invalid(input.field(), format!("has over {MAX_TOKENIZED}; tokenize it in parts"));
            let within_limit = |count| if count <= MAX_TOKENIZED { Ok(()) } else { Err(too_many()) };
            let ids = model.tokenize(input, within_limit)?;
            within_limit(Tokens(ids.len())).map(|()| ids)
        };
        self.tokenizers.run(input, work).await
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

    fn check(&self, request: Request) -> Result<(Arc<Model>, CheckedSettings, Input), Failure> {
        let model = self.model(&request.model)?;
        let settings = request.settings.check(&model, rand::random())?;
        Ok((model, settings, request.input))
    }

    async fn prompt(&self, model: &Arc<Model>, input: Input) -> Result<Vec<u32>, Failure> {
        let (model, gate) = (Arc::clone(model), Arc::clone(&self.gate));
        let work = move |input: &Input| {
            let check = |fewest| gate.read(|admission| admission.check(Demand::of_prompt(fewest)));
            let prompt = model.tokenize(input, |fewest| {
                check(fewest).map_err(|refusal| Failure::from(refusal).uncounted())
            })?;
            model.check_prompt(input, &prompt).map(|()| prompt)
        };
        self.tokenizers.run(input, work).await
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
}
