//! From a tile's pixels to the embeddings that stand for it in a prompt.
//!
//! `plimsoll_plan` counts the tensors that are made here, so a change here may need one there.

use std::rc::Rc;

use plimsoll_model::{
    config::{self, Activation},
    preprocessor::Preprocessor,
};
use plimsoll_plan::CacheSlot;
use tch::{Device, Kind, Tensor};

use super::{
    layer::{Layer, LayerCore},
    loader::Loader,
    ops::Residual,
    parts::{Linear, Norm},
    stepwise::Stepwise,
};
use crate::{
    Result,
    backend::{Layout, Libtorch, Rowwise},
};

pub struct Vision {
    layout: Layout,
    rowwise: Rc<dyn Rowwise>,
    preprocessor: Preprocessor,
    /// The side of a patch, in pixels.
    patch: i64,
    /// The side of a tile, in patches.
    side: i64,
    patches: Linear,
    /// `[rows, width]`, f32. The class token's vector, if there is one, has been added to the
    /// first.
    positions: Tensor,
    first_norm: Option<Norm>,
    layers: Vec<Layer>,
    last_norm: Option<Norm>,
    keeps_class: bool,
    shuffle: i64,
    projector: Linear,
    second_projector: Option<(Activation, Linear)>,
}

impl Vision {
    pub fn load(
        loader: &Loader,
        vision: &config::Vision,
        preprocessor: Preprocessor,
    ) -> Result<Self> {
        let tower = &vision.tower;
        let layout = loader.backend.layout();
        let (name, shape) = tower.positions.weight(&tower.positions.modules[0]);
        let positions = loader.checkpoint.tensor(&name, &shape)?;
        if let Some(class) = &tower.class {
            let class_vector = loader.checkpoint.tensor(class, &[tower.width()])?;
            let _ = positions.f_get(0)?.f_add_(&class_vector)?;
        }
        let second = |(activation, linear): &(_, _)| {
            Result::Ok((*activation, Linear::load(loader, linear)?))
        };
        Ok(Self {
            layout,
            rowwise: loader.backend.rowwise(),
            preprocessor,
            patch: tower.patch as i64,
            side: tower.patches_a_side() as i64,
            patches: Linear::load(loader, &tower.patches)?,
            positions: positions.f_to_device(layout.device)?,
            first_norm: Norm::load_if_any(loader, &tower.first_norm)?,
            layers: tower
                .layers
                .iter()
                .enumerate()
                .map(|(index, layer)| {
                    let core = LayerCore::load(loader, layer, index, &[])?;
                    Layer::around(core, loader, layer)
                })
                .collect::<Result<_>>()?,
            last_norm: Norm::load_if_any(loader, &tower.last_norm)?,
            keeps_class: vision.keeps_class,
            shuffle: vision.shuffle as i64,
            projector: Linear::load(loader, &vision.projector)?,
            second_projector: vision.second_projector.as_ref().map(second).transpose()?,
        })
    }

    /// From `[tile, tile, 3]` to `[tile tokens, hidden]`, both on the host.
    pub fn encode(&self, pixels: &[u8]) -> Result<Vec<f32>> {
        let mut x = self.embed(pixels)?; // [rows, width]
        if let Some(norm) = &self.first_norm {
            x = norm.in_f32(&x)?;
        }
        let ops = Stepwise {
            rowwise: Rc::clone(&self.rowwise),
            adapter_rows: &[],
            sequences: None,
        };
        let mut residual = Residual::new(x);
        // A tower caches nothing, so its layers never look at their slot.
        for layer in &self.layers {
            layer.forward(&mut residual, CacheSlot::default(), None, &ops)?;
        }
        x = residual.hidden;
        x = match &self.last_norm {
            Some(norm) => norm.forward(&x)?,
            None => x.f_to_kind(self.layout.activations)?,
        };
        if !self.keeps_class {
            x = self.shuffled(&self.without_class(&x)?)?;
        }
        x = self.projector.forward(&x)?;
        if let Some((activation, second)) = &self.second_projector {
            x = second.forward(&Libtorch.activate(*activation, &x)?)?;
        }
        Ok(x.f_to_device(Device::Cpu)?
            .f_to_kind(Kind::Float)?
            .f_view(-1)?
            .try_into()?)
    }

    fn embed(&self, pixels: &[u8]) -> Result<Tensor> {
        let Self { side, patch, .. } = *self;
        let Preprocessor {
            tiling,
            scales,
            offsets,
        } = self.preprocessor;
        let tile_side = i64::from(tiling.tile);
        let tile = Tensor::f_from_slice(pixels)?.f_view([tile_side, tile_side, 3])?;
        // Pixels that fill no whole patch are not seen.
        let seen = tile
            .f_narrow(0, 0, side * patch)?
            .f_narrow(1, 0, side * patch)?
            .f_to_kind(Kind::Float)?;
        let normal =
            Tensor::f_from_slice(&offsets)?.f_addcmul(&seen, &Tensor::f_from_slice(&scales)?)?;
        // [patches, 3 × patch × patch], in the order of the convolution's weights.
        let patches = normal
            .f_reshape([side, patch, side, patch, 3])?
            .f_permute([0, 2, 4, 1, 3])?;
        let patches = patches
            .f_reshape([side * side, -1])?
            .f_to_kind(self.layout.activations)?
            .f_contiguous()?;

        let mut x = Tensor::f_empty(self.positions.size(), (Kind::Float, self.layout.device))?;
        x.f_copy_(&self.positions)?;
        let patches_on_device = patches.f_to_device(self.layout.device)?;
        let embedded = self.patches.forward(&patches_on_device)?;
        let _ = self.without_class(&x)?.f_add_(&embedded)?;
        Ok(x)
    }

    fn without_class(&self, x: &Tensor) -> Result<Tensor> {
        let patches = self.side.pow(2);
        Ok(x.f_narrow(0, x.size2()?.0 - patches, patches)?)
    }

    /// Joins each square of patches into one row.
    fn shuffled(&self, x: &Tensor) -> Result<Tensor> {
        let squares = self.side / self.shuffle;
        let by_square = x
            .f_view([squares, self.shuffle, squares, -1])?
            .f_transpose(1, 2)?;
        Ok(by_square
            .f_reshape([squares * squares, -1])?
            .f_contiguous()?)
    }
}
