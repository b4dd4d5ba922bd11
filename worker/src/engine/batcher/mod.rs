//! Continuous batching: which sequences run in each step, and which wait. This is a state machine
//! with no tensors and no clock.
//!
//! A sequence holds pages for the tokens that it has, never for those that it may generate. When
//! pages run out, the last sequence in rank is preempted and recomputed later. The first never is,
//! and every sequence fits the pool alone, so all of them finish. Sequences rank in the order of
//! their arrival, unless their scheduler says that one outranks others.
//!
//! [`Batcher::schedule`] moves pages: it allocates them, shares cached ones and preempts. Only
//! [`Batcher::commit`] gives a sequence new tokens, so a step that fails can be scheduled again.

mod followers;
mod prompt_lookup;
mod sequence;
mod snapshots;
mod step;

use std::mem;

use plimsoll_plan::StepLimits;
use plimsoll_units::{CacheSpec, PageSize, Pages, Tokens};

pub use self::step::{ScheduledTile, Step};
use self::{
    sequence::{Phase, Sequence, Status},
    step::{ScheduledSequence, StepBuilder},
};
use super::{
    job::{Job, Progress},
    sampling::{SampleRequest, SampledToken, Sampling},
};
use crate::{
    batch::Chunk,
    memory::{PageMoves, PagePool},
};

/// The sequences of a worker, each with a client `C` that is told of its progress.
pub struct Batcher<C> {
    /// The waiting and the running sequences together, in the order of rank.
    sequences: Vec<Sequence<C>>,
    pool: PagePool,
    page_size: PageSize,
    /// The most draft tokens for one sequence in one step.
    max_draft_tokens: usize,
    preemptions: u64,
}

impl<C> Batcher<C> {
    /// The batcher's pool has no pages until it is resized. `state_pages` are those of one copy of
    /// a sequence's recurrent state.
    pub fn new(page_size: PageSize, cache_groups: &[CacheSpec], state_pages: Pages) -> Self {
        Self {
            sequences: Vec::new(),
            pool: PagePool::new(page_size, cache_groups, state_pages),
            page_size,
            max_draft_tokens: 0,
            preemptions: 0,
        }
    }

    #[must_use]
    pub fn with_draft_tokens(self, max_draft_tokens: usize) -> Self {
        Self {
            max_draft_tokens,
            ..self
        }
    }

    pub fn pool(&self) -> &PagePool {
        &self.pool
    }

    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    pub fn clients(&self) -> impl ExactSizeIterator<Item = &C> {
        self.sequences.iter().map(|sequence| &sequence.client)
    }

    pub fn is_idle(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn num_decoding(&self) -> usize {
        self.sequences
            .iter()
            .filter(|sequence| sequence.phase() != Phase::Prefill)
            .count()
    }

    /// The pages with which every sequence, waiting or running, would have what it needs now. A
    /// prefix that several of them share counts once, even if it has not been computed yet.
    pub fn demand(&self) -> Pages {
        let mut demand = self.pool.held();
        for (index, sequence) in self.sequences.iter().enumerate() {
            demand = demand + sequence.pages_missing(&self.sequences[..index]);
        }
        demand
    }

    /// The pages that the first sequence in rank needs. No step can run in a smaller pool.
    pub fn first_need(&self) -> Pages {
        self.sequences
            .first()
            .map_or(Pages(0), Sequence::pages_needed)
    }

    /// The pages that each sequence needs, if it runs alone.
    pub fn needs(&self) -> impl Iterator<Item = Pages> {
        self.sequences.iter().map(Sequence::pages_needed)
    }

    /// What admitting a job would add to the [demand](Self::demand).
    pub fn cost_of(&self, job: &Job) -> Pages {
        let pages_spanned = job.pages_spanned(self.page_size);
        let cacheable = job.cacheable_prefix();
        let mut tables = self.pool.empty_tables();
        let from_cache = tables.cost_of_starting(cacheable, pages_spanned);
        let num_cacheable_pages = cacheable.num_full_pages(self.page_size);
        match followers::awaited_prefix(&tables, 0, num_cacheable_pages, &self.sequences) {
            Some(prefix) => from_cache.min(tables.needed_beside(prefix, pages_spanned)),
            None => from_cache,
        }
    }

    /// Adds a sequence that is last in rank.
    pub fn admit(&mut self, job: Job, client: C) {
        self.admit_ahead_of(job, client, |_| false);
    }

    /// Adds a sequence in the rank of the first that it outranks. Each of those moves to the rank
    /// of the next, so that no other sequence loses its rank to the new one.
    pub fn admit_ahead_of(&mut self, job: Job, client: C, outranks: impl Fn(&C) -> bool) {
        let mut unranked = Sequence::new(job, client, &self.pool, self.page_size);
        for sequence in &mut self.sequences {
            if outranks(&sequence.client) {
                mem::swap(sequence, &mut unranked);
            }
        }
        self.sequences.push(unranked);
    }

    /// Drops the sequences whose clients fail the test, which frees their pages.
    pub fn retain(&mut self, mut keep: impl FnMut(&C) -> bool) {
        self.sequences.retain(|sequence| keep(&sequence.client));
    }

    /// Drops one sequence and returns its client. The first in rank has index 0.
    pub fn remove(&mut self, index: usize) -> Option<C> {
        (index < self.sequences.len()).then(|| self.sequences.remove(index).client)
    }

    /// Drops the sequences that would not fit a pool of this size alone, and returns their clients.
    pub fn remove_larger_than(&mut self, pages: Pages) -> Vec<C> {
        self.sequences
            .extract_if(.., |sequence| sequence.pages_needed() > pages)
            .map(|sequence| sequence.client)
            .collect()
    }

    /// Preempts the running sequence that is last in rank, unless that is the first of all.
    pub fn preempt_last(&mut self) -> bool {
        let preemptions_before = self.preemptions;
        while self.free_last_from(1) {
            if self.preemptions > preemptions_before {
                return true;
            }
        }
        false
    }

    /// Resizes the pool, and preempts as far as that takes. The caller must then make the moves in
    /// the KV cache.
    #[must_use]
    pub fn resize(&mut self, pages: Pages) -> PageMoves {
        while self.pool.held() > pages {
            if !self.free_last_from(0) {
                break;
            }
        }
        let moves = self.pool.resize(pages);
        for sequence in &mut self.sequences {
            sequence.block_tables.follow(&moves);
        }
        moves
    }

    /// Plans a step. Decodes come first, so that a long prompt never stalls a running stream.
    pub fn schedule(&mut self, limits: StepLimits) -> Step {
        let num_runnable = self.allocate_pages(limits.sequences);
        let mut builder = StepBuilder::new(&mut self.sequences[..num_runnable], limits);
        builder.schedule_decodes();
        builder.schedule_prefills();
        builder.schedule_drafts(self.max_draft_tokens);
        builder.finish()
    }

    /// Whether the next step is expected to be this one again, one token later. A stop token may
    /// still end a sequence. The next step writes over the recurrent state that this one reads.
    pub fn will_repeat(&self, step: &Step) -> bool {
        if self.max_draft_tokens > 0 || step.scheduled.len() < self.sequences.len() {
            return false;
        }
        self.sequences
            .iter()
            .zip(&step.scheduled)
            .all(|(sequence, scheduled)| {
                let job = sequence.job();
                scheduled.num_tokens == 1
                    && sequence.phase() == Phase::Decode
                    && sequence.generation.can_sample_ahead()
                    && !sequence.block_tables.has_shared_state()
                    && job.tokens.len() + 1 < job.max_length.0
            })
    }

    /// The chunks that the model must compute for `step`, and a request for each row of logits.
    pub fn model_inputs<'a>(&'a self, step: &'a Step) -> (Vec<Chunk<'a>>, Vec<SampleRequest<'a>>) {
        let mut chunks = Vec::new();
        let mut requests = Vec::new();
        for (sequence, scheduled) in self.sequences.iter().zip(&step.scheduled) {
            if scheduled.num_tokens == 0 {
                continue;
            }
            let start = sequence.num_computed_tokens;
            let tokens = match &scheduled.speculation {
                Some(tokens) => tokens,
                None => &sequence.job().tokens[start..start + scheduled.num_tokens],
            };
            let logit_rows = sequence.num_logit_rows(scheduled.num_tokens);
            chunks.push(Chunk {
                tokens,
                start,
                block_tables: sequence.block_tables.tables(),
                state: sequence.block_tables.state(),
                has_long_rope: sequence.job().has_long_rope(),
                adapter: sequence.job().adapter,
                logit_rows,
                tiles: &sequence.job().tiles,
                second_text: sequence.job().second_text(),
            });
            if sequence.num_samples(scheduled.num_tokens) > 0 {
                requests.extend(sequence.generation.sample_requests().take(logit_rows));
            } else {
                // Nobody reads this token. Its row only shows whether the chunk overflowed.
                requests.push(SampleRequest::plain(Sampling::GREEDY, start + tokens.len()));
            }
        }
        (chunks, requests)
    }

    /// Records a step that succeeded, with a result for each of its sample requests. A step that
    /// failed needs no undoing. `report` also gets the tokens that came from the prefix cache.
    pub fn commit(
        &mut self,
        step: Step,
        sampled: Vec<Option<SampledToken>>,
        mut report: impl FnMut(&C, Progress, Tokens),
    ) {
        let mut sampled = sampled.into_iter();
        self.commit_each(step, |sequence, scheduled| {
            let num_rows = sequence.num_logit_rows(scheduled.num_tokens);
            let own = sampled.by_ref().take(num_rows).collect();
            sequence.commit(scheduled, own, &mut report)
        });
    }

    /// Like [`commit`](Self::commit), for a model that pools. There is a vector for each chunk.
    pub fn commit_pooled(
        &mut self,
        step: Step,
        vectors: Vec<Vec<f32>>,
        mut report: impl FnMut(&C, Progress, Tokens),
    ) {
        let mut vectors = vectors.into_iter();
        self.commit_each(step, |sequence, scheduled| {
            let own = vectors.next().unwrap_or_default();
            sequence.commit_pooled(scheduled, own, &mut report)
        });
    }

    /// Calls `commit` for each sequence that was in the step, and drops those that do not go on.
    fn commit_each(
        &mut self,
        step: Step,
        mut commit: impl FnMut(&mut Sequence<C>, &ScheduledSequence) -> bool,
    ) {
        let mut all_scheduled = step.scheduled.iter();
        self.sequences
            .retain_mut(|sequence| match all_scheduled.next() {
                Some(scheduled) if scheduled.num_tokens > 0 => commit(sequence, scheduled),
                _ => true,
            });

        // Followers take the new pages now, before an allocation evicts those that a leader let go.
        for sequence in &mut self.sequences {
            if sequence.status == Status::Following {
                sequence.follow();
            }
        }
    }

    /// Gives the sequences their pages in the order of rank, and preempts later ones to find them.
    /// Returns how many sequences, from the first on, have all that they need for now.
    fn allocate_pages(&mut self, max_sequences: usize) -> usize {
        let num_candidates = self.sequences.len().min(max_sequences);
        for index in 0..num_candidates {
            let leaders = &self.sequences[..index];
            if let Some(prefix) = self.sequences[index].awaited_prefix(leaders) {
                let leader = &mut self.sequences[prefix.leader_index];
                leader
                    .snapshot_points
                    .add(prefix.num_pages * self.page_size.get());
                self.sequences[index].follow();
                continue;
            }
            while !self.sequences[index].allocate_pages() {
                if !self.free_last_from(index + 1) {
                    // This sequence, and all later ones, wait for an earlier one to end.
                    return index;
                }
            }
        }
        num_candidates
    }

    /// Frees the pages of the last sequence that may hold any. A follower loses no work by that, so
    /// only a running sequence counts as preempted.
    fn free_last_from(&mut self, first_index: usize) -> bool {
        let mut candidates = self.sequences.iter_mut().skip(first_index);
        let Some(last) = candidates.rfind(|sequence| sequence.status != Status::Waiting) else {
            return false;
        };
        if last.status == Status::Running {
            self.preemptions += 1;
        }
        last.free_pages();
        true
    }
}
