//! Which sequences run in each step, and which wait. A state machine with no tensors and no clock.
//!
//! A sequence holds pages for the tokens that it has, never for those it may generate. When pages
//! run out, the newest sequence gives up its own and is recomputed later. The oldest never does,
//! and every sequence fits the pool alone, so all of them finish.

use plimsoll_plan::units::{PageSize, Pages, Tokens};

use super::sampling::{Draw, Pick, Sampling};
use crate::{
    batch::Chunk,
    memory::{PagePool, PageTable},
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
    max_sequences: usize,
    preemptions: u64,
}

impl<C> Batcher<C> {
    pub fn new(pages: Pages, page_size: PageSize, max_sequences: usize) -> Self {
        Self { sequences: Vec::new(), pool: PagePool::new(pages), page_size, max_sequences, preemptions: 0 }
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

    /// The pages left once every sequence, preempted or not, has what it needs now.
    pub fn spare_pages(&self) -> Pages {
        let owed = |sequence: &Sequence<C>| {
            sequence.pages_needed(self.page_size).saturating_sub(sequence.table.held())
        };
        self.pool.free().saturating_sub(self.sequences.iter().map(owed).sum())
    }

    pub fn spare_sequences(&self) -> usize {
        self.max_sequences - self.sequences.len()
    }

    pub fn has_room_for(&self, job: &Job) -> bool {
        self.spare_sequences() > 0
            && self.page_size.pages_to_run(Tokens(job.tokens.len())) <= self.spare_pages()
    }

    /// Takes a job that there is room for.
    pub fn admit(&mut self, job: Job, client: C) {
        self.sequences.push(Sequence { job, computed: 0, table: self.pool.empty_table(), client });
    }

    /// Drops the sequences whose clients fail the test, which frees their pages.
    pub fn retain(&mut self, mut keep: impl FnMut(&C) -> bool) {
        self.sequences.retain(|sequence| keep(&sequence.client));
    }

    /// Drops the sequences that have a share of `step`, and returns their clients.
    pub fn abandon(&mut self, step: &Step) -> Vec<C> {
        let mut shares = step.0.iter();
        let dropped = self.sequences.extract_if(.., |_| shares.next().is_some_and(|&share| share > 0));
        dropped.map(|sequence| sequence.client).collect()
    }

    /// Plans a step of at most `budget` tokens. Decoding sequences come first, so that a long
    /// prompt never stalls a running stream; prompts share what is left, oldest first.
    pub fn schedule(&mut self, budget: Tokens) -> Step {
        let runnable = self.hand_out_pages();
        let (mut shares, mut left) = (vec![0; runnable], budget.0);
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
    fn hand_out_pages(&mut self) -> usize {
        for index in 0..self.sequences.len() {
            let (older, newer) = self.sequences.split_at_mut(index + 1);
            let sequence = &mut older[index];
            while !sequence.table.grow_to(sequence.pages_needed(self.page_size)) {
                let Some(newest) = newer.iter_mut().rfind(|other| other.table.held() > Pages(0)) else {
                    // It keeps what it has, and waits for an older sequence to end.
                    return index;
                };
                newest.table.clear();
                newest.computed = 0;
                self.preemptions += 1;
            }
        }
        self.sequences.len()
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
    pub fn commit(&mut self, step: Step, picks: Vec<Pick>, mut tell: impl FnMut(&C, Progress)) {
        let (mut shares, mut picks) = (step.0.into_iter(), picks.into_iter());
        self.sequences.retain_mut(|sequence| {
            sequence.computed += shares.next().unwrap_or(0);
            if sequence.pending() > 0 {
                return true;
            }
            let progress = sequence.take(picks.next().flatten());
            tell(&sequence.client, progress);
            matches!(progress, Progress::Token(_))
        });
    }
}
