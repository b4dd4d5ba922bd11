//! A generation as the HTTP APIs and Triton's see it: chunks of choices, and one count of tokens.

use std::{ops::Range, sync::Arc};

use futures::TryStreamExt;
use plimsoll_proto::Failure;
use plimsoll_units::{Bytes, Tokens};

use crate::{
    in_flight::Charge,
    scheduler::Generation,
    stream::{Delta, Event, FinishReason, RequestContext},
};

/// The next part of a choice. An echoed prompt is the start of each of its choices.
#[derive(Default)]
pub struct Chunk {
    pub delta: Delta,
    pub finish: Option<FinishReason>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub prompt: Tokens,
    pub cached: Tokens,
    pub completion: Tokens,
    /// The part of `completion` that is thoughts.
    pub reasoning: Tokens,
}

pub struct Chunks {
    generation: Generation,
    ready: Option<Chunk>,
    /// A part of an echoed prompt, and the choices that have not had their copy of it.
    echo: Delta,
    unechoed: Range<usize>,
    /// The tokens of the prompts that have started, and of the choices that have ended.
    pub usage: Usage,
    /// The lowest `max_tokens` that a prompt has started with.
    pub max_tokens: Option<Tokens>,
}

impl Chunks {
    pub fn new(generation: Generation) -> Self {
        Self {
            generation,
            ready: None,
            echo: Delta::default(),
            unechoed: 0..0,
            usage: Usage::default(),
            max_tokens: None,
        }
    }

    /// Waits until a worker has taken a prompt, so that a failure to get that far is a plain
    /// refusal. Nothing is lost if the future is dropped.
    pub async fn start(&mut self) -> Result<(), Failure> {
        self.read_event().await.map(drop)
    }

    pub fn has_started(&self) -> bool {
        self.max_tokens.is_some()
    }

    /// Covers the result of [`whole`](Self::whole).
    pub fn charge(&mut self) -> &mut Charge {
        &mut self.generation.answer_charge
    }

    pub fn into_charge(self) -> Charge {
        self.generation.answer_charge
    }

    pub fn request(&self) -> &Arc<RequestContext> {
        &self.generation.request
    }

    pub fn choices(&self) -> usize {
        self.generation.choices
    }

    pub async fn next(&mut self) -> Result<Option<Chunk>, Failure> {
        loop {
            if let Some(choice) = self.unechoed.next() {
                let delta = Delta {
                    choice,
                    ..self.echo.clone()
                };
                return Ok(Some(Chunk {
                    delta,
                    finish: None,
                }));
            }
            if self.ready.is_some() || !self.read_event().await? {
                return Ok(self.ready.take());
            }
        }
    }

    /// Waits for the end of the generation, and returns each choice as one chunk.
    pub async fn whole(&mut self) -> Result<Vec<Chunk>, Failure> {
        let empty = |choice| Chunk {
            delta: Delta {
                choice,
                ..Delta::default()
            },
            finish: None,
        };
        let mut choices: Vec<_> = (0..self.choices()).map(empty).collect();
        while let Some(Chunk { delta, finish }) = self.next().await? {
            // An API copies the text up to three times as it writes its response.
            let copies = Bytes(3) * (delta.text.len() + 2 * delta.reasoning.len());
            self.charge().add(delta.heap_bytes() + copies)?;
            let choice = &mut choices[delta.choice];
            choice.delta.join(delta);
            choice.finish = finish;
        }
        Ok(choices)
    }

    /// Returns false when there are no more events.
    async fn read_event(&mut self) -> Result<bool, Failure> {
        let n = self.request().settings.choices();
        match self.generation.events.try_next().await? {
            None => return Ok(false),
            Some(Event::Start(start)) => {
                self.usage.prompt = self.usage.prompt + start.prompt;
                let earlier = self.max_tokens.unwrap_or(start.max_tokens);
                self.max_tokens = Some(earlier.min(start.max_tokens));
            }
            Some(Event::Echo(echo)) => {
                self.unechoed = echo.choice..echo.choice + n;
                self.echo = echo;
            }
            Some(Event::Delta(delta)) => {
                self.ready = Some(Chunk {
                    delta,
                    finish: None,
                })
            }
            Some(Event::Finish(finish)) => {
                self.usage.completion = self.usage.completion + finish.completion;
                self.usage.reasoning = self.usage.reasoning + finish.reasoning;
                // A prompt's cached tokens count once, with its first choice.
                if finish.choice % n == 0 {
                    self.usage.cached = self.usage.cached + finish.cached;
                }
                let delta = Delta {
                    choice: finish.choice,
                    ..Delta::default()
                };
                self.ready = Some(Chunk {
                    delta,
                    finish: Some(finish.reason),
                });
            }
        }
        Ok(true)
    }
}

impl Chunk {
    /// Why the choice ended, in OpenAI's word.
    pub fn reason(&self) -> Option<&'static str> {
        self.finish.as_ref().map(FinishReason::name)
    }
}
