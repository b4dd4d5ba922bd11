//! Reads the `data:` URL of an image as clients write it. The media type in the URL is ignored.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use percent_encoding::percent_decode_str;
use plimsoll_images::{Header, ImageError, is_url};
use plimsoll_proto::{Failure, v1::part::Kind};

use crate::api::json::Json;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// The image in a URL, which is the value of `field` or a part of it.
pub fn image(field: &Json, url: &str) -> Result<Kind, Failure> {
    let file = read(url).map_err(|problem| Failure::image(field.path(), problem))?;
    Ok(Kind::Image(file.into()))
}

/// Returns the file in a text that is base64 as a rule, and may be a URL. An error is a phrase that
/// follows the name of the field.
pub fn base64_or_url(text: &str) -> Result<Vec<u8>, String> {
    // Every URL has a colon, and base64 has none.
    if text.contains(':') {
        read(text)
    } else {
        base64(text)
    }
}

/// Returns the file in a URL. An error is a phrase that follows the name of the field.
fn read(url: &str) -> Result<Vec<u8>, String> {
    let url = url.trim();
    if is_url(url.as_bytes()) {
        return Err(ImageError::Url.to_string());
    }
    let advice =
        "must be a data: URL, such as data:image/png;base64,iVBOR…; the server opens no files";
    let scheme = url.get(..5).unwrap_or_default();
    if !scheme.eq_ignore_ascii_case("data:") {
        // Base64 alone is taken if an image comes out.
        let is_image = |file: &Vec<u8>| {
            !matches!(
                Header::read(file),
                Err(ImageError::Unknown | ImageError::Empty)
            )
        };
        return base64(url)
            .ok()
            .filter(is_image)
            .ok_or_else(|| advice.to_owned());
    }
    let (kind, data) = url.split_once(',').ok_or(advice)?;
    let mut words = kind.split([';', ':']);
    if words.any(|word| word.trim().eq_ignore_ascii_case("base64")) {
        base64(data)
    } else {
        Ok(percent_decode_str(data).collect())
    }
}

/// Decodes base64 in either alphabet, with or without line breaks, padding and percent-encoding.
fn base64(text: &str) -> Result<Vec<u8>, String> {
    if text.starts_with("b'") {
        return Err("has Python's b'…' around its base64; call .decode() on it".to_owned());
    }
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    let mut letters = Vec::with_capacity(text.len());
    letters.extend(
        percent_decode_str(text)
            .filter(|byte| !byte.is_ascii_whitespace())
            .map(standard),
    );
    while letters.last() == Some(&b'=') {
        letters.pop();
    }
    BASE64
        .decode(letters)
        .map_err(|error| format!("is not valid base64: {error}"))
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
    use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn every_spelling_gives_the_same_file(file in vec(any::<u8>(), 0..200)) {
            let plain = STANDARD.encode(&file);
            let lines: Vec<_> = plain.as_bytes().chunks(76).map(String::from_utf8_lossy).collect();
            let escaped = percent_encode(plain.as_bytes(), NON_ALPHANUMERIC);
            for url in [
                format!("data:image/png;base64,{plain}"),
                format!(" DATA:text/plain;charset=utf-8; BASE64, {}\n", lines.join("\r\n")),
                format!("data:;base64,{}", URL_SAFE_NO_PAD.encode(&file)),
                format!("data:image/jpg;base64,{escaped}=="),
                format!("data:image/gif,{}", percent_encode(&file, NON_ALPHANUMERIC)),
            ] {
                prop_assert_eq!(read(&url), Ok(file.clone()), "{}", url);
            }
        }
    }

    #[test]
    fn base64_alone_is_taken_only_if_it_is_an_image() {
        let file = include_bytes!("../../../../tests/images/speck.png");
        assert_eq!(read(&STANDARD.encode(file)).unwrap(), file);
        for (url, cause) in [
            ("/home/me/cat", "opens no files"),
            ("", "must be a data: URL"),
            ("https://images.example/cat.png", "fetches none"),
            ("file:///cat.png", "fetches none"),
            ("data:image/png;base64,b'AAAA'", ".decode()"),
            ("data:image/png;base64,AA*A", "not valid base64"),
        ] {
            assert!(read(url).unwrap_err().contains(cause), "{url}");
        }
    }
}
