//! Whatever a GGUF file claims, opening it takes memory in proportion to its own size. A header that
//! is whole must also be known for truncated without its last byte, or a download would stop early.

use std::os::unix::fs::FileExt;

use plimsoll_model::{
    config::ModelSpec,
    gguf::{Gguf, HEADER_ONLY, Header, HeaderError},
    text::TextFiles,
};
use tempfile::NamedTempFile;

use crate::within_memory;

thread_local! {
    /// A header alone is read as far as the model's tensors, so an input needs no weights.
    static FILE: NamedTempFile = NamedTempFile::with_suffix(HEADER_ONLY).unwrap();
}

pub fn check(bytes: &[u8]) {
    if Header::parse(bytes).is_ok() {
        let lengths = Vec::from_iter(0..bytes.len());
        let whole = lengths.partition_point(|&length| Header::parse(&bytes[..length]).is_err());
        let error = Header::parse(&bytes[..whole - 1]).err();
        assert_eq!(error, Some(HeaderError::Truncated));
    }

    FILE.with(|file| {
        file.as_file().write_all_at(bytes, 0).unwrap();
        file.as_file().set_len(bytes.len() as u64).unwrap();
        let path = file.path();
        let limit_bytes = 65_536 + 512 * bytes.len();
        let _ = within_memory(limit_bytes, || Gguf::open(path));
        if let Ok(text) = within_memory(limit_bytes, || TextFiles::read(path)) {
            serde_json::from_str::<serde_json::Value>(&text.tokenizer_json).unwrap();
        }
        // A model's description is bounded by the limits on layers and experts.
        if let Ok(spec) = within_memory(256 << 20, || ModelSpec::read(path)) {
            assert!(spec.parameters() > 0);
        }
    });
}
