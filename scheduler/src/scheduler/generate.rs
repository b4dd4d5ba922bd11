//! Lets a request in, and starts the tasks that stream its output.

use std::sync::Arc;

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use plimsoll_proto::Failure;
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    Scheduler,
    prepare::{PreparedRequest, Purpose, arrival},
};
use crate::{
    access::Caller,
    admission::ArrivalKind,
    gate::Ticket,
    in_flight::Charge,
    metrics::{Operation, RequestRecord},
    request::{Input, Request},
    stream::{Event, PromptContext, RequestContext, prepaid_output, spawn_relay},
};

type Events = BoxStream<'static, Result<Event, Failure>>;

/// A request that has been let in.
pub struct Generation {
    pub request: Arc<RequestContext>,
    /// The number of choices over all the request's prompts.
    pub choices: usize,
    /// No event follows an error. Dropping the stream cancels the request.
    pub events: Events,
    /// An empty charge, for an API that gathers the events into one answer.
    pub answer_charge: Charge,
}

/// A request whose prompts are all in the queue.
struct QueuedRequest {
    prepared: PreparedRequest,
    /// One ticket for each prompt.
    tickets: Vec<Ticket>,
}

impl Scheduler {
    /// Lets all of a request's prompts in, or none. `request` is an error if its API could not read
    /// it, so that this is counted like any other refusal.
    pub async fn generate(
        &self,
        caller: Caller,
        request: Result<Request, Failure>,
        deadline: Option<Instant>,
    ) -> Result<Generation, Failure> {
        let mut record = RequestRecord::open(caller, Instant::now());
        let unfinished = self.unfinished.token();
        let queued = match self.admit(request, &mut record).await {
            Ok(queued) => queued,
            Err(failure) => {
                record.failed(&failure);
                return Err(failure);
            }
        };

        let request = Arc::clone(&queued.prepared.context);
        let choices = queued.tickets.len() * request.settings.choices();
        let answer_charge = self.in_flight.for_progress(&record.caller);
        let relays = self.spawn_relays(queued, record, deadline);
        Ok(Generation {
            request,
            choices,
            events: merge_until_error(relays, unfinished),
            answer_charge,
        })
    }

    /// The stages that can refuse a request.
    async fn admit(
        &self,
        request: Result<Request, Failure>,
        record: &mut RequestRecord,
    ) -> Result<QueuedRequest, Failure> {
        let request = request?;
        let model = self.fleet.model(&request.model)?;
        let operation = match request.inputs[..] {
            [Input::Chat(_)] => Operation::Chat,
            _ => Operation::TextCompletion,
        };
        record.set_model(model.name(), operation);

        let caller = &record.caller;
        let prepared = self
            .prepare(caller, model, request, Purpose::Generate)
            .await?;
        let tickets = self.enqueue(caller, &prepared)?;
        Ok(QueuedRequest { prepared, tickets })
    }

    /// Queues each prompt. If one is refused, the others are withdrawn, and cost their tenant
    /// nothing.
    fn enqueue(&self, caller: &Caller, request: &PreparedRequest) -> Result<Vec<Ticket>, Failure> {
        let RequestContext {
            model, settings, ..
        } = &*request.context;
        let mut tickets = Vec::new();
        for prompt in &request.prompts {
            let mut arrival = arrival(caller, model, settings, prompt);
            if !tickets.is_empty() {
                arrival.kind = ArrivalKind::LaterPrompt;
            }
            let ticket = match self.gate.enter(arrival) {
                Ok(ticket) => ticket,
                Err(failure) => {
                    // The last goes first, so that none is placed in the room that another leaves.
                    tickets.into_iter().rev().for_each(Ticket::withdraw);
                    return Err(failure);
                }
            };
            if tracing::enabled!(tracing::Level::DEBUG)
                && let Some(reason) = ticket.wait_reason()
            {
                let request_id = caller.request_id.as_str();
                tracing::debug!(request_id, cause = reason.label(), "request waits");
            }
            tickets.push(ticket);
        }
        Ok(tickets)
    }

    /// Starts a relay for each prompt, and returns their events.
    fn spawn_relays(
        &self,
        queued: QueuedRequest,
        first_record: RequestRecord,
        deadline: Option<Instant>,
    ) -> Vec<Events> {
        let PreparedRequest {
            context,
            prompts,
            charges,
        } = queued.prepared;
        let later_records: Vec<_> = (1..prompts.len())
            .map(|_| first_record.for_another_prompt())
            .collect();
        let records = std::iter::once(first_record).chain(later_records);

        let mut relays = Vec::new();
        let charged_prompts = prompts.into_iter().zip(charges);
        for (((prompt, mut charge), ticket), record) in
            charged_prompts.zip(queued.tickets).zip(records)
        {
            let mut output_charge = self.in_flight.for_progress(&record.caller);
            output_charge.absorb(charge.split_off(prepaid_output(context.settings.choices())));
            let prompt_context = PromptContext {
                fleet: Arc::clone(&self.fleet),
                request: Arc::clone(&context),
                _charge: charge,
                prompt,
                first_choice: relays.len() * context.settings.choices(),
                sampling: context.settings.sampling(rand::random()),
                record,
                deadline,
                limits: self.stream_limits.clone(),
            };
            relays.push(spawn_relay(prompt_context, ticket, output_charge).boxed());
        }
        relays
    }
}

/// Interleaves the events of a request's prompts. The first error drops all the relays, which
/// cancels them. The request counts as `unfinished` until the stream ends or is dropped.
fn merge_until_error(relays: Vec<Events>, unfinished: TaskTrackerToken) -> Events {
    let state = (Some(stream::select_all(relays)), unfinished);
    let events = stream::unfold(state, async |(relays, unfinished)| {
        let mut relays = relays?;
        let event = relays.next().await?;
        let remaining = event.is_ok().then_some(relays);
        Some((event, (remaining, unfinished)))
    });
    events.boxed()
}
