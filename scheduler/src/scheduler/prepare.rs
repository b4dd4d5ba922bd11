//! Validates and tokenizes a request, before it may enter the queue.

use std::sync::Arc;

use plimsoll_proto::Failure;
use plimsoll_units::{Bytes, Tokens};

use super::Scheduler;
use crate::{
    access::Caller,
    admission::{Arrival, ArrivalKind, Demand, Prefixes, Refusal},
    gate::Gate,
    in_flight::{Charge, InFlight},
    request::{
        CheckedSettings, Constraint, Images, Input, Lane, Model, Prompt, Request, footprint,
    },
    stream::{RequestContext, prepaid_output},
};

/// A request that some worker can run.
pub(super) struct PreparedRequest {
    pub context: Arc<RequestContext>,
    pub prompts: Vec<Prompt>,
    /// The memory that each prompt holds until it ends.
    pub charges: Vec<Charge>,
}

/// Why a request is prepared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Generate,
    /// An estimate gives a request's size even if its tenant is at a limit.
    Estimate,
}

impl Scheduler {
    pub(super) async fn prepare(
        &self,
        caller: &Caller,
        model: Arc<Model>,
        request: Request,
        purpose: Purpose,
    ) -> Result<PreparedRequest, Failure> {
        if self.fleet.is_draining() {
            return Err(Failure::Draining);
        }
        let Request {
            inputs,
            settings,
            constraint,
            ..
        } = request;
        model.check_generates()?;
        let settings = settings.check(&model)?;

        let empty = empty_arrival(caller, &model, &settings);
        let check_tenant = || match purpose {
            Purpose::Generate => self.gate.dry_run(&empty).map(drop),
            Purpose::Estimate => Ok(()),
        };
        check_tenant().map_err(|failure| failure.with_model(model.name()))?;

        let tenant = caller.tenant.id;
        let lane = Lane::for_text(inputs.iter().map(Input::size).sum());
        let preparation = Preparation {
            gate: Arc::clone(&self.gate),
            in_flight: self.in_flight.clone(),
            caller: caller.clone(),
            model,
            settings,
        };
        let work = move || preparation.run(&inputs, constraint.as_ref());
        let prepared = self.threads.run(tenant, lane, work).await?;

        if let Some(grammar) = &prepared.context.format.grammar {
            let _permit = self.threads.queue_permit(tenant)?;
            let validator = &self.grammar_validator;
            validator.check(grammar, tenant, check_tenant).await?;
        }
        Ok(prepared)
    }
}

/// The part of preparing a request that runs on a blocking thread.
struct Preparation {
    gate: Arc<Gate>,
    in_flight: InFlight,
    caller: Caller,
    model: Arc<Model>,
    settings: CheckedSettings,
}

impl Preparation {
    fn run(
        self,
        inputs: &[Input],
        constraint: Option<&Constraint>,
    ) -> Result<PreparedRequest, Failure> {
        self.settings.check_choices(inputs.len())?;
        // The prompts are charged as one, so that a large batch does not pass for small requests.
        let mut held = self.in_flight.for_input(&self.caller);
        let mut prompts = Vec::new();
        let mut sizes = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            let held_before = held.bytes();
            match self.prompt(input, &mut held) {
                Ok(prompt) => prompts.push(prompt),
                Err(Failure::InvalidField { field, problem }) if inputs.len() > 1 => {
                    let problem = format!("in prompt {index}, {problem}");
                    return Err(Failure::invalid(field, problem));
                }
                Err(failure) => return Err(failure),
            }
            sizes.push(held.bytes().saturating_sub(held_before));
        }
        self.settings.check_echo(&prompts)?;

        let mut work = self.in_flight.for_progress(&self.caller);
        work.add(footprint::building_grammar(inputs, constraint))?;
        let format = self.model.output_format(inputs, &prompts, constraint)?;
        drop(work);

        let common =
            footprint::settings(&self.settings, &format) + prepaid_output(self.settings.choices());
        held.add(common * prompts.len())?;
        let mut charges = Vec::new();
        for size in sizes {
            charges.push(held.split_off(size + common));
        }
        Ok(PreparedRequest {
            context: Arc::new(RequestContext::new(self.model, self.settings, format)),
            prompts,
            charges,
        })
    }

    /// Tokenizes an input, and adds what it keeps to `held`. The input is refused as soon as it is
    /// known to fit no worker.
    fn prompt(&self, input: &Input, held: &mut Charge) -> Result<Prompt, Failure> {
        let model = &self.model;
        let images = model.images(input)?;
        let check_fit = |tokens, image_bytes| {
            let demand = Demand::of_prompt(tokens).with_images(image_bytes);
            match self
                .gate
                .read(|admission| admission.check(model.id, demand))
            {
                Ok(()) => Ok(()),
                Err(Refusal::ImagesTooLarge { available }) => Err(images.too_costly(available)),
                Err(refusal) => {
                    let image_tokens = images.tokens().min(tokens);
                    Err(Failure::from(refusal).with_image_tokens(image_tokens.0))
                }
            }
        };
        let check_lower_bound =
            |at_least| check_fit(at_least, Bytes(0)).map_err(Failure::uncounted);
        let mut work = self.in_flight.for_progress(&self.caller);
        let token_ids = model.tokenize(input, &images, &mut work, check_lower_bound)?;
        drop(work);
        let length = Tokens(token_ids.len());
        check_fit(length, images.host_bytes())?;

        let echo = self.settings.echo();
        let echo_bytes = if echo {
            model.echo_bytes(input, &token_ids)
        } else {
            0
        };
        held.add(footprint::prompt(
            length,
            echo_bytes,
            &images,
            &self.settings,
        ))?;
        model.prompt(input, token_ids, images, echo)
    }
}

/// A prompt of no tokens. If admission would refuse even this, the tenant is at a limit, and its
/// request is not worth any work.
pub(super) fn empty_arrival(caller: &Caller, model: &Model, settings: &CheckedSettings) -> Arrival {
    let no_prompt = Prompt {
        ids: Vec::new(),
        echo: None,
        images: Images::default(),
    };
    arrival(caller, model, settings, &no_prompt)
}

/// A prompt as admission sees it.
pub(super) fn arrival(
    caller: &Caller,
    model: &Model,
    settings: &CheckedSettings,
    prompt: &Prompt,
) -> Arrival {
    let tenant = &caller.tenant;
    // A worker shares no prefix between adapters either.
    let cache_scope = format!(
        "{:?} {}",
        model.adapter,
        settings.cache_scope(&tenant.cache_scope)
    );
    let images = prompt.images.identities();
    let is_scored = settings.echo() && settings.logprobs().is_some();
    let num_unscored = if is_scored {
        prompt.ids.len().saturating_sub(1)
    } else {
        0
    };
    Arrival {
        model: model.id,
        tenant: tenant.id,
        limits: tenant.limits,
        priority: settings.priority(),
        demand: prompt.demand().with_unscored(num_unscored),
        prefixes: Prefixes::with_images(&cache_scope, &prompt.ids, &images),
        kind: ArrivalKind::First,
    }
}
