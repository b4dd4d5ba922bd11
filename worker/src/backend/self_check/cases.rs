//! Runs one kernel of a backend on random inputs, which depend only on the arguments.

use plimsoll_kernels::blocks::{BlockLayout, BlockPanels, PanelWriter};
use plimsoll_model::config::{Bits, DeltaHeads, Heads, QuantScheme};
use plimsoll_plan::StateLayout;
use plimsoll_units::{CacheSpec, PageSize, Pages};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tch::{Device, Kind, Tensor};

use crate::{
    Result,
    backend::{AttentionInput, Backend, DeltaInput, ExpertRows, Layout, Matrix},
    batch::{Batch, Chunk},
    memory::{BlockTable, KvCache, PageId, StatePages},
    scalar::scalar,
    weights::{Blocks, Floats, HostMatrix, quantize},
};

/// The attention outputs of a run of steps, each of which lists the new tokens of every sequence.
/// The cache and the outputs start as NaN.
pub fn attention(
    backend: &dyn Backend,
    heads: Heads,
    has_sinks: bool,
    steps: &[&[usize]],
) -> Result<Vec<f32>> {
    let layout = backend.layout();
    let page_size = PageSize::DEFAULT;
    let sequences = steps.iter().map(|step| step.len()).max().unwrap_or(0);
    let longest: usize = steps.iter().filter_map(|step| step.iter().max()).sum();
    let pages_each = longest.div_ceil(page_size.get());
    // The pages are interleaved and backwards, so that a kernel has to follow the table.
    let table = |sequence| {
        let page = |number| PageId::at(number * sequences + sequence);
        let pages = (0..pages_each).rev().map(page).collect();
        [BlockTable::new(CacheSpec::Full, pages)]
    };
    let tables: Vec<_> = (0..sequences).map(table).collect();
    let cache = KvCache::of_one_layer(heads.kv_width(), Pages(pages_each * sequences), layout)?;
    let mut layer = cache.stages()[0].tensors[0].shallow_clone();
    let _ = layer.f_fill_tensor_(&scalar(f32::NAN)?)?;

    let tokens = vec![0; longest];
    let mut inputs = Inputs::new(backend);
    let sinks = inputs.floats(heads.query, 4.0)?;
    let mut lengths = vec![0; sequences];
    let mut results = Vec::new();
    for step in steps {
        let mut chunks = Vec::new();
        for ((&new, length), block_tables) in step.iter().zip(&mut lengths).zip(&tables) {
            chunks.push(Chunk {
                tokens: &tokens[..new],
                start: *length,
                block_tables,
                ..Chunk::default()
            });
            *length += new;
        }
        let batch = Batch::of_one_layer(&chunks, layout.device)?;
        // Scores spread widely, so that a wrong or missing key moves the result.
        let qkv_shape = [batch.tokens(), heads.projected(), heads.dim];
        let qkv = inputs.activations(&qkv_shape, 2.0)?;
        let out = inputs.unwritten(&[batch.tokens(), heads.query, heads.dim])?;
        if let Some(pages) = &batch.fresh_pages {
            cache.clear_pages(pages)?;
        }
        let input = AttentionInput {
            heads,
            qkv: &qkv,
            sinks: has_sinks.then_some(&sinks),
            cache: &layer,
        };
        backend.attend(&input, &batch, &out)?;
        results.extend(read(&out)?);
    }
    Ok(results)
}

/// Like [`attention`], for the gated delta rule.
pub fn delta_rule(
    backend: &dyn Backend,
    heads: DeltaHeads,
    steps: &[&[usize]],
) -> Result<Vec<f32>> {
    /// This divides no real head, so that heads start in the middle of pages.
    const ROWS_PER_PAGE: usize = 11;
    let layout = StateLayout::new(heads, ROWS_PER_PAGE, 1);
    let sequences = steps.iter().map(|step| step.len()).max().unwrap_or(0);
    let longest: usize = steps.iter().filter_map(|step| step.iter().max()).sum();
    let pages: Vec<_> = (0..2 * sequences * layout.pages_per_layer)
        .rev()
        .map(PageId::at)
        .collect();
    let copies: Vec<_> = pages.chunks(layout.pages_per_layer).collect();
    let block_tables = [BlockTable::new(CacheSpec::Full, vec![PageId(0); longest])];
    let tokens = vec![0; longest];

    let mut inputs = Inputs::new(backend);
    let cache = inputs.floats(pages.len() * ROWS_PER_PAGE * heads.key_dim, 1.0)?;
    let cache = cache
        .f_view([pages.len() as i64, -1])?
        .f_fill_tensor_(&scalar(f32::NAN)?)?;
    let conv1d = inputs.floats(heads.conv_width() * heads.taps, 1.0)?;
    let a_log = inputs.floats(heads.value, 1.0)?;
    let dt_bias = inputs.floats(heads.value, 5.0)?;

    let mut lengths = vec![0; sequences];
    let mut turns = vec![0; sequences];
    let mut results = Vec::new();
    for step in steps {
        let mut chunks = Vec::new();
        for (sequence, &new) in step.iter().enumerate() {
            chunks.push(Chunk {
                tokens: &tokens[..new],
                start: lengths[sequence],
                block_tables: &block_tables,
                state: StatePages {
                    source: copies[2 * sequence + turns[sequence]],
                    target: copies[2 * sequence + 1 - turns[sequence]],
                },
                ..Chunk::default()
            });
            lengths[sequence] += new;
            turns[sequence] ^= 1;
        }
        let batch = Batch::of_one_layer(&chunks, backend.layout().device)?;
        let input = DeltaInput {
            heads,
            projected: &inputs.activations(&[batch.tokens(), heads.projected_width()], 2.0)?,
            conv1d: &conv1d,
            a_log: &a_log,
            dt_bias: &dt_bias,
            cache: &cache,
            layout,
            first_page: 0,
        };
        results.extend(read(&backend.delta_rule(&input, &batch)?)?);
    }
    Ok(results)
}

/// A grouped matmul by matrices of blocks with biases, and then the rows of another such
/// matrix. `tokens` has the rows that each expert gets.
pub fn block_experts(
    backend: &dyn Backend,
    tokens: &[usize],
    layout: BlockLayout,
) -> Result<Vec<f32>> {
    let BlockLayout { rows, columns, .. } = layout;
    let mut inputs = Inputs::new(backend);
    let mut matrices = backend.expert_matrices();
    let mut groups = Vec::new();
    let mut end = 0;
    for (expert, &count) in tokens.iter().enumerate() {
        inputs.with_blocks(layout, |matrix| matrices.insert(expert, matrix))?;
        if count > 0 {
            let rows = end..end + count;
            groups.push(ExpertRows { expert, rows });
        }
        end += count;
    }
    let biases = inputs
        .floats(tokens.len() * rows, 1.0)?
        .f_view([-1, rows as i64])?;
    let x = inputs.activations(&[end, columns], 1.0)?;
    let mut results = read(&matrices.multiply(&x, &groups, Some(&biases))?)?;
    let table = random_blocks(backend, layout)?;
    results.extend(rows_last_first(backend, &*table, rows)?);
    Ok(results)
}

pub fn random_blocks(backend: &dyn Backend, layout: BlockLayout) -> Result<Box<dyn Matrix>> {
    Inputs::new(backend).with_blocks(layout, |matrix| backend.matrix(matrix))
}

/// Returns the matmul of `[tokens, columns]` by `[rows, columns]ᵀ`. If the matrix could be an
/// embedding table, its rows follow, last first.
pub fn matmuls(
    backend: &dyn Backend,
    [tokens, rows, columns]: [usize; 3],
    scheme: Option<QuantScheme>,
) -> Result<Vec<f32>> {
    let mut inputs = Inputs::new(backend);
    let weight = inputs.weights(&[rows, columns], (columns as f32).sqrt().recip())?;
    let floats = Floats {
        rows,
        columns,
        read: &|rows| Ok(weight.f_narrow(0, rows.start as i64, rows.len() as i64)?),
    };
    let matrix = backend.matrix(match scheme {
        Some(scheme) => HostMatrix::Quantized(quantize(&floats, &[rows], scheme)?),
        None => HostMatrix::Floats(&floats),
    })?;
    let mut results = read(&matrix.multiply(&inputs.activations(&[tokens, columns], 1.0)?)?)?;
    if scheme.is_none_or(|scheme| scheme.bits == Bits::Eight) {
        results.extend(rows_last_first(backend, &*matrix, rows)?);
    }
    Ok(results)
}

fn rows_last_first(backend: &dyn Backend, table: &dyn Matrix, rows: usize) -> Result<Vec<f32>> {
    let ids: Vec<i32> = (0..rows as i32).rev().collect();
    let ids = Tensor::f_from_slice(&ids)?.f_to_device(backend.layout().device)?;
    read(&table.select(&ids)?)
}

fn read(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor
        .f_to_device(Device::Cpu)?
        .f_to_kind(Kind::Float)?
        .f_view(-1)?
        .try_into()?)
}

/// Random tensors that every backend's types hold exactly.
struct Inputs {
    layout: Layout,
    rng: SmallRng,
}

impl Inputs {
    fn new(backend: &dyn Backend) -> Self {
        Self {
            layout: backend.layout(),
            rng: SmallRng::seed_from_u64(0),
        }
    }

    fn weights(&mut self, shape: &[usize], bound: f32) -> Result<Tensor> {
        let values: Vec<f32> = (0..shape.iter().product())
            .map(|_| self.rng.random_range(-bound..bound))
            .collect();
        Ok(Tensor::f_from_slice(&values)?
            .f_reshape(signed(shape))?
            .f_to_kind(self.layout.weights)?)
    }

    /// Gives a random matrix of blocks to `upload`.
    fn with_blocks<M>(
        &mut self,
        layout: BlockLayout,
        upload: impl FnOnce(HostMatrix) -> Result<M>,
    ) -> Result<M> {
        let bound = (layout.columns as f32).sqrt().recip();
        let whole = BlockPanels::random(&layout, bound, &mut self.rng);
        let read = |index: usize, panel: PanelWriter| {
            for (own, all) in [(panel.codes, &whole.codes), (panel.levels, &whole.levels)] {
                own.copy_from_slice(&all[index * own.len()..][..own.len()]);
            }
            Ok(())
        };
        upload(HostMatrix::Blocks(Blocks {
            layout,
            read: &read,
        }))
    }

    fn activations(&mut self, shape: &[usize], bound: f32) -> Result<Tensor> {
        Ok(self
            .weights(shape, bound)?
            .f_to_kind(self.layout.activations)?
            .f_to_device(self.layout.device)?)
    }

    fn floats(&mut self, length: usize, bound: f32) -> Result<Tensor> {
        let floats = self.weights(&[length], bound)?.f_to_kind(Kind::Float)?;
        Ok(floats.f_to_device(self.layout.device)?)
    }

    fn unwritten(&self, shape: &[usize]) -> Result<Tensor> {
        let options = (self.layout.activations, self.layout.device);
        let mut tensor = Tensor::f_empty(signed(shape), options)?;
        Ok(tensor.f_fill_tensor_(&scalar(f32::NAN)?)?)
    }
}

fn signed(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}
