//! One step's input, laid out for a backend.

use std::{iter, ops::Range};

use plimsoll_units::PageSize;
use tch::{Device, Kind, Tensor};

use crate::{
    Error, Result,
    backend::AdapterRows,
    image::Tile,
    memory::{BlockTable, NeededPages, PageId, StatePages},
};

/// The tokens that one sequence has in a step: a piece of its prompt, or its latest token.
#[derive(Debug, Clone, Copy, Default)]
pub struct Chunk<'a> {
    pub tokens: &'a [u32],
    /// The position of `tokens[0]`. Earlier positions are already in the cache.
    pub start: usize,
    /// One table for each cache group.
    pub block_tables: &'a [BlockTable],
    pub state: StatePages<'a>,
    /// Whether the sequence takes LongRoPE's frequencies for long sequences.
    pub has_long_rope: bool,
    /// The index of the sequence's LoRA adapter among those of the model.
    pub adapter: Option<usize>,
    /// The step must give the logits that follow this many of the chunk's last tokens.
    pub logit_rows: usize,
    /// The sequence's image tiles. Those that the chunk reaches are encoded.
    pub tiles: &'a [Tile],
    /// The position at which the second text of a pair begins.
    pub second_text: Option<usize>,
}

impl<'a> Chunk<'a> {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }

    /// The pages that the chunk attends to in one cache group.
    pub fn needed_pages(&self, group: usize) -> Result<NeededPages<'a>> {
        let table = self.block_tables.get(group);
        let pages = table.and_then(|table| table.needed_for(self.positions(), PageSize::DEFAULT));
        pages.ok_or_else(|| Error::Torch("a block table lacks a page that a step needs".to_owned()))
    }
}

/// The runs of a step's rows that have an adapter. Neighbouring chunks with the same one are one run.
pub fn adapter_rows(chunks: &[Chunk]) -> Vec<AdapterRows> {
    let mut runs = Vec::new();
    let mut end = 0;
    for alike in chunks.chunk_by(|one, next| one.adapter == next.adapter) {
        let start = end;
        end += alike.iter().map(|chunk| chunk.tokens.len()).sum::<usize>();
        if let Some(adapter) = alike[0].adapter {
            runs.push(AdapterRows {
                adapter,
                rows: start..end,
            });
        }
    }
    runs
}

/// A chunk's place in a batch.
#[derive(Debug, Clone)]
pub struct Span {
    /// The chunk's rows among the step's tokens.
    pub rows: Range<usize>,
    /// The position of the first row.
    pub start: usize,
    /// A page of the [layer's cache](crate::memory::StageCache::layer) for each page number of the
    /// sequence, up to that of the last row.
    ///
    /// The first needed page stands in for those behind a window. Attention gives them a weight of
    /// 0, which would not hide a NaN in a page that another sequence has taken since.
    pub pages: Vec<PageId>,
    /// See [`StatePages`].
    pub state_source: Vec<PageId>,
    pub state_target: Vec<PageId>,
    pub has_long_rope: bool,
    pub second_text: Option<usize>,
}

impl Span {
    /// The number of positions up to and including that of the last row.
    pub fn context(&self) -> usize {
        self.start + self.rows.len()
    }
}

/// The chunks of a step, end to end, as the layers of one cache group see them. Every tensor here
/// comes from one upload.
pub struct Batch {
    pub spans: Vec<Span>,
    pub page_size: PageSize,
    /// `[tokens]`, i32.
    pub token_ids: Tensor,
    /// `[tokens]`, i32.
    pub positions: Tensor,
    /// `[tokens]`, i64: page × page size + place in the page.
    pub slot_mapping: Tensor,
    /// `[sequences, most pages]`, i32, padded with page 0.
    pub block_table: Tensor,
    /// i64: the pages of the pool whose first slot this step writes.
    pub fresh_pages: Option<Tensor>,
    /// i32: the rows whose logits are wanted.
    pub logit_rows: Tensor,
}

impl Batch {
    /// The batch for a [cache of one layer](crate::memory::KvCache::of_one_layer).
    pub fn of_one_layer(chunks: &[Chunk], device: Device) -> Result<Self> {
        Self::upload(chunks, 0, 1, device)
    }

    /// `layers_per_cell` is that of the cache group.
    pub fn upload(
        chunks: &[Chunk],
        group: usize,
        layers_per_cell: usize,
        device: Device,
    ) -> Result<Self> {
        let page_size = PageSize::DEFAULT;
        let spans = spans(chunks, group, layers_per_cell)?;
        let table_width = spans.iter().map(|span| span.pages.len()).max().unwrap_or(0);

        let mut lists = Lists::default();
        for (span, chunk) in spans.iter().zip(chunks) {
            lists.add(span, chunk, page_size, table_width);
        }
        for page in &mut lists.fresh_pages {
            *page /= layers_per_cell as i32;
        }
        let in_order = [
            lists.token_ids,
            lists.positions,
            lists.slot_mapping,
            lists.block_table,
            lists.fresh_pages,
            lists.logit_rows,
        ];
        let [
            token_ids,
            positions,
            slot_mapping,
            block_table,
            fresh_pages,
            logit_rows,
        ] = upload_together(&in_order, device)?;

        let fresh_pages = if fresh_pages.numel() > 0 {
            Some(fresh_pages.f_to_kind(Kind::Int64)?)
        } else {
            None
        };
        Ok(Self {
            token_ids,
            positions,
            slot_mapping: slot_mapping.f_to_kind(Kind::Int64)?,
            block_table: block_table.f_view([spans.len() as i64, table_width as i64])?,
            fresh_pages,
            logit_rows,
            spans,
            page_size,
        })
    }

    /// For each token, 1 if it is in a pair's second text, and otherwise 0.
    pub fn token_types(&self) -> Vec<i32> {
        let mut types = Vec::new();
        for span in &self.spans {
            let second_text = span.second_text.unwrap_or(usize::MAX);
            let positions = span.start..span.context();
            types.extend(positions.map(|position| i32::from(position >= second_text)));
        }
        types
    }

    pub fn tokens(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }
}

fn spans(chunks: &[Chunk], group: usize, layers_per_cell: usize) -> Result<Vec<Span>> {
    let mut spans = Vec::new();
    let mut first_row = 0;
    for chunk in chunks {
        let rows = first_row..first_row + chunk.tokens.len();
        first_row = rows.end;
        let needed = chunk.needed_pages(group)?;
        let stand_ins = iter::repeat_n(&needed.pages[0], needed.first_number);
        let in_layer = |page: &PageId| PageId::at(page.index() * layers_per_cell);
        spans.push(Span {
            rows,
            start: chunk.start,
            pages: stand_ins.chain(needed.pages).map(in_layer).collect(),
            state_source: chunk.state.source.to_vec(),
            state_target: chunk.state.target.to_vec(),
            has_long_rope: chunk.has_long_rope,
            second_text: chunk.second_text,
        });
    }
    Ok(spans)
}

/// The contents of a batch's tensors, on the host.
#[derive(Default)]
struct Lists {
    token_ids: Vec<i32>,
    positions: Vec<i32>,
    slot_mapping: Vec<i32>,
    block_table: Vec<i32>,
    fresh_pages: Vec<i32>,
    logit_rows: Vec<i32>,
}

impl Lists {
    fn add(&mut self, span: &Span, chunk: &Chunk, page_size: PageSize, table_width: usize) {
        for (&token, position) in chunk.tokens.iter().zip(chunk.positions()) {
            let page = span.pages[position / page_size.get()].index();
            let offset = position % page_size.get();
            self.token_ids.push(token as i32);
            self.positions.push(position as i32);
            self.slot_mapping
                .push((page * page_size.get() + offset) as i32);
            if offset == 0 {
                self.fresh_pages.push(page as i32);
            }
        }

        let row_end = self.block_table.len() + table_width;
        self.block_table
            .extend(span.pages.iter().map(|page| page.0 as i32));
        self.block_table.resize(row_end, 0);

        let logit_rows = span.rows.end - chunk.logit_rows..span.rows.end;
        self.logit_rows.extend(logit_rows.map(|row| row as i32));
    }
}

/// Copies the lists to the device in one transfer, and returns a view of each.
fn upload_together<const N: usize>(lists: &[Vec<i32>; N], device: Device) -> Result<[Tensor; N]> {
    let joined = Tensor::f_from_slice(&lists.concat())?.f_to_device(device)?;
    let mut views = Vec::new();
    let mut start = 0;
    for list in lists {
        views.push(joined.f_narrow(0, start, list.len() as i64)?);
        start += list.len() as i64;
    }
    let views = views.try_into();
    views.map_err(|_| Error::Torch("a batch has lost one of its lists".to_owned()))
}
