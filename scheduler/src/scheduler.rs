//! What the APIs call: the one path from a request to its events.

use std::{sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use plimsoll_plan::{
    budget::{Budget, Hold},
    units::{Bytes, Tokens},
};
use plimsoll_proto::{Failure, v1::GetStatusResponse};
use tokio::time::Instant;

use crate::{
    admission::{Demand, Refusal},
    fleet::Fleet,
    gate::Gate,
    measures::Tally,
    request::{CheckedSettings, Images, Input, Lane, Model, Prompt, Request, Threads, Trials, check_batch},
    stream::{Event, Relay, Task},
};

/// `Tokenize` is not bound by the context, but it must be by something.
const MAX_TOKENIZED: Tokens = Tokens(1_000_000);

/// A request that has been let in.
pub struct Generation {
    pub task: Arc<Task>,
    /// Over all its prompts.
    pub choices: usize,
    /// Nothing follows an error. Dropping them cancels the request.
    pub events: BoxStream<'static, Result<Event, Failure>>,
}

pub struct Estimate {
    pub verdict: Verdict,
    pub prompt: Tokens,
    pub max_tokens: Tokens,
    pub max_context: Tokens,
    pub admission_bytes: Bytes,
    pub max_bytes: Bytes,
    pub waiting: usize,
    pub images: Images,
    pub image_workspace: Bytes,
}

pub enum Verdict {
    RunsNow,
    Waits,
    Refused(Failure),
}

pub struct Scheduler {
    pub fleet: Arc<Fleet>,
    pub threads: Threads,
    /// For large requests while they arrive, and for images until their requests end.
    pub in_flight: Budget,
    trials: Trials,
    gate: Arc<Gate>,
    stall_timeout: Duration,
}

impl Scheduler {
    pub fn new(max_queue: usize, in_flight: Bytes, stall_timeout: Duration) -> Self {
        let gate = Arc::new(Gate::new(max_queue));
        Self {
            fleet: Arc::new(Fleet::new(Arc::clone(&gate))),
            gate,
            threads: Threads::new(max_queue),
            in_flight: Budget::new(in_flight),
            trials: Trials::new(),
            stall_timeout,
        }
    }

    /// `request` is an error if its API could not read it, which is counted like any other refusal.
    pub async fn generate(
        &self,
        request: Result<Request, Failure>,
        deadline: Option<Instant>,
    ) -> Result<Generation, Failure> {
        let tally = Tally::open();
        let admitted = async { self.admit(request?, deadline).await }.await;
        match &admitted {
            Ok(_) => tally.hand_over(),
            Err(failure) => tally.close(Err(failure)),
        }
        admitted
    }

    /// Lets all of a request's prompts in, or none.
    async fn admit(&self, request: Request, deadline: Option<Instant>) -> Result<Generation, Failure> {
        let arrived = Instant::now();
        let (task, prompts) = self.prepare(request).await?;
        let enter = |prompt: &Prompt| self.gate.enter(prompt.demand());
        let tickets = prompts.iter().map(enter).collect::<Result<Vec<_>, _>>()?;

        let (choices, task) = (prompts.len() * task.settings.choices(), Arc::new(task));
        let relays = prompts.into_iter().zip(tickets).enumerate().map(|(index, (prompt, ticket))| {
            let relay = Relay {
                fleet: Arc::clone(&self.fleet),
                task: Arc::clone(&task),
                prompt,
                first_choice: index * task.settings.choices(),
                sampling: task.settings.sampling(rand::random()),
                arrived,
                deadline,
                stall_timeout: self.stall_timeout,
            };
            relay.spawn(ticket).boxed()
        });
        let events = stream::unfold(Some(stream::select_all(relays)), async |relays| {
            let mut relays = relays?;
            let event = relays.next().await?;
            let rest = event.is_ok().then_some(relays);
            Some((event, rest))
        });
        Ok(Generation { choices, task, events: events.boxed() })
    }

    /// Takes every step that [`generate`](Self::generate) takes for one input, but only rehearses admission.
    pub async fn estimate(&self, request: Request) -> Result<Estimate, Failure> {
        let model = self.model(&request.model)?;
        let (settings, inputs) = (request.settings.clone().check(&model)?, request.inputs.clone());
        let lane = Lane::for_text(inputs.iter().map(Input::size).sum());
        let read = move || inputs.first().map_or(Ok(Images::default()), |input| model.images(input));
        let images = self.threads.run(lane, read).await?;
        let (prompt, refused) = match self.prepare(request).await {
            Ok((_, prompts)) => (prompts.iter().map(|prompt| Tokens(prompt.ids.len())).sum(), None),
            Err(failure @ Failure::ContextLengthExceeded { prompt_tokens, .. }) => {
                (Tokens(prompt_tokens), Some(failure))
            }
            Err(failure @ (Failure::InvalidImage { .. } | Failure::TooManyBytes { .. })) => {
                (images.tokens(), Some(failure))
            }
            Err(failure) => return Err(failure),
        };
        let demand = Demand::of_prompt(prompt).with_images(images.host_bytes());
        let (rehearsal, largest, waiting) = self
            .gate
            .read(|admission| (admission.rehearse(demand), admission.largest(), admission.waiting()));
        let capacity = rehearsal.ok().flatten().or(largest).ok_or(Failure::NoWorker)?;
        let max_tokens = settings.max_tokens(prompt, capacity.max_context);
        // The last token is never fed back, so it needs no room for another.
        let at_the_end = Demand { tokens: prompt + max_tokens.saturating_sub(Tokens(1)), ..demand };
        Ok(Estimate {
            verdict: match refused.map_or(rehearsal.map_err(Failure::from), Err) {
                Ok(Some(_)) => Verdict::RunsNow,
                Ok(None) => Verdict::Waits,
                Err(failure) => Verdict::Refused(failure),
            },
            prompt,
            max_tokens,
            max_context: capacity.max_context,
            admission_bytes: capacity.bytes_to_run(demand, settings.choices()),
            max_bytes: capacity.bytes_to_run(at_the_end, settings.choices()),
            waiting,
            image_workspace: capacity.tile_workspace * usize::from(!images.list().is_empty()),
            images,
        })
    }

    pub async fn tokenize(&self, model: &str, input: Input) -> Result<Vec<u32>, Failure> {
        let (model, lane) = (self.model(model)?, Lane::for_text(input.size()));
        let files = self.hold(input.image_bytes())?;
        let work = move || {
            let _files = files;
            let too_many =
                || Failure::invalid(input.field(), format!("has over {MAX_TOKENIZED}; tokenize it in parts"));
            let within_limit = |count| if count <= MAX_TOKENIZED { Ok(()) } else { Err(too_many()) };
            let ids = model.tokenize(&input, &model.images(&input)?, within_limit)?;
            within_limit(Tokens(ids.len())).map(|()| ids)
        };
        self.threads.run(lane, work).await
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
            bytes_in_flight: self.in_flight.used().0,
            max_bytes_in_flight: self.in_flight.limit().0,
        }
    }

    async fn prepare(&self, request: Request) -> Result<(Task, Vec<Prompt>), Failure> {
        let Request { model, inputs, settings, constraint } = request;
        let (model, gate) = (self.model(&model)?, Arc::clone(&self.gate));
        let settings = settings.check(&model)?;
        let lane = Lane::for_text(inputs.iter().map(Input::size).sum());
        let files = self.hold(inputs.iter().map(Input::image_bytes).sum())?;
        let work = move || {
            let prompt = |(index, input)| match prompt(&model, &gate, input, &settings) {
                Err(Failure::InvalidField { field, problem }) if inputs.len() > 1 => {
                    Err(Failure::invalid(field, format!("in prompt {index}, {problem}")))
                }
                prompt => prompt,
            };
            let prompts = inputs.iter().enumerate().map(prompt).collect::<Result<Vec<_>, _>>()?;
            check_batch(&prompts, &settings)?;
            let form = model.form(&inputs, constraint.as_ref())?;
            Ok((Task { model, settings, form, sending: Default::default(), _files: files }, prompts))
        };
        let (task, prompts) = self.threads.run(lane, work).await?;
        if let Some(grammar) = &task.form.grammar {
            let _place = self.threads.place()?;
            self.trials.check(grammar).await?;
        }
        Ok((task, prompts))
    }

    fn hold(&self, bytes: Bytes) -> Result<Hold, Failure> {
        self.in_flight.take(bytes).ok_or(Failure::TooManyBytes { limit: self.in_flight.limit().0 })
    }

    /// The model that is served under `name`, which may be empty.
    pub fn model(&self, name: &str) -> Result<Arc<Model>, Failure> {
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

fn prompt(model: &Model, gate: &Gate, input: &Input, settings: &CheckedSettings) -> Result<Prompt, Failure> {
    let images = model.images(input)?;
    let fits = |tokens, host_bytes| {
        let checked =
            gate.read(|admission| admission.check(Demand::of_prompt(tokens).with_images(host_bytes)));
        checked.map_err(|refusal| match refusal {
            Refusal::ImagesTooLarge { available } => images.too_costly(available),
            other => Failure::from(other).with_image_tokens(images.tokens().0.min(tokens.0)),
        })
    };
    let ids = model.tokenize(input, &images, |fewest| fits(fewest, Bytes(0)).map_err(Failure::uncounted))?;
    fits(Tokens(ids.len()), images.host_bytes())?;
    model.prompt(input, ids, images, settings.echo())
}
