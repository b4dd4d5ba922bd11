//! An answer as a series of blocks, each a thought, a text or a call. The Responses API and
//! Anthropic's both see it so, and differ only in how they write a block and its events.

use std::{collections::VecDeque, time::Duration};

use axum::response::{Response, sse::Event};
use futures::stream;
use plimsoll_proto::Failure;
use plimsoll_units::Bytes;
use serde_json::Value;

use super::reply;
use crate::{
    api::chunks::{Chunk, Chunks, Usage},
    stream::{Delta, FinishReason},
};

/// A block's text is kept, and the last events of a stream copy it up to this many times.
const COPIES: usize = 12;
/// What a block takes as JSON values, beside its text.
const BLOCK_BYTES: Bytes = Bytes(8 << 10);

#[derive(PartialEq, Eq)]
pub enum BlockKind {
    Thought,
    Text,
    Call { id: String, name: String },
}

pub struct Block {
    pub index: usize,
    pub kind: BlockKind,
    /// The text so far, or a call's arguments.
    pub text: String,
}

pub struct Answer<'a> {
    pub blocks: &'a [Block],
    pub reason: &'a FinishReason,
    pub usage: Usage,
}

/// Each event is a JSON object, whose `type` is the event's name.
pub trait BlockWriter: Send + 'static {
    fn whole(&self, answer: &Answer) -> Value;
    fn start(&self, usage: Usage) -> Vec<Value>;
    fn begin(&self, block: &Block) -> Vec<Value>;
    fn more(&self, block: &Block, text: &str) -> Value;
    fn end(&self, block: &Block) -> Vec<Value>;
    fn finish(&self, answer: &Answer) -> Vec<Value>;
    fn failed(&self, failure: Failure) -> Value;

    /// The last word on an event, which is given its number in the stream.
    fn numbered(&self, event: Value, _number: usize) -> Value {
        event
    }
}

pub async fn respond(
    writer: impl BlockWriter,
    chunks: Chunks,
    streams: bool,
    read_timeout: Duration,
) -> Result<Response, Failure> {
    let is_queued = !chunks.has_started();
    let mut source = Source {
        writer,
        chunks,
        blocks: Vec::new(),
        reason: FinishReason::Length,
        events: VecDeque::new(),
        num_sent: 0,
        stage: Stage::Start,
    };
    if streams {
        let events = stream::unfold(source, async |mut source| {
            let event = source.next_event().await?;
            Some((event, source))
        });
        return Ok(reply::events(events, is_queued));
    }
    while let Some(chunk) = source.chunks.next().await? {
        source.add(chunk)?;
        source.events.clear();
    }
    let body = source.writer.whole(&source.answer());
    reply::json(&body, source.chunks.into_charge(), read_timeout)
}

enum Stage {
    Start,
    Output,
    Ended,
}

struct Source<W> {
    writer: W,
    chunks: Chunks,
    blocks: Vec<Block>,
    reason: FinishReason,
    events: VecDeque<Value>,
    num_sent: usize,
    stage: Stage,
}

impl<W: BlockWriter> Source<W> {
    async fn next_event(&mut self) -> Option<Event> {
        while self.events.is_empty() && !matches!(self.stage, Stage::Ended) {
            if let Err(failure) = self.advance().await {
                self.events.push_back(self.writer.failed(failure));
                self.stage = Stage::Ended;
            }
        }
        let event = self.events.pop_front()?;
        let event = self.writer.numbered(event, self.num_sent);
        self.num_sent += 1;
        let name = event["type"].as_str().unwrap_or_default();
        Some(Event::default().event(name).data(event.to_string()))
    }

    async fn advance(&mut self) -> Result<(), Failure> {
        if let Stage::Start = self.stage {
            if !self.chunks.has_started() {
                self.chunks.start().await?;
            }
            self.events.extend(self.writer.start(self.chunks.usage));
            self.stage = Stage::Output;
        } else if let Some(chunk) = self.chunks.next().await? {
            self.add(chunk)?;
        } else {
            self.end_block();
            let last_events = self.writer.finish(&self.answer());
            self.events.extend(last_events);
            self.stage = Stage::Ended;
        }
        Ok(())
    }

    fn answer(&self) -> Answer<'_> {
        Answer {
            blocks: &self.blocks,
            reason: &self.reason,
            usage: self.chunks.usage,
        }
    }

    fn add(&mut self, chunk: Chunk) -> Result<(), Failure> {
        let Delta {
            reasoning,
            text,
            calls,
            ..
        } = chunk.delta;
        let mut calls = calls.into_iter().peekable();
        // A piece without an id belongs to the call that is open, so it comes before any text.
        if let Some(piece) = calls.next_if(|piece| piece.id.is_empty()) {
            self.extend_block(&piece.arguments)?;
        }
        for (kind, text) in [(BlockKind::Thought, reasoning), (BlockKind::Text, text)] {
            if !text.is_empty() {
                self.enter(kind)?;
                self.extend_block(&text)?;
            }
        }
        for piece in calls {
            let (id, name) = (piece.id, piece.name);
            self.enter(BlockKind::Call { id, name })?;
            self.extend_block(&piece.arguments)?;
        }
        if let Some(reason) = chunk.finish {
            self.reason = reason;
            // Clients expect an answer to have at least one block.
            if self.blocks.is_empty() {
                self.enter(BlockKind::Text)?;
            }
        }
        Ok(())
    }

    /// Begins a block of this kind, unless that is the one that is open.
    fn enter(&mut self, kind: BlockKind) -> Result<(), Failure> {
        if self.blocks.last().is_some_and(|last| last.kind == kind) {
            return Ok(());
        }
        self.end_block();
        self.chunks.charge().add(BLOCK_BYTES)?;
        let block = Block {
            index: self.blocks.len(),
            kind,
            text: String::new(),
        };
        self.events.extend(self.writer.begin(&block));
        self.blocks.push(block);
        Ok(())
    }

    fn extend_block(&mut self, text: &str) -> Result<(), Failure> {
        if let Some(block) = self.blocks.last_mut().filter(|_| !text.is_empty()) {
            self.chunks.charge().add(Bytes(1) * (COPIES * text.len()))?;
            block.text += text;
            self.events.push_back(self.writer.more(block, text));
        }
        Ok(())
    }

    fn end_block(&mut self) {
        if let Some(block) = self.blocks.last() {
            self.events.extend(self.writer.end(block));
        }
    }
}
