//! Two facts about a JPEG file that its decoder does not tell.

const PROGRESSIVE_FRAME: u8 = 0xC2;
const SCAN: u8 = 0xDA;
const END: [u8; 2] = [0xFF, 0xD9];

/// The segments up to the first scan's header, each as its marker and the rest of the file after its length.
/// Stray bytes between them are skipped, as decoders skip them.
fn segments(file: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let mut rest = file;
    std::iter::from_fn(move || {
        let has_length = |pair: &[u8]| pair[0] == 0xFF && matches!(pair[1], 0xC0..=0xCF | SCAN..=0xFE);
        let start = &rest[rest.windows(2).position(has_length)?..];
        let (&[_, marker, high, low], body) = start.split_first_chunk()?;
        let end = 2 + usize::from(u16::from_be_bytes([high, low]));
        rest = start.get(end..).filter(|_| marker != SCAN).unwrap_or_default();
        Some((marker, body))
    })
}

/// The components whose coefficients a decoder keeps between scans: none if one scan has everything.
pub(crate) fn scanned_components(file: &[u8]) -> Option<u8> {
    let (kind, frame) = segments(file).find(|(marker, _)| (0xC0..=PROGRESSIVE_FRAME).contains(marker))?;
    let (_, scan) = segments(file).find(|(marker, _)| *marker == SCAN)?;
    let components = (*frame.get(5)?).min(4);
    Some(if kind == PROGRESSIVE_FRAME || *scan.first()? < components { components } else { 0 })
}

/// The decoder would paint the rest of a file that is cut short grey, and say nothing.
pub(crate) fn is_whole(file: &[u8]) -> bool {
    segments(file).any(|(marker, rest)| marker == SCAN && rest.windows(2).rev().any(|pair| pair == END))
}
