//! Which sequences run in each step, and which wait. A state machine with no tensors and no clock.
//!
//! A sequence holds pages for the tokens that it has, never for those it may generate. When pages
//! run out, the newest sequence gives up its own and is recomputed later. The oldest never does,
//! and every sequence fits the pool alone, so all of them finish.

use plimsoll_plan::{
    cost::StepLimits,
    units::{PageSize, Pages, Tokens},
};

use super::sampling::{Draw, Pick, Sampling};
use crate::{
    batch::Chunk,
    memory::{Moves, PagePool, PageTable},
};

/// A sequence to continue. `tokens` is not empty, and is shorter than `max_length`, which fits the pool.
#[derive(Debug, Clone)]
pub struct Job {
    pub tokens: Vec<u32>,
    pub max_length: Tokens,
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
}

/// What a step did for a sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Token(u32),
    StopToken(u32),
    /// The token that reached `max_length`.
    LastToken(u32),
    NonFiniteLogits,
}

/// The tokens that each sequence computes in one step. It lasts until the batcher next changes.
#[derive(Debug)]
pub struct Step(Vec<usize>);

impl Step {
    pub fn tokens(&self) -> Tokens {
        Tokens(self.0.iter().sum())
    }
}

struct Sequence<C> {
    job: Job,
    /// How many of its tokens are in the cache.
    computed: usize,
    /// How many were there already when it first ran.
    cached: Option<Tokens>,
    table: PageTable,
    client: C,
}

impl<C> Sequence<C> {
    fn pending(&self) -> usize {
        self.job.tokens.len() - self.computed
    }

    fn pages_needed(&self, page_size: PageSize) -> Pages {
        page_size.pages_to_run(Tokens(self.job.tokens.len()))
    }

    fn take_pages(&mut self, page_size: PageSize) -> bool {
        let needed = self.pages_needed(page_size);
        let was_waiting = self.table.held() == Pages(0);
        // The last token is always computed, because only that gives its logits.
        let reused = self.table.reuse(&self.job.tokens[..self.job.tokens.len() - 1]);
        self.computed = self.computed.max(reused);
        let has_pages = self.table.grow_to(needed);
        if was_waiting && !has_pages {
            self.give_up_pages();
        }
        has_pages
    }

    fn give_up_pages(&mut self) {
        self.table.clear();
        self.computed = 0;
    }

    fn take(&mut self, pick: Pick) -> Progress {
        let Some(token) = pick else { return Progress::NonFiniteLogits };
        self.job.tokens.push(token);
        if self.job.stop_tokens.contains(&token) {
            Progress::StopToken(token)
        } else if Tokens(self.job.tokens.len()) >= self.job.max_length {
            Progress::LastToken(token)
        } else {
            Progress::Token(token)
        }
    }
}

/// The sequences of a worker, each with a client `C` to tell of its progress.
pub struct Batcher<C> {
    /// Oldest first.
    sequences: Vec<Sequence<C>>,
    pool: PagePool,
    page_size: PageSize,
    preemptions: u64,
}

impl<C> Batcher<C> {
    /// Its pool has no pages until it is resized.
    pub fn new(page_size: PageSize) -> Self {
        Self { sequences: Vec::new(), pool: PagePool::new(page_size), page_size, preemptions: 0 }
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

    /// The pages with which every sequence, preempted or not, would have what it needs now.
    pub fn demand(&self) -> Pages {
        let owed = |sequence: &Sequence<C>| {
            sequence.pages_needed(self.page_size).saturating_sub(sequence.table.held())
        };
        self.pool.held() + self.sequences.iter().map(owed).sum()
    }

    /// No step can run in a pool that is smaller than this.
    pub fn oldest_need(&self) -> Pages {
        self.sequences.first().map_or(Pages(0), |oldest| oldest.pages_needed(self.page_size))
    }

    pub fn admit(&mut self, job: Job, client: C) {
        self.sequences.push(Sequence {
            job,
            computed: 0,
            cached: None,
            table: self.pool.empty_table(),
            client,
        });
    }

    /// Drops the sequences whose clients fail the test, which frees their pages.
    pub fn retain(&mut self, mut keep: impl FnMut(&C) -> bool) {
        self.sequences.retain(|sequence| keep(&sequence.client));
    }

    pub fn remove_oldest(&mut self) -> Option<C> {
        (!self.is_idle()).then(|| self.sequences.remove(0).client)
    }

    /// Drops the sequences that would not fit a pool of this size even alone, and returns their clients.
    pub fn remove_larger_than(&mut self, pages: Pages) -> Vec<C> {
        let too_large =
            self.sequences.extract_if(.., |sequence| sequence.pages_needed(self.page_size) > pages);
        too_large.map(|sequence| sequence.client).collect()
    }

    /// Takes the pages of the newest sequence that has any, unless that is the oldest.
    pub fn preempt_newest(&mut self) -> bool {
        self.preempt_newest_from(1)
    }

    /// Resizes the pool, preempting as far as it must. The moves must then be made in the KV cache.
    #[must_use]
    pub fn resize(&mut self, pages: Pages) -> Moves {
        while self.pool.held() > pages && self.preempt_newest_from(0) {}
        let moves = self.pool.resize(pages);
        self.sequences.iter_mut().for_each(|sequence| sequence.table.follow(&moves));
        moves
    }

    /// Plans a step. Decoding sequences come first, so that a long prompt never stalls a running
    /// stream; prompts share what is left, oldest first.
    pub fn schedule(&mut self, limits: StepLimits) -> Step {
        let runnable = self.hand_out_pages(limits.sequences);
        let (mut shares, mut left) = (vec![0; runnable], limits.tokens.0);
        for decoding in [true, false] {
            for (sequence, share) in self.sequences.iter().zip(&mut shares) {
                if (sequence.pending() == 1) == decoding {
                    *share = sequence.pending().min(left);
                    left -= *share;
                }
            }
        }
        Step(shares)
    }

    /// Returns how many sequences, from the oldest on, have all the pages that they need.
    fn hand_out_pages(&mut self, most: usize) -> usize {
        let count = self.sequences.len().min(most);
        for index in 0..count {
            while !self.sequences[index].take_pages(self.page_size) {
                if !self.preempt_newest_from(index + 1) {
                    // It keeps what it has, and waits for an older sequence to end.
                    return index;
                }
            }
        }
        count
    }

    /// Its full pages stay in the prefix cache, so what is not needed meanwhile is not computed again.
    fn preempt_newest_from(&mut self, first: usize) -> bool {
        let mut candidates = self.sequences.iter_mut().skip(first);
        let Some(newest) = candidates.rfind(|sequence| sequence.table.held() > Pages(0)) else {
            return false;
        };
        newest.give_up_pages();
        self.preemptions += 1;
        true
    }

    /// What the model must compute for `step`, and a draw for each chunk that wants logits.
    pub fn work(&self, step: &Step) -> (Vec<Chunk<'_>>, Vec<Draw>) {
        let (mut chunks, mut draws) = (Vec::new(), Vec::new());
        for (sequence, &share) in self.sequences.iter().zip(&step.0).filter(|(_, share)| **share > 0) {
            let Sequence { job, computed, table, .. } = sequence;
            let wants_logits = share == sequence.pending();
            let tokens = &job.tokens[*computed..computed + share];
            chunks.push(Chunk { tokens, start: *computed, pages: table.pages(), wants_logits });
            draws.extend(wants_logits.then_some(Draw { sampling: job.sampling, position: job.tokens.len() }));
        }
        (chunks, draws)
    }

    /// Records a step that succeeded, with a pick for each draw. A step that failed needs no undoing.
    /// Clients are also told how many of their tokens came from the prefix cache.
    pub fn commit(&mut self, step: Step, picks: Vec<Pick>, mut tell: impl FnMut(&C, Progress, Tokens)) {
        let (mut shares, mut picks) = (step.0.into_iter(), picks.into_iter());
        self.sequences.retain_mut(|sequence| {
            let share = shares.next().unwrap_or(0);
            if share > 0 {
                sequence.cached.get_or_insert(Tokens(sequence.computed));
            }
            sequence.computed += share;
            sequence.table.record(&sequence.job.tokens[..sequence.computed]);
            if sequence.pending() > 0 {
                return true;
            }
            let progress = sequence.take(picks.next().flatten());
            tell(&sequence.client, progress, sequence.cached.unwrap_or_default());
            matches!(progress, Progress::Token(_))
        });
    }
}
