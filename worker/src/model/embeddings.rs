//! From a step's tokens to the start of the residual stream.

use plimsoll_kernels::ops::TableIndex;
use plimsoll_model::ResolvedModel;
use tch::Tensor;

use super::{
    loader::Loader,
    ops::Ops,
    parts::{AddedTable, Linear},
    per_layer::PerLayerEmbeddings,
};
use crate::{Result, batch::Chunk, image::overlapping};

pub struct Embeddings {
    pub embed_tokens: Linear,
    multiplier: f32,
    added_tables: Vec<AddedTable>,
    pub per_layer: Option<PerLayerEmbeddings>,
}

impl Embeddings {
    /// If the embeddings are `loaded` on another device already, their host's part is kept.
    pub fn load(loader: &Loader, model: &ResolvedModel, loaded: Option<&Self>) -> Result<Self> {
        let embed_tokens = Linear::load_table(loader, &model.embed_tokens)?;
        let mut added_tables = Vec::new();
        for (table, index) in [
            (&model.embed_token_types, TableIndex::TokenType),
            (&model.embed_positions, TableIndex::Position),
        ] {
            if let Some(table) = table {
                added_tables.push(AddedTable::load(loader, table, index)?);
            }
        }
        let earlier = loaded.and_then(|loaded| loaded.per_layer.as_ref());
        let per_layer = match (&model.per_layer_embeddings, earlier) {
            (Some(embeddings), Some(earlier)) => Some(earlier.moved(loader, embeddings)?),
            (Some(embeddings), None) => Some(PerLayerEmbeddings::load(loader, embeddings)?),
            (None, _) => None,
        };
        Ok(Self {
            embed_tokens,
            multiplier: model.embedding_multiplier,
            added_tables,
            per_layer,
        })
    }

    /// `[tokens, hidden]`, with each tile's embeddings in place of its placeholders'.
    pub fn forward(&self, chunks: &[Chunk], ops: &dyn Ops) -> Result<Tensor> {
        let mut hidden = ops.embed(&self.embed_tokens, self.multiplier)?;
        let mut first_row = 0;
        for chunk in chunks {
            let end = chunk.start + chunk.tokens.len();
            for tile in overlapping(chunk.tiles, chunk.start..end) {
                let own = tile.positions.start.max(chunk.start)..tile.positions.end.min(end);
                let row = first_row + own.start - chunk.start;
                hidden
                    .f_narrow(0, row as i64, own.len() as i64)?
                    .f_copy_(&tile.embeddings(&own)?)?;
            }
            first_row += chunk.tokens.len();
        }
        for table in &self.added_tables {
            ops.add_embeddings(&mut hidden, table)?;
        }
        Ok(hidden)
    }
}
