//! Shares a step's budget of tokens, rows of logits and image tiles among the sequences.

use plimsoll_plan::StepLimits;
use plimsoll_units::Tokens;

use super::sequence::{Phase, Sequence, Status};
use crate::image::{Tile, overlapping};

/// The work of one step. It is valid until the batcher next changes.
#[derive(Debug)]
pub struct Step {
    /// An entry for each sequence in the order of rank, as far as they have their pages.
    pub(super) scheduled: Vec<ScheduledSequence>,
    pub has_prefill: bool,
    /// Whether the step is one input of an encoder, which no shorter step could take.
    pub is_indivisible: bool,
    /// The image tiles that must be encoded before the forward pass.
    pub tiles: Vec<ScheduledTile>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct ScheduledSequence {
    /// The tokens that the sequence computes. With 0, it sits this step out.
    pub num_tokens: usize,
    /// If the sequence speculates, these are its tokens: the last real one, and then the draft.
    pub speculation: Option<Vec<u32>>,
}

#[derive(Debug)]
pub struct ScheduledTile {
    /// The index of the tile's sequence, where the first in rank has 0.
    pub sequence_index: usize,
    pub tile: Tile,
}

impl Step {
    pub fn tokens(&self) -> Tokens {
        Tokens(
            self.scheduled
                .iter()
                .map(|scheduled| scheduled.num_tokens)
                .sum(),
        )
    }
}

pub(super) struct StepBuilder<'a, C> {
    /// The sequences that have their pages or follow another, in the order of rank.
    sequences: &'a mut [Sequence<C>],
    step: Step,
    token_budget: usize,
    /// A step has as many rows of logits as it may have sequences. One row is set aside for each
    /// sequence that generates. These are the others, for scored prompts and for draft tokens.
    logit_row_budget: usize,
    max_tiles: usize,
}

impl<'a, C> StepBuilder<'a, C> {
    pub fn new(sequences: &'a mut [Sequence<C>], limits: StepLimits) -> Self {
        let num_generating = sequences
            .iter()
            .filter(|sequence| !sequence.is_scoring())
            .count();
        Self {
            step: Step {
                scheduled: vec![ScheduledSequence::default(); sequences.len()],
                has_prefill: false,
                is_indivisible: false,
                tiles: Vec::new(),
            },
            sequences,
            token_budget: limits.tokens.0,
            logit_row_budget: limits.sequences - num_generating,
            max_tiles: limits.tiles(),
        }
    }

    /// Replays come second, because each takes several tokens.
    pub fn schedule_decodes(&mut self) {
        for phase in [Phase::Decode, Phase::Replay] {
            for index in 0..self.sequences.len() {
                if self.runs_in(index, phase) {
                    self.schedule_chunk(index);
                }
            }
        }
    }

    /// Prompts take the remaining tokens in chunks, in the order of rank.
    pub fn schedule_prefills(&mut self) {
        for index in 0..self.sequences.len() {
            if self.token_budget == 0 {
                break;
            }
            if !self.runs_in(index, Phase::Prefill) {
                continue;
            }
            if self.sequences[index].job().is_for_encoder() {
                self.schedule_whole(index);
            } else {
                self.schedule_chunk(index);
            }
            self.step.has_prefill |= self.step.scheduled[index].num_tokens > 0;
        }
    }

    /// Draft tokens get the tokens and the rows of logits that nothing else wants.
    pub fn schedule_drafts(&mut self, max_draft_tokens: usize) {
        let mut budget = self.token_budget.min(self.logit_row_budget);
        for (sequence, scheduled) in self.sequences.iter_mut().zip(&mut self.step.scheduled) {
            if scheduled.num_tokens == 1
                && sequence.phase() == Phase::Decode
                && let Some(tokens) = sequence.draft(max_draft_tokens.min(budget))
            {
                budget -= tokens.len() - 1;
                scheduled.num_tokens = tokens.len();
                scheduled.speculation = Some(tokens);
            }
        }
    }

    pub fn finish(self) -> Step {
        self.step
    }

    /// A follower runs in no phase, because it has no pages to write to.
    fn runs_in(&self, index: usize, phase: Phase) -> bool {
        let sequence = &self.sequences[index];
        sequence.status == Status::Running && sequence.phase() == phase
    }

    /// Gives a sequence all its tokens, or none. The first always gets them, even from a budget
    /// that recovery has cut, because every planned step holds an encoder's longest input.
    fn schedule_whole(&mut self, index: usize) {
        let num_tokens = self.sequences[index].num_pending_tokens();
        let is_first = !self.step.has_prefill;
        if is_first || num_tokens <= self.token_budget {
            self.token_budget = self.token_budget.saturating_sub(num_tokens);
            self.step.scheduled[index].num_tokens = num_tokens;
            self.step.is_indivisible = is_first;
        }
    }

    /// Gives a sequence as many of its pending tokens as every budget allows.
    fn schedule_chunk(&mut self, index: usize) {
        let sequence = &self.sequences[index];
        let mut num_tokens = sequence.num_pending_tokens().min(self.token_budget);
        if let Some(max_chunk) = sequence.block_tables.max_chunk() {
            num_tokens = num_tokens.min(max_chunk.0);
        }
        if let Some(to_snapshot) = sequence
            .snapshot_points
            .tokens_to_next(sequence.num_computed_tokens)
        {
            num_tokens = num_tokens.min(to_snapshot);
        }
        if sequence.is_scoring() {
            if self.logit_row_budget == 0 {
                return;
            }
            num_tokens = num_tokens.min(sequence.tokens_before_logits() + self.logit_row_budget);
        }
        let num_tokens = self.schedule_tiles(index, num_tokens);

        let sequence = &self.sequences[index];
        if sequence.is_scoring() {
            self.logit_row_budget -= sequence.num_logit_rows(num_tokens);
        }
        self.token_budget -= num_tokens;
        self.step.scheduled[index].num_tokens = num_tokens;
    }

    /// Schedules the tiles that a chunk of `num_tokens` reaches. Returns the chunk's length, which
    /// now ends before the first tile that the step has no time to encode.
    fn schedule_tiles(&mut self, sequence_index: usize, num_tokens: usize) -> usize {
        let sequence = &self.sequences[sequence_index];
        let start = sequence.num_computed_tokens;
        for tile in overlapping(&sequence.job().tiles, start..start + num_tokens) {
            let is_scheduled = self
                .step
                .tiles
                .iter()
                .any(|other| other.tile.is_shared_with(tile));
            if tile.is_encoded() || is_scheduled {
                continue;
            }
            if self.step.tiles.len() == self.max_tiles {
                return tile.positions.start.saturating_sub(start);
            }
            self.step.tiles.push(ScheduledTile {
                sequence_index,
                tile: tile.clone(),
            });
        }
        num_tokens
    }
}
