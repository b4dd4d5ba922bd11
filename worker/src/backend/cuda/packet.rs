//! All that the kernels are told of a step, joined so that it crosses to the GPU in one copy.
//!
//! The parts of a packet are, in order:
//!
//! 1. For each cache group, the rows and attention's tasks.
//! 2. Each sequence's run of rows, if the model has recurrent state.
//! 3. The indices of the rows whose logits are wanted.
//! 4. The sampling requests.
//! 5. The lists of pages: block tables, and those of recurrent state.
//! 6. The requests' edits and masks.
//!
//! The first four are padded to the step's shape, so every part that a kernel is pointed at starts
//! at the same place whenever a graph is replayed.

use bytemuck::{Pod, Zeroable};
use plimsoll_kernels::{
    Ptr,
    sizes::{REQUEST_WORDS, ROW_WORDS, RUN_WORDS, TASK_WORDS},
    step::{AttentionMetadata, NONE, Request, Row, Run, Sequence, Task},
};
use plimsoll_plan::{CacheGroup, CacheGroups, buffers};
use plimsoll_units::Pages;

use crate::{Error, Result, batch::Chunk, memory::PageId};

/// What is the same for all steps in one workspace.
#[derive(Debug, Clone)]
pub struct PacketLimits {
    cache_groups: Vec<CacheGroup>,
    /// The pages of one copy of a sequence's recurrent state.
    state_pages: Pages,
    splits: usize,
}

impl PacketLimits {
    pub fn new(groups: &CacheGroups, max_sequences: usize) -> Self {
        Self {
            cache_groups: groups.groups().to_vec(),
            state_pages: groups.state().pages(),
            splits: buffers::split_capacity(max_sequences),
        }
    }

    fn runs_for(&self, sequences: usize) -> usize {
        if self.state_pages > Pages(0) {
            sequences
        } else {
            0
        }
    }
}

/// What a step's kernels are launched for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepShape {
    pub tokens: usize,
    pub logit_rows: usize,
    /// The attention tasks of one layer.
    pub tasks: usize,
    /// The most splits that those tasks may have.
    pub splits: usize,
    pub runs: usize,
    /// The most tokens that one sequence has.
    pub longest_run: usize,
    cache_groups: usize,
}

impl StepShape {
    /// A shape that holds any decode step of up to this many rows.
    pub fn of_graph(limits: &PacketLimits, rows: usize) -> Self {
        let query_groups = limits.cache_groups.iter().map(|group| group.query_group);
        let query_group = query_groups.max().unwrap_or(1);
        Self {
            tokens: rows,
            logit_rows: rows,
            tasks: buffers::decode_task_capacity(query_group, rows, limits.splits),
            splits: limits.splits,
            runs: limits.runs_for(rows),
            longest_run: 1,
            cache_groups: limits.cache_groups.len(),
        }
    }

    fn group_start(&self, group: usize) -> usize {
        (ROW_WORDS * self.tokens + TASK_WORDS * self.tasks) * group
    }

    fn runs_start(&self) -> usize {
        self.group_start(self.cache_groups)
    }

    fn logit_indices_start(&self) -> usize {
        self.runs_start() + RUN_WORDS * self.runs
    }

    fn requests_start(&self) -> usize {
        self.logit_indices_start() + self.logit_rows
    }

    /// The words before the lists of pages.
    pub fn fixed_words(&self) -> usize {
        self.requests_start() + REQUEST_WORDS * self.logit_rows
    }

    /// The rows of the groups differ only in their slots and their splits.
    pub fn rows_in(&self, packet: Ptr<u32>, group: usize) -> Ptr<Row> {
        packet.at(self.group_start(group)).cast()
    }

    pub fn tasks_in(&self, packet: Ptr<u32>, group: usize) -> Ptr<Task> {
        self.rows_in(packet, group).at(self.tokens).cast()
    }

    pub fn runs_in(&self, packet: Ptr<u32>) -> Ptr<Run> {
        packet.at(self.runs_start()).cast()
    }

    pub fn logit_indices_in(&self, packet: Ptr<u32>) -> Ptr<u32> {
        packet.at(self.logit_indices_start())
    }

    pub fn requests_in(&self, packet: Ptr<u32>) -> Ptr<Request> {
        packet.at(self.requests_start()).cast()
    }

    pub fn page_lists_in(&self, packet: Ptr<u32>) -> Ptr<u32> {
        packet.at(self.fixed_words())
    }
}

pub struct Packet {
    pub shape: StepShape,
    words: Vec<u32>,
    /// Where the edits and masks start.
    lists_end: usize,
}

impl Packet {
    /// A packet with no sampling requests yet. With `graph_rows`, it is padded for that graph.
    pub fn new(
        chunks: &[Chunk],
        limits: &PacketLimits,
        graph_rows: Option<usize>,
        cache_size: Pages,
    ) -> Result<Self> {
        let mut schedules = Vec::new();
        for (index, group) in limits.cache_groups.iter().enumerate() {
            let sequences = chunks
                .iter()
                .map(|chunk| sequence_of(chunk, index, group, cache_size));
            let sequences: Vec<_> = sequences.collect::<Result<_>>()?;
            schedules.push(AttentionMetadata::new(
                &sequences,
                group.query_group,
                limits.splits,
            ));
        }

        let mut logit_indices = logit_indices(chunks);
        let num_tasks = schedules.iter().map(|schedule| schedule.tasks.len());
        let lengths = chunks.iter().map(|chunk| chunk.tokens.len());
        let shape = match graph_rows {
            Some(rows) => StepShape::of_graph(limits, rows),
            None => StepShape {
                tokens: lengths.clone().sum(),
                logit_rows: logit_indices.len(),
                tasks: num_tasks.max().unwrap_or(0),
                splits: limits.splits,
                runs: limits.runs_for(chunks.len()),
                longest_run: lengths.max().unwrap_or(0),
                cache_groups: limits.cache_groups.len(),
            },
        };
        // Each row that pads a graph stands for itself, so that no two blocks of the last norm
        // write the same row.
        logit_indices.extend(logit_indices.len() as u32..shape.logit_rows as u32);

        let mut words = Vec::with_capacity(shape.fixed_words());
        let mut page_lists = Vec::new();
        for mut schedule in schedules {
            for task in &mut schedule.tasks {
                task.block_table = task.block_table.wrapping_add(page_lists.len() as u32);
            }
            page_lists.extend(schedule.block_tables);
            append_padded(&mut words, schedule.rows, shape.tokens, Row::PADDING);
            append_padded(&mut words, schedule.tasks, shape.tasks, Task::zeroed());
        }
        if shape.runs > 0 {
            let runs = runs(chunks, limits.state_pages, cache_size, &mut page_lists)?;
            append_padded(&mut words, runs, shape.runs, Run::zeroed());
        }
        words.extend(logit_indices);
        append_padded(&mut words, Vec::new(), shape.logit_rows, Request::PADDING);
        words.extend(page_lists);
        Ok(Self {
            shape,
            lists_end: words.len(),
            words,
        })
    }

    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// Takes the sampling requests out, with their edits and masks.
    pub fn clear_requests(&mut self) {
        self.words.truncate(self.lists_end);
        self.requests().fill(Request::PADDING);
    }

    /// One request for each row of logits.
    pub fn requests(&mut self) -> &mut [Request] {
        let range = self.shape.requests_start()..self.shape.fixed_words();
        bytemuck::cast_slice_mut(&mut self.words[range])
    }

    /// Adds edits or a mask, and returns where they start.
    pub fn append(&mut self, words: &[u32]) -> u32 {
        let start = self.words.len();
        self.words.extend(words);
        start as u32
    }
}

fn sequence_of<'a>(
    chunk: &Chunk<'a>,
    group_index: usize,
    group: &CacheGroup,
    cache_size: Pages,
) -> Result<Sequence<'a>> {
    let needed = chunk.needed_pages(group_index)?;
    Ok(Sequence {
        tokens: chunk.tokens,
        start: chunk.start,
        first_page: needed.first_number,
        pages: checked(needed.pages, cache_size)?,
        has_long_rope: chunk.has_long_rope,
        is_bidirectional: group.is_bidirectional,
        second_text: chunk.second_text,
    })
}

/// Adds the pages of each chunk's state to `page_lists`, and returns the runs that point there.
fn runs(
    chunks: &[Chunk],
    state_pages: Pages,
    cache_size: Pages,
    page_lists: &mut Vec<u32>,
) -> Result<Vec<Run>> {
    let mut add_list = |pages: &[PageId]| {
        if pages.len() != state_pages.0 {
            return Err(Error::Torch(
                "a sequence lacks the pages of its state".to_owned(),
            ));
        }
        let start = page_lists.len() as u32;
        page_lists.extend(checked(pages, cache_size)?);
        Ok(start)
    };
    let mut runs = Vec::new();
    let mut first_row = 0;
    for chunk in chunks {
        let rows = chunk.tokens.len() as u32;
        runs.push(Run {
            first_row,
            rows,
            source: if chunk.start == 0 {
                NONE
            } else {
                add_list(chunk.state.source)?
            },
            target: add_list(chunk.state.target)?,
        });
        first_row += rows;
    }
    Ok(runs)
}

/// Kernels do not check page numbers, so that is done here.
fn checked(pages: &[PageId], cache_size: Pages) -> Result<Vec<u32>> {
    if pages.iter().any(|page| page.index() >= cache_size.0) {
        let problem = "a step names pages that the KV cache does not have";
        return Err(Error::Torch(problem.to_owned()));
    }
    Ok(pages.iter().map(|page| page.0).collect())
}

fn logit_indices(chunks: &[Chunk]) -> Vec<u32> {
    let mut indices = Vec::new();
    let mut end = 0;
    for chunk in chunks {
        end += chunk.tokens.len() as u32;
        indices.extend(end - chunk.logit_rows as u32..end);
    }
    indices
}

fn append_padded<T: Pod>(words: &mut Vec<u32>, mut records: Vec<T>, count: usize, padding: T) {
    records.resize(count, padding);
    words.extend_from_slice(bytemuck::cast_slice(&records));
}
