//! From a file to what a person sees in it: its first frame, upright, in 8-bit RGB, on white.

use image::{DynamicImage, ImageFormat, RgbImage};

use crate::{
    Header, ImageError,
    header::{cut_short, explain, open},
    jpeg,
};

pub(crate) fn decode(file: &[u8], header: &Header) -> Result<RgbImage, ImageError> {
    if !is_whole(file, header.format) {
        return Err(cut_short(header.format));
    }
    let decoder = open(file, header.format, header.decoder_bytes().0)?;
    let stored = DynamicImage::from_decoder(decoder).map_err(|error| explain(&error, header.format))?;
    let mut image =
        DynamicImage::from(if stored.has_alpha() { on_white(stored) } else { stored.into_rgb8() });
    image.apply_orientation(header.orientation);
    Ok(image.into_rgb8())
}

/// For the formats whose decoders may not notice.
fn is_whole(file: &[u8], format: ImageFormat) -> bool {
    match (format, file) {
        (ImageFormat::Jpeg, _) => jpeg::is_whole(file),
        // Its rotation comes last.
        (ImageFormat::WebP, &[_, _, _, _, a, b, c, d, ref rest @ ..]) => {
            rest.len() >= u32::from_le_bytes([a, b, c, d]) as usize
        }
        _ => true,
    }
}

fn on_white(image: DynamicImage) -> RgbImage {
    let layer = image.into_rgba8();
    RgbImage::from_fn(layer.width(), layer.height(), |x, y| {
        let [red, green, blue, alpha] = layer.get_pixel(x, y).0.map(u32::from);
        [red, green, blue].map(|colour| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8).into()
    })
}
