//! A chat's images: what they cost, from their headers alone, and where their tiles lie in the
//! prompt.

use anyhow::Context;
use plimsoll_images::{Cost, Header, host_bytes};
use plimsoll_model::tiling::{Size, Tiling};
use plimsoll_proto::{Failure, worker::v1 as proto};
use plimsoll_units::{Bytes, Tokens};
use tokenizers::Tokenizer;

use super::{
    Chat,
    limits::{MAX_IMAGES, at_most},
    tiling,
};
use crate::admission::PromptImage;

/// How a model takes images.
pub(super) struct Vision {
    tiling: Tiling,
    pub token_id: u32,
    /// The text of the image token, which a template writes once for each image.
    pub token: String,
}

/// The images of one input, in order.
#[derive(Debug, Clone, Default)]
pub struct Images(Vec<Image>);

#[derive(Debug, Clone)]
pub struct Image {
    pub size: Size,
    pub cost: Cost,
    digest: [u8; 32],
    wire: proto::Image,
}

impl Vision {
    pub fn new(source: &proto::Vision, tokenizer: &Tokenizer) -> anyhow::Result<Self> {
        let token_id = source.token_id;
        let mut added_tokens = tokenizer.get_added_tokens_decoder();
        let token = added_tokens.remove(&token_id).with_context(|| {
            format!(
                "the model's image token is {token_id}, which is not an added token of its \
                 tokenizer"
            )
        })?;
        let tiling = source
            .tiles
            .as_ref()
            .and_then(tiling::from_wire)
            .context("the worker's way to cut images is unknown")?;
        Ok(Self {
            tiling,
            token_id,
            token: token.content,
        })
    }

    /// Checks that a [verbatim](Chat::verbatim) prompt has a place for each of its images.
    fn check_image_tokens(&self, text: &str, num_images: usize) -> Result<(), Failure> {
        let written = text.matches(&self.token).count();
        if written == num_images {
            return Ok(());
        }
        let problem = format!(
            "has {} {written} time(s), but the request has {num_images} image(s); write it once \
             where each image goes",
            self.token
        );
        Err(Failure::invalid("prompt", problem))
    }

    /// Puts each image's placeholder where the template wrote the image token. The client's own
    /// text has no such token, because it is [escaped](super::escaper).
    pub fn expand(&self, text: &str, images: &Images) -> Result<String, Failure> {
        let written = text.matches(&self.token).count();
        let sent = images.0.len();
        if written != sent {
            let problem = format!(
                "have {sent} image(s), but the model's chat template shows {written}; put images \
                 in user messages"
            );
            return Err(Failure::invalid("messages", problem));
        }
        let mut parts = text.split(&self.token);
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for (image, after) in images.0.iter().zip(parts) {
            expanded += &self.tiling.placeholder(image.cost.layout, &self.token);
            expanded += after;
        }
        Ok(expanded)
    }

    /// Notes where each tile is among the ids of an expanded text.
    pub fn locate(&self, ids: &[u32], images: &mut Images) -> Result<(), Failure> {
        let positions: Vec<u32> = (0..)
            .zip(ids)
            .filter(|(_, id)| **id == self.token_id)
            .map(|(at, _)| at)
            .collect();
        let tiles = positions.chunks_exact(self.tiling.tile_tokens);
        let is_unbroken = |tile: &[u32]| tile.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        if Tokens(positions.len()) != images.tokens() || !tiles.clone().all(is_unbroken) {
            return Err(Failure::invalid(
                "messages",
                "do not give each image its tokens, with this model's tokenizer",
            ));
        }
        let mut starts = tiles.map(|tile| tile[0]);
        for image in &mut images.0 {
            image.wire.tile_starts = starts.by_ref().take(image.cost.layout.tiles()).collect();
        }
        Ok(())
    }
}

impl Images {
    pub(super) fn read(
        chat: &Chat,
        vision: Option<&Vision>,
        skips_towers: bool,
    ) -> Result<Self, Failure> {
        let refusal = if skips_towers {
            "is an image, but only this model's text is served; Plimsoll does not run its vision tower"
        } else {
            "is an image, but this model takes only text"
        };
        let list_field = match chat.verbatim_text() {
            Some(_) => "image",
            None => "messages",
        };
        at_most(list_field, chat.image_files().count(), MAX_IMAGES, "images")?;
        let image = |(field, file): (String, &bytes::Bytes)| {
            let vision = vision.ok_or_else(|| Failure::image(&field, refusal))?;
            let header = Header::read(file).map_err(|error| Failure::image(&field, error))?;
            let wire = proto::Image {
                file: file.clone(),
                field,
                tile_starts: Vec::new(),
            };
            Ok(Image {
                size: header.size,
                cost: header.cost(&vision.tiling),
                digest: blake3::hash(file).into(),
                wire,
            })
        };
        let images: Result<_, Failure> = chat.images().into_iter().map(image).collect();
        let images = Self(images?);
        if let (Some(text), Some(vision)) = (chat.verbatim_text(), vision) {
            vision.check_image_tokens(text, images.0.len())?;
        }
        Ok(images)
    }

    pub fn list(&self) -> &[Image] {
        &self.0
    }

    /// The tokens of all the images' tiles.
    pub fn tokens(&self) -> Tokens {
        self.0.iter().map(|image| image.cost.tokens).sum()
    }

    /// The memory that the scheduler holds for the images.
    pub fn file_bytes(&self) -> Bytes {
        self.0.iter().map(|image| image.cost.file).sum()
    }

    /// The most host memory that a worker holds for the images.
    pub fn host_bytes(&self) -> Bytes {
        host_bytes(self.0.iter().map(|image| &image.cost))
    }

    /// The refusal when no worker has that much host memory. It names the image that takes the
    /// most.
    pub fn too_costly(&self, available: Bytes) -> Failure {
        let largest = self
            .0
            .iter()
            .max_by_key(|image| image.cost.decoding + image.cost.kept);
        let (field, size) = match largest {
            Some(image) => (image.wire.field.as_str(), image.size),
            None => ("messages", Size::square(0)),
        };
        let problem = format!(
            "is {size} pixels, and the request's {} image(s) need {} of host memory, but a \
             worker has {available} for images; send smaller or fewer, or raise --image-memory",
            self.0.len(),
            self.host_bytes().rounded_up()
        );
        Failure::image(field, problem)
    }

    /// What tells each image from any other, once it has been [located](Vision::locate).
    pub fn identities(&self) -> Vec<PromptImage> {
        let identity = |image: &Image| PromptImage {
            position: image.wire.tile_starts.first().map_or(0, |at| *at as usize),
            digest: image.digest,
        };
        self.0.iter().map(identity).collect()
    }

    pub fn to_wire(&self) -> Vec<proto::Image> {
        self.0.iter().map(|image| image.wire.clone()).collect()
    }
}
