//! Steps on the cuda backend: one upload, the kernels or their graph, one download and one wait.
//!
//! While a batch only decodes, the next step is queued before this one is waited for, and reads its
//! tokens on the GPU, where this one sampled them. So the GPU works while the host commits, streams
//! and schedules. If the next step turns out to be another, the queued one is thrown away. That is
//! harmless, because it wrote only to the slots of tokens that no sequence had yet, and any later
//! write to them is queued behind it. Of recurrent state, it wrote over the copy that the step
//! before it had finished with.
#![allow(unsafe_code)]

use std::{collections::HashMap, iter};

use plimsoll_kernels::{
    Graph, KernelGroup, Transfer,
    ops::Sample,
    sizes::{RESULT_WORDS, SAMPLER_BLOCKS},
    step::{self, FROM_LAST_STEP},
};
use plimsoll_plan::{Buffers, StageDevice, StepLimits, buffers};
use tch::Tensor;

use super::{
    forward::Forward,
    sampling::{
        SampleRequest, SampledToken,
        gpu::{fill_requests, from_record, to_record},
    },
};
use crate::{
    Error, Result,
    backend::cuda::{Launcher, Packet, PacketLimits, StepShape, Workspace, address_of},
    batch::Chunk,
    image::overlapping,
    memory::{PageId, StatePages},
    model::KernelStep,
};

/// A workspace, and all that depends on its addresses. It must be dropped before the weights are.
pub(super) struct GpuSteps {
    pub limits: StepLimits,
    packet_limits: PacketLimits,
    /// Two steps can be under way. Transfers are dropped first, because that waits for the GPU.
    transfers: [Box<dyn Transfer>; 2],
    /// The index of the latest step's transfer.
    latest: usize,
    /// The graphs, by their number of rows.
    graphs: HashMap<usize, Box<dyn Graph>>,
    workspace: Workspace,
    /// The fields above are the main GPU's. A split model has these too.
    other_gpus: Vec<OtherGpu>,
    /// The sequences of the latest step, if it was queued ahead and nobody has asked for it yet.
    ahead: Vec<Decode>,
}

/// A GPU that only runs layers. Its transfer is dropped first, as the main one's are.
struct OtherGpu {
    transfer: Box<dyn Transfer>,
    workspace: Workspace,
}

/// All that decides what one sequence gets from a decode step.
#[derive(PartialEq)]
struct Decode {
    token: u32,
    position: usize,
    /// The pages that attention reads, in each cache group.
    pages: Vec<Vec<PageId>>,
    state_source: Vec<PageId>,
    state_target: Vec<PageId>,
    has_long_rope: bool,
    request: step::Request,
}

impl Decode {
    /// Returns `None` for work that cannot be queued ahead. Edits and masks depend on the token
    /// before, so a request that has them cannot.
    fn of(chunk: &Chunk, request: &SampleRequest, vocabulary: usize) -> Option<Self> {
        let depends_on_tokens =
            !request.edits.is_empty() || request.has_mask() || request.given.is_some();
        if depends_on_tokens || !is_decode(chunk) {
            return None;
        }
        let groups = 0..chunk.block_tables.len();
        Some(Self {
            token: chunk.tokens[0],
            position: chunk.start,
            pages: groups
                .map(|group| Some(chunk.needed_pages(group).ok()?.pages.to_vec()))
                .collect::<Option<_>>()?,
            state_source: chunk.state.source.to_vec(),
            state_target: chunk.state.target.to_vec(),
            has_long_rope: chunk.has_long_rope,
            request: to_record(request, vocabulary),
        })
    }
}

/// Whether a graph could run the chunk.
fn is_decode(chunk: &Chunk) -> bool {
    chunk.tokens.len() == 1
        && chunk.adapter.is_none()
        && chunk.logit_rows == 1
        && overlapping(chunk.tiles, chunk.positions()).is_empty()
}

impl GpuSteps {
    pub fn new(forward: Forward, limits: StepLimits) -> Result<Self> {
        let sizes = Buffers::new(forward.model, forward.target, limits);
        let mut other_gpus = Vec::new();
        for (gpu, backend) in forward.gpus.iter().zip(forward.backends).skip(1) {
            other_gpus.push(OtherGpu {
                transfer: gpu.transfer()?,
                workspace: Workspace::allocate(&sizes, backend.layout())?,
            });
        }
        let gpu = forward.main_gpu();
        Ok(Self {
            limits,
            packet_limits: PacketLimits::new(forward.cache.groups(), limits.sequences),
            workspace: Workspace::allocate(&sizes, forward.backends[0].layout())?,
            transfers: [gpu.transfer()?, gpu.transfer()?],
            latest: 0,
            graphs: HashMap::new(),
            other_gpus,
            ahead: Vec::new(),
        })
    }

    pub fn has_step_ahead(&self) -> bool {
        !self.ahead.is_empty()
    }

    /// A sequence is recognised by its pages, so a step that was queued ahead must not be claimed
    /// after pages have moved.
    pub fn discard_step_ahead(&mut self) {
        self.ahead.clear();
    }

    /// Builds the graphs that steps would otherwise build as they need them.
    pub fn build_graphs(&mut self, forward: Forward) -> Result<()> {
        for rows in buffers::graph_sizes(self.limits.sequences) {
            self.build_graph(forward, rows)?;
        }
        Ok(())
    }

    pub fn drop_graphs(&mut self) {
        self.graphs.clear();
    }

    /// Runs a forward pass alone. The logits lie in the workspace until the next step.
    pub fn logits(&mut self, forward: Forward, chunks: &[Chunk]) -> Result<Option<Tensor>> {
        let packet = self.begin(forward, chunks, None)?;
        self.upload(&packet)?;
        let launcher = Launcher::immediate(forward.main_gpu());
        self.forward(&launcher, forward, chunks, packet.shape)
    }

    /// Samples a token for each request. With `will_repeat`, the caller expects each sequence to
    /// decode that token next.
    pub fn step(
        &mut self,
        forward: Forward,
        chunks: &[Chunk],
        requests: &[SampleRequest],
        will_repeat: bool,
    ) -> Result<Vec<Option<SampledToken>>> {
        let vocabulary = forward.model.vocab_size;
        let rows = match self.claim_step_ahead(chunks, requests, vocabulary) {
            Some(rows) => rows,
            None => {
                self.queue(forward, chunks, requests)?;
                (0..requests.len()).collect()
            }
        };
        let own_transfer = self.latest;
        let mut ahead = Vec::new();
        if will_repeat && forward.can_queue_ahead() {
            match self.queue_ahead(forward, chunks, requests, &rows) {
                // Returning the error would have this step run again, but the step that was partly
                // queued may have written over the recurrent state that this one reads.
                Err(Error::OutOfMemory(_)) => {}
                outcome => ahead = outcome?,
            }
        }

        let records: &[step::SampleResult] =
            bytemuck::cast_slice(self.transfers[own_transfer].wait()?);
        for (decode, &row) in ahead.iter_mut().zip(&rows) {
            decode.token = records[row].token;
        }
        self.ahead = ahead;
        let read = |(row, request)| from_record(&records[row], request, vocabulary);
        Ok(rows.into_iter().zip(requests).map(read).collect())
    }

    /// Returns each chunk's row in the step that was queued ahead, if that step has them all. It
    /// may also have sequences that have ended since.
    fn claim_step_ahead(
        &mut self,
        chunks: &[Chunk],
        requests: &[SampleRequest],
        vocabulary: usize,
    ) -> Option<Vec<usize>> {
        if !self.has_step_ahead() || chunks.len() != requests.len() {
            return None;
        }
        let mut queued = std::mem::take(&mut self.ahead).into_iter().enumerate();
        let mut rows = Vec::new();
        for (chunk, request) in chunks.iter().zip(requests) {
            let wanted = Decode::of(chunk, request, vocabulary)?;
            let (row, _) = queued.find(|(_, decode)| *decode == wanted)?;
            rows.push(row);
        }
        Some(rows)
    }

    /// Queues the step after this one, if it can be known. `rows` say where this step's sampled
    /// tokens are on the GPU.
    fn queue_ahead(
        &mut self,
        forward: Forward,
        chunks: &[Chunk],
        requests: &[SampleRequest],
        rows: &[usize],
    ) -> Result<Vec<Decode>> {
        if !chunks.iter().all(is_decode) {
            return Ok(Vec::new());
        }
        let placeholders: Vec<_> = rows
            .iter()
            .map(|&row| [FROM_LAST_STEP | row as u32])
            .collect();
        let mut next_chunks = Vec::new();
        let mut next_requests = Vec::new();
        let mut ahead = Vec::new();
        for ((chunk, request), tokens) in chunks.iter().zip(requests).zip(&placeholders) {
            let next_chunk = Chunk {
                tokens,
                start: chunk.start + 1,
                state: StatePages {
                    source: chunk.state.target,
                    target: chunk.state.source,
                },
                ..*chunk
            };
            let next_request = SampleRequest {
                position: request.position + 1,
                ..*request
            };
            match Decode::of(&next_chunk, &next_request, forward.model.vocab_size) {
                Some(decode) => ahead.push(decode),
                None => return Ok(Vec::new()),
            }
            next_chunks.push(next_chunk);
            next_requests.push(next_request);
        }
        self.queue(forward, &next_chunks, &next_requests)?;
        Ok(ahead)
    }

    /// Queues a whole step, with the download of its sampled tokens.
    fn queue(
        &mut self,
        forward: Forward,
        chunks: &[Chunk],
        requests: &[SampleRequest],
    ) -> Result<()> {
        let graph_rows = if chunks.iter().all(is_decode) && forward.loaded.uses_graphs {
            buffers::graph_sizes(self.limits.sequences).find(|&rows| rows >= chunks.len())
        } else {
            None
        };
        let mut packet = self.begin(forward, chunks, graph_rows)?;
        let vocabulary = forward.model.vocab_size;
        let capacity = self.workspace.packet.capacity::<u32>();
        // The forward pass does not wait for masks, so that they are computed while the GPU works.
        let num_ready = requests
            .iter()
            .take_while(|request| request.is_ready())
            .count();
        let ready = &requests[..num_ready];
        let mut num_sampled = fill_requests(&mut packet, ready, 0, vocabulary, capacity);
        self.upload(&packet)?;

        let launcher = Launcher::immediate(forward.main_gpu());
        let logits = match graph_rows {
            Some(rows) => {
                self.build_graph(forward, rows)?;
                if let Some(inputs) = forward.loaded.model.look_up_per_layer(chunks)? {
                    self.workspace.per_layer_inputs.fill(&inputs)?;
                }
                // SAFETY: the graph's weights and buffers outlive it, and the packet has its shape.
                unsafe { self.graphs[&rows].launch()? };
                Some(self.workspace.output.matrix(rows, vocabulary)?)
            }
            None => self.forward_and_sample(&launcher, forward, chunks, packet.shape)?,
        };
        if let Some(logits) = logits {
            // Further rounds sample the requests whose masks were not ready, or did not fit.
            while num_sampled < requests.len() {
                num_sampled =
                    fill_requests(&mut packet, requests, num_sampled, vocabulary, capacity);
                self.upload(&packet)?;
                self.sample(&launcher, &logits, packet.shape)?;
            }
        }

        let records = self
            .workspace
            .results
            .array::<step::SampleResult>(requests.len())?;
        let num_words = RESULT_WORDS * requests.len();
        // SAFETY: the buffer has that many records, and outlives the transfer.
        unsafe { self.transfers[self.latest].start_download(records.cast(), num_words)? };
        Ok(())
    }

    /// Starts a new latest step, and makes its packet.
    fn begin(
        &mut self,
        forward: Forward,
        chunks: &[Chunk],
        graph_rows: Option<usize>,
    ) -> Result<Packet> {
        self.discard_step_ahead();
        self.latest = 1 - self.latest;
        let others = self.other_gpus.iter_mut().map(|gpu| &mut gpu.workspace);
        for (index, workspace) in iter::once(&mut self.workspace).chain(others).enumerate() {
            if let Some(slabs) = forward.cache.slabs_on(StageDevice::Own(index)) {
                workspace.update_slab_table(slabs.addresses())?;
            }
        }
        Packet::new(
            chunks,
            &self.packet_limits,
            graph_rows,
            forward.cache.pages(),
        )
    }

    fn upload(&mut self, packet: &Packet) -> Result<()> {
        let main = (&mut self.transfers[self.latest], &self.workspace);
        let others = self.other_gpus.iter_mut();
        let others = others.map(|gpu| (&mut gpu.transfer, &gpu.workspace));
        for (transfer, workspace) in iter::once(main).chain(others) {
            let buffer = workspace.packet.array(packet.words().len())?;
            // SAFETY: the buffer has that many words, and outlives the transfer.
            unsafe { transfer.upload(packet.words(), buffer)? };
        }
        Ok(())
    }

    fn build_graph(&mut self, forward: Forward, rows: usize) -> Result<()> {
        if self.graphs.contains_key(&rows) {
            return Ok(());
        }
        let shape = StepShape::of_graph(&self.packet_limits, rows);
        let graph = Launcher::record(forward.main_gpu(), |launcher| {
            self.forward_and_sample(launcher, forward, &[], shape)?;
            Ok(())
        })?;
        self.graphs.insert(rows, graph);
        Ok(())
    }

    /// `launcher` is the main GPU's.
    fn forward(
        &self,
        launcher: &Launcher,
        forward: Forward,
        chunks: &[Chunk],
        shape: StepShape,
    ) -> Result<Option<Tensor>> {
        let gpus = forward.gpus[1..].iter();
        let launchers: Vec<_> = gpus.map(|gpu| Launcher::immediate(&**gpu)).collect();
        let workspaces = self.other_gpus.iter().map(|gpu| &gpu.workspace);
        let others = launchers.iter().zip(workspaces);
        let mut steps = Vec::new();
        for (launcher, workspace) in iter::once((launcher, &self.workspace)).chain(others) {
            steps.push(KernelStep {
                launcher,
                workspace,
                target: forward.target,
                shape,
            });
        }
        forward.run(chunks, &steps)
    }

    fn forward_and_sample(
        &self,
        launcher: &Launcher,
        forward: Forward,
        chunks: &[Chunk],
        shape: StepShape,
    ) -> Result<Option<Tensor>> {
        if !forward.target.runs(KernelGroup::Sample) {
            return Err(Error::Torch("the sampling kernel is disabled".to_owned()));
        }
        let logits = self.forward(launcher, forward, chunks, shape)?;
        if let Some(logits) = &logits {
            self.sample(launcher, logits, shape)?;
        }
        Ok(logits)
    }

    fn sample(&self, launcher: &Launcher, logits: &Tensor, shape: StepShape) -> Result<()> {
        let workspace = &self.workspace;
        let vocabulary = logits.size2()?.1 as usize;
        let scratch_length = shape.logit_rows.min(SAMPLER_BLOCKS) * vocabulary;
        let packet = workspace.packet.array(shape.fixed_words())?;
        let kernel = Sample {
            logits: address_of(logits),
            requests: shape.requests_in(packet),
            words: packet,
            scratch: workspace.input.array(scratch_length)?,
            results: workspace.results.array(shape.logit_rows)?,
            request_count: shape.logit_rows as u32,
            vocabulary: vocabulary as u32,
        };
        // SAFETY: each buffer's extent has been checked, and the service admits only tokens that
        // are in the vocabulary.
        unsafe { launcher.launch(kernel) }
    }
}
