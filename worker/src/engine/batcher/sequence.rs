//! One sequence in the batcher: how far it has come, and which pages it holds.

use plimsoll_units::{PageSize, Pages, Tokens};

use super::{followers, prompt_lookup, snapshots::SnapshotPoints, step::ScheduledSequence};
use crate::{
    engine::{
        generation::Generation,
        job::{Job, Progress, Task},
        sampling::SampledToken,
    },
    memory::{AwaitedPrefix, BlockTables, PagePool},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    /// The sequence holds no pages, because it is new or was preempted.
    Waiting,
    /// The sequence [follows](super::followers) another, and holds only pages that it shares.
    Following,
    /// The sequence holds pages, its own or shared ones, and keeps them until it is preempted.
    Running,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Several tokens are not in the KV cache yet: a prompt, or what a preemption lost.
    Prefill,
    /// Only the latest token is not in the KV cache yet.
    Decode,
    /// A step that rejected a draft has left the recurrent state as it was, so the tokens that it
    /// accepted are computed again.
    Replay,
}

pub(super) struct Sequence<C> {
    pub client: C,
    pub generation: Generation,
    pub status: Status,
    pub block_tables: BlockTables,
    pub snapshot_points: SnapshotPoints,
    /// How many of the sequence's tokens are in the KV cache.
    pub num_computed_tokens: usize,
    /// How many tokens were in the KV cache already when the sequence first ran.
    num_cached_tokens: Option<Tokens>,
    /// Whether a step has kept the old recurrent state since the sequence last lost its pages.
    has_kept_old_state: bool,
    /// Whether the sequence has had all its pages since it began, or last lost them.
    has_started: bool,
    page_size: PageSize,
}

impl<C> Sequence<C> {
    /// A new sequence holds its cached prefix at once, so that nothing evicts it while it waits.
    pub fn new(job: Job, client: C, pool: &PagePool, page_size: PageSize) -> Self {
        let block_tables = pool.empty_tables();
        let mut sequence = Self {
            client,
            snapshot_points: SnapshotPoints::new(&job, block_tables.has_state(), page_size),
            generation: Generation::new(job),
            status: Status::Waiting,
            block_tables,
            num_computed_tokens: 0,
            num_cached_tokens: None,
            has_kept_old_state: false,
            has_started: false,
            page_size,
        };
        sequence.reuse_cached_prefix();
        if sequence.num_computed_tokens > 0 {
            sequence.status = Status::Running;
        }
        sequence
    }

    pub fn job(&self) -> &Job {
        self.generation.job()
    }

    pub fn phase(&self) -> Phase {
        if self.num_pending_tokens() == 1 && self.job().task == Task::Generate {
            Phase::Decode
        } else if self.has_kept_old_state {
            Phase::Replay
        } else {
            Phase::Prefill
        }
    }

    pub fn length(&self) -> Tokens {
        Tokens(self.job().tokens.len())
    }

    pub fn num_computed_pages(&self) -> usize {
        self.num_computed_tokens / self.page_size.get()
    }

    pub fn num_pending_tokens(&self) -> usize {
        self.job().tokens.len() - self.num_computed_tokens
    }

    /// The tokens that the sequence can compute before it needs a row of logits.
    pub fn tokens_before_logits(&self) -> usize {
        self.job().tokens_before_logits() - self.num_computed_tokens
    }

    /// The tokens that are sampled or scored if a step computes this many of the pending tokens.
    pub fn num_samples(&self, num_tokens: usize) -> usize {
        num_tokens.saturating_sub(self.tokens_before_logits())
    }

    /// The rows of logits that a step must give if it computes this many of the pending tokens. A
    /// chunk that samples nothing still has a row for its last token, which shows an overflow.
    pub fn num_logit_rows(&self, num_tokens: usize) -> usize {
        self.num_samples(num_tokens).max(1).min(num_tokens)
    }

    /// Whether the sequence still needs the log-probabilities of prompt tokens.
    pub fn is_scoring(&self) -> bool {
        self.job().unscored > 0
    }

    pub fn pages_needed(&self) -> Pages {
        self.block_tables
            .needed(self.num_computed_tokens, self.pages_spanned())
    }

    /// The longest prefix that the sequence can wait for one of `leaders` to compute.
    pub fn awaited_prefix(&self, leaders: &[Self]) -> Option<AwaitedPrefix> {
        let num_cacheable_pages = self.job().cacheable_prefix().num_full_pages(self.page_size);
        followers::awaited_prefix(
            &self.block_tables,
            self.num_computed_pages(),
            num_cacheable_pages,
            leaders,
        )
    }

    /// The pages that the sequence needs, and that neither it nor one of `leaders` accounts for.
    pub fn pages_missing(&self, leaders: &[Self]) -> Pages {
        match self.awaited_prefix(leaders) {
            Some(prefix) => self
                .block_tables
                .needed_beside(prefix, self.pages_spanned()),
            None => self.pages_needed().saturating_sub(self.block_tables.held()),
        }
    }

    /// Gives up the sequence's own pages, and takes those that its leader has filled so far.
    pub fn follow(&mut self) {
        if self.status == Status::Running {
            self.free_pages();
        }
        self.status = Status::Following;
        self.reuse_cached_prefix();
    }

    /// Takes the pages that the sequence needs to run. If there are too few, a waiting sequence
    /// goes on holding nothing, and any other keeps what it has.
    pub fn allocate_pages(&mut self) -> bool {
        if !self.has_started {
            let prefix = self.generation.job().cacheable_prefix();
            self.block_tables.restore_from_host(prefix);
        }
        self.reuse_cached_prefix();
        let has_pages = self
            .block_tables
            .allocate(self.num_computed_tokens, self.pages_spanned());
        if has_pages {
            self.status = Status::Running;
            self.has_started = true;
        } else if self.status == Status::Waiting {
            self.free_pages();
        }
        has_pages
    }

    /// The full pages stay in the prefix cache, so only what is evicted is computed again.
    pub fn free_pages(&mut self) {
        self.block_tables.free();
        self.num_computed_tokens = 0;
        self.has_kept_old_state = false;
        self.has_started = false;
        self.status = Status::Waiting;
    }

    /// The last token and then up to `max_draft_tokens` draft tokens, if prompt lookup finds any
    /// and there are free pages for them.
    pub fn draft(&mut self, max_draft_tokens: usize) -> Option<Vec<u32>> {
        let job = self.generation.job();
        let tokens = &job.tokens;
        let mut max_draft_tokens = max_draft_tokens.min(job.max_length.0 - tokens.len() - 1);
        if let Some(after) = job.long_rope_after.filter(|_| !job.has_long_rope()) {
            max_draft_tokens = max_draft_tokens.min(after.0 - tokens.len());
        }
        if max_draft_tokens == 0 || !self.generation.can_sample_ahead() {
            return None;
        }
        let draft_tokens = prompt_lookup::propose(tokens, max_draft_tokens);
        let pages = self
            .page_size
            .pages_for(Tokens(tokens.len() + draft_tokens.len()));
        if draft_tokens.is_empty() || !self.block_tables.allocate(self.num_computed_tokens, pages) {
            return None;
        }
        Some([&tokens[self.num_computed_tokens..], draft_tokens].concat())
    }

    /// Takes the sequence's results of a step, and returns whether the sequence goes on.
    pub fn commit(
        &mut self,
        scheduled: &ScheduledSequence,
        mut sampled: Vec<Option<SampledToken>>,
        mut report: impl FnMut(&C, Progress, Tokens),
    ) -> bool {
        let num_cached_tokens = self.note_cached_tokens();
        // Attention weighs a later token by 0, which does not hide its infinity. One overflow can
        // therefore put NaN in the keys and values of the whole chunk, earlier tokens included.
        if sampled.iter().any(Option::is_none) {
            self.block_tables.poison();
        }
        sampled.truncate(self.num_samples(scheduled.num_tokens));

        let mut num_valid_tokens = scheduled.num_tokens;
        if let Some([_, draft_tokens @ ..]) = scheduled.speculation.as_deref() {
            // The first sample that differs from its draft is still right. What follows is not.
            num_valid_tokens = 1 + num_accepted(draft_tokens, &sampled);
            sampled.truncate(num_valid_tokens);
        }

        let had_long_rope = self.job().has_long_rope();
        let mut goes_on = true;
        for token in sampled {
            let progress = self.generation.advance(token);
            goes_on = progress.goes_on();
            report(&self.client, progress, num_cached_tokens);
            if !goes_on {
                break;
            }
        }

        if self.job().has_long_rope() == had_long_rope {
            self.keep_computed(num_valid_tokens, scheduled.num_tokens);
        } else {
            // Every key that the sequence has was rotated for a short sequence.
            self.free_pages();
            self.block_tables.reset();
        }
        goes_on
    }

    /// Like [`commit`](Self::commit), for a sequence that is pooled. Only its last chunk's vector
    /// is its result, but any chunk's shows an overflow.
    pub fn commit_pooled(
        &mut self,
        scheduled: &ScheduledSequence,
        vector: Vec<f32>,
        mut report: impl FnMut(&C, Progress, Tokens),
    ) -> bool {
        let num_cached_tokens = self.note_cached_tokens();
        if !vector.iter().all(|number| number.is_finite()) {
            report(&self.client, Progress::NonFiniteLogits, num_cached_tokens);
            return false;
        }
        self.keep_computed(scheduled.num_tokens, scheduled.num_tokens);
        let goes_on = self.num_pending_tokens() > 0;
        if !goes_on {
            report(&self.client, Progress::Pooled(vector), num_cached_tokens);
        }
        goes_on
    }

    /// The tokens that were in the KV cache before the sequence's first step.
    fn note_cached_tokens(&mut self) -> Tokens {
        let so_far = Tokens(self.num_computed_tokens);
        *self.num_cached_tokens.get_or_insert(so_far)
    }

    /// Records that the first of a step's tokens are in the cache.
    fn keep_computed(&mut self, num_valid_tokens: usize, num_scheduled_tokens: usize) {
        let job = self.generation.job();
        // A sequence may end before its last accepted draft token.
        let num_kept = num_valid_tokens.min(job.tokens.len() - self.num_computed_tokens);
        if num_kept < num_scheduled_tokens && self.block_tables.has_state() {
            // The new state has rejected tokens in it, so the next step starts from the old one.
            self.has_kept_old_state = true;
            return;
        }
        self.num_computed_tokens += num_kept;
        self.block_tables
            .commit(job.prefix(self.num_computed_tokens));
        if self.snapshot_points.contains(self.num_computed_tokens) {
            self.block_tables.take_snapshot();
        }
    }

    fn pages_spanned(&self) -> Pages {
        self.job().pages_spanned(self.page_size)
    }

    fn reuse_cached_prefix(&mut self) {
        let job = self.generation.job();
        // Later sequences compare their pages with all of this one's, not only the cacheable.
        self.block_tables.hash_pages(job.prefix(job.tokens.len()));
        let hit = self
            .block_tables
            .reuse_cached_prefix(job.cacheable_prefix());
        let num_reused = hit.num_pages * self.page_size.get();
        self.num_computed_tokens = self.num_computed_tokens.max(num_reused);
        self.snapshot_points
            .note_branch(num_reused, hit.num_pages_with_kv * self.page_size.get());
    }
}

fn num_accepted(draft_tokens: &[u32], sampled: &[Option<SampledToken>]) -> usize {
    let sampled_ids = sampled.iter().map(|sampled| Some(sampled.as_ref()?.token));
    sampled_ids
        .zip(draft_tokens)
        .take_while(|&(id, &draft)| id == Some(draft))
        .count()
}
