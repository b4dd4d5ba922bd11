//! The task that runs one prompt. Its first choice prefills the prompt, and then all its choices
//! decode side by side.

use std::{future, mem};

use futures::{Stream, StreamExt, stream::FuturesUnordered};
use plimsoll_proto::{Failure, worker::v1 as proto};
use plimsoll_units::Tokens;
use tokio::time::{self, Instant};

use super::{
    Delta, Event, Finish, FinishReason, PromptContext, Start, Token,
    outbox::{MAX_EVENT_TOKENS, Outbox},
    output_processor::OutputProcessor,
    sequence::Sequence,
};
use crate::{fleet::Progress, gate::Ticket, in_flight::Charge};

/// Starts a prompt's task, and returns its events. The task runs until every choice ends, one
/// fails, the deadline passes or the events are dropped.
pub fn spawn_relay(
    context: PromptContext,
    ticket: Ticket,
    output_charge: Charge,
) -> impl Stream<Item = Result<Event, Failure>> + Send + 'static {
    let (outbox, events) = Outbox::new(context.limits.read_timeout, output_charge);
    tokio::spawn(async move {
        let relay = Relay {
            context: &context,
            outbox: &outbox,
        };
        let ending = tokio::select! {
            ending = relay.run(ticket) => ending,
            () = sleep_until(context.deadline) => Err(Failure::DeadlineExceeded),
            () = context.limits.drain_expired.cancelled() => Err(Failure::Draining),
            failure = outbox.read_timed_out() => Err(failure),
            () = outbox.client_left() => return,
        };
        match &ending {
            Ok(reason) => context.record.finished(reason.name()),
            Err(failure) => context.record.failed(failure),
        }
        // The record is counted and the images are freed before the client has read the rest.
        drop(context);
        outbox.end(ending.map(drop)).await;
    });
    events
}

pub(super) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => time::sleep_until(deadline).await,
        None => future::pending().await,
    }
}

struct Relay<'a> {
    context: &'a PromptContext,
    outbox: &'a Outbox,
}

impl Relay<'_> {
    /// Returns why the first choice ended.
    async fn run(&self, ticket: Ticket) -> Result<FinishReason, Failure> {
        let context = self.context;
        let settings = &context.request.settings;
        let prompt = Tokens(context.prompt.ids.len());
        let scores_prompt = settings.echo() && settings.logprobs().is_some();
        // A prompt's first token has no log-probability.
        let num_unscored = if scores_prompt { prompt.0 - 1 } else { 0 };

        let mut first = Sequence::new(context, ticket, num_unscored);
        let max_tokens = first.start().await?;
        context.record.started(prompt, first.queued);
        context.record.set_sampling(max_tokens, &context.sampling);
        self.outbox.send(Event::Start(Start {
            prompt,
            max_tokens,
            sampling: context.sampling,
        }))?;

        let first_token = self.prefill(&mut first, num_unscored).await?;
        let cached = Tokens(first_token.cached_tokens as usize);
        context.record.prefilled(cached);
        if max_tokens == Tokens(0) {
            for choice in 0..settings.choices() {
                let mut finish = self.finish_at_first_token(&first, &first_token);
                finish.choice += choice;
                finish.completion = Tokens(0);
                self.outbox.send(Event::Finish(finish))?;
            }
            return Ok(FinishReason::Length);
        }

        let mut other_choices = FuturesUnordered::new();
        for choice in 1..settings.choices() {
            other_choices.push(self.start_and_decode(first.fork(choice)));
        }
        let other_choices = async {
            while let Some(ending) = other_choices.next().await {
                ending?;
            }
            Ok(())
        };
        let (reason, ()) = tokio::try_join!(self.decode(first, first_token), other_choices)?;
        Ok(reason)
    }

    /// Echoes the prompt if that was asked for, and returns the first generated token.
    async fn prefill(
        &self,
        first: &mut Sequence<'_>,
        num_unscored: usize,
    ) -> Result<proto::Token, Failure> {
        let prompt = &self.context.prompt;
        let empty_delta = || Delta {
            choice: self.context.first_choice,
            ..Delta::default()
        };
        let mut pending = empty_delta();
        pending.text = prompt.echo.clone().unwrap_or_default();
        let mut num_unechoed = prompt.ids.len();
        let mut echo = |token| -> Result<(), Failure> {
            pending.tokens.push(token);
            num_unechoed = num_unechoed.saturating_sub(1);
            if pending.tokens.len() == MAX_EVENT_TOKENS || num_unechoed == 0 {
                let full = mem::replace(&mut pending, empty_delta());
                self.outbox.send(Event::Echo(full))?;
            }
            Ok(())
        };

        if prompt.echo.is_some() {
            let num_without_scores = prompt.ids.len() - num_unscored;
            for &id in &prompt.ids[..num_without_scores] {
                echo(Token { id, scores: None })?;
            }
        }
        loop {
            match first.next().await? {
                Progress::Scored(token) => echo(Token {
                    id: token.id,
                    scores: token.scores,
                })?,
                Progress::Generated(token) => return Ok(token),
            }
        }
    }

    async fn start_and_decode(&self, mut sequence: Sequence<'_>) -> Result<FinishReason, Failure> {
        sequence.start().await?;
        let first_token = sequence.next_generated().await?;
        self.decode(sequence, first_token).await
    }

    /// Sends a choice's output to the client, from its first token until it ends.
    async fn decode(
        &self,
        mut sequence: Sequence<'_>,
        first_token: proto::Token,
    ) -> Result<FinishReason, Failure> {
        let record = &self.context.record;
        let mut finish = self.finish_at_first_token(&sequence, &first_token);
        let mut output = OutputProcessor::new(&self.context.request);
        let mut token = first_token;
        let mut last_token_at = None;
        let reason = loop {
            let now = Instant::now();
            record.token_generated(last_token_at.map(|last| now - last));
            last_token_at = Some(now);

            if let Some(reason) = self.send(&mut output, token, finish.choice)? {
                break reason;
            }
            if let Some(ids) = output.forced_ending()
                && sequence.force(ids).await?
            {
                for &id in ids {
                    let forced = proto::Token {
                        id,
                        ..Default::default()
                    };
                    self.send(&mut output, forced, finish.choice)?;
                }
            }
            token = sequence.next_generated().await?;
        };

        finish.reason = reason.clone();
        finish.completion = sequence.generated();
        finish.reasoning = output.reasoning_tokens;
        finish.has_calls = output.has_calls;
        finish.total = record.arrived.elapsed();
        // The lease ends before the client hears of the end, and perhaps sends its next request.
        drop(sequence);
        self.outbox.send(Event::Finish(finish))?;
        Ok(reason)
    }

    /// Returns why the choice ends with this token, if it does.
    fn send(
        &self,
        output: &mut OutputProcessor,
        token: proto::Token,
        choice: usize,
    ) -> Result<Option<FinishReason>, Failure> {
        let (delta, reason) = output.push(token);
        self.outbox.send(Event::Delta(Delta { choice, ..delta }))?;
        Ok(reason)
    }

    /// How a choice would end if it were cut off at its first token, which has just come.
    fn finish_at_first_token(&self, sequence: &Sequence, first_token: &proto::Token) -> Finish {
        let elapsed = self.context.record.arrived.elapsed();
        Finish {
            choice: self.context.first_choice + sequence.choice,
            reason: FinishReason::Length,
            prompt: Tokens(self.context.prompt.ids.len()),
            completion: sequence.generated(),
            reasoning: Tokens(0),
            has_calls: false,
            cached: Tokens(first_token.cached_tokens as usize),
            queued: sequence.queued,
            first_token: elapsed,
            total: elapsed,
        }
    }
}
