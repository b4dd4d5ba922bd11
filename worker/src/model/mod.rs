//! The model, built from the [parts](plimsoll_plan::config) that its architecture lists. It knows nothing of
//! requests, and nothing of which backend runs it.

mod layers;
mod rotary;
mod vision;

use plimsoll_plan::{
    config::{self, ModelConfig, Positions},
    cost::Target,
    preprocessor::Preprocessor,
};
use tch::Tensor;

pub use self::vision::Vision;
use self::{
    layers::{Layer, Linear, Norm, Pass},
    rotary::Rotary,
};
use crate::{Result, backend::Backend, batch::Batch, memory::KvCache, scalar::scalar, weights::Weights};

/// A backend, and a step's batch on its device.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub backend: &'a dyn Backend,
    pub batch: &'a Batch,
}

pub struct Model {
    embeddings: Linear,
    /// The table, and its last row.
    learned_positions: Option<(Linear, Tensor)>,
    embeds_on_host: bool,
    /// The first layers, if they do not fit the card.
    offloaded: Stage,
    main: Stage,
    norm: Norm,
    /// `None` when it is tied to `embeddings`.
    head: Option<Linear>,
    pub vision: Option<Vision>,
}

impl Model {
    /// `host` takes what the target offloads. If that is nothing, it may be `main`.
    pub fn load(
        main: &Weights,
        host: &Weights,
        config: &ModelConfig,
        target: &Target,
        preprocessor: Option<Preprocessor>,
    ) -> Result<Self> {
        let (offloaded, kept) = config.layers.split_at(target.host_layers);
        let embeds_on_host = target.embeds_on_host(config);
        let table = |table| Linear::load(if embeds_on_host { host } else { main }, table);
        let positions = |learned| Result::Ok((table(learned)?, scalar(config.max_positions.0 as i32 - 1)?));
        let vision = |(vision, preprocessor)| Vision::load(main, vision, preprocessor);
        Ok(Self {
            vision: config.vision.as_ref().zip(preprocessor).map(vision).transpose()?,
            embeddings: table(&config.embeddings)?,
            learned_positions: config.learned_positions().map(positions).transpose()?,
            embeds_on_host,
            head: (!config.tied_embeddings).then(|| Linear::load(main, &config.head)).transpose()?,
            main: Stage::load(main, kept, &config.positions)?,
            offloaded: Stage::load(host, offloaded, &config.positions)?,
            norm: Norm::load(main, &config.norm)?,
        })
    }

    /// Adds the batch to the cache, and returns `[batch.logit_rows, vocabulary]` if it has any such rows.
    /// It runs as many layers on each side as the cache has.
    pub fn forward(&self, main: Site, host: Site, cache: &KvCache) -> Result<Option<Tensor>> {
        let mut x = self.embed(if self.embeds_on_host { host } else { main }.batch)?; // [tokens, hidden]
        x = self.offloaded.forward(x, host, cache.host_layers())?;
        x = self.main.forward(x, main, cache.layers())?;
        if main.batch.logit_rows.numel() == 0 {
            return Ok(None);
        }
        let last = self.norm.forward(&x.f_index_select(0, &main.batch.logit_rows)?)?;
        self.head.as_ref().unwrap_or(&self.embeddings).forward(&last).map(Some)
    }

    fn embed(&self, batch: &Batch) -> Result<Tensor> {
        let mut x = self.embeddings.look_up(&batch.token_ids)?;
        for span in &batch.spans {
            for tile in &span.tiles {
                let own = tile.positions.start.max(span.start)..tile.positions.end.min(span.context());
                let row = span.rows.start + own.start - span.start;
                x.f_narrow(0, row as i64, own.len() as i64)?.f_copy_(&tile.embeddings(&own)?)?;
            }
        }
        match &self.learned_positions {
            // No sequence passes the table's end, but the start-up probe may.
            Some((table, last)) => Ok(x.f_add_(&table.look_up(&batch.positions.f_minimum(last)?)?)?),
            None => Ok(x),
        }
    }
}

/// The layers on one device.
struct Stage {
    layers: Vec<Layer>,
    rotary: Option<Rotary>,
}

impl Stage {
    fn load(weights: &Weights, layers: &[config::Layer], positions: &Positions) -> Result<Self> {
        let rotary = match positions {
            Positions::Rotary(rope) if !layers.is_empty() => {
                Some(Rotary::new(rope, weights.backend.layout().device)?)
            }
            _ => None,
        };
        Ok(Self {
            layers: layers.iter().map(|layer| Layer::load(weights, layer)).collect::<Result<_>>()?,
            rotary,
        })
    }

    fn forward(&self, mut x: Tensor, site: Site, cache: &[Tensor]) -> Result<Tensor> {
        if cache.is_empty() {
            return Ok(x);
        }
        x = x.f_to_device(site.backend.layout().device)?;
        let angles = self.rotary.as_ref().map(|rotary| rotary.at(&site.batch.positions)).transpose()?;
        self.layers.iter().zip(cache).try_fold(x, |x, (layer, cache)| {
            let attend = |heads, qkv: &_, out: &_| site.backend.attend(heads, qkv, cache, site.batch, out);
            layer.forward(x, &Pass { angles: angles.as_ref(), attend: &attend })
        })
    }
}
