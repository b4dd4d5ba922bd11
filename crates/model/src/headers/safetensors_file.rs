//! The header of a safetensors file.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use safetensors::tensor::Metadata;

use super::{OpenFile, RowOrder, StoredTensor, StoredType};
use crate::{ModelError, files::refuse_lfs_pointer, tensor_names::canonical};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors of one safetensors file, by their canonical names.
pub fn read_header(path: &Path) -> Result<Vec<(String, StoredTensor)>, ModelError> {
    let unreadable = |error: io::Error| ModelError::file(path, error);
    let damaged = |problem: String| {
        ModelError::file(path, format_args!("{problem}; download the file again"))
    };
    let file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();

    let mut start = Vec::new();
    (&file)
        .take(64)
        .read_to_end(&mut start)
        .map_err(unreadable)?;
    refuse_lfs_pointer(path, &start)?;
    let header_bytes = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let header_bytes = header_bytes
        .filter(|bytes| *bytes <= MAX_HEADER_BYTES && 8 + bytes <= size)
        .ok_or_else(|| damaged("truncated, or not a safetensors file".to_owned()))?;

    let mut header = vec![0; header_bytes as usize];
    file.read_exact_at(&mut header, 8).map_err(unreadable)?;
    // Deserializing also checks that offsets agree with shapes and types.
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|error| damaged(format!("damaged header ({error})")))?;
    let data_start = 8 + header_bytes;
    let expected = data_start.saturating_add(header.data_len() as u64);
    if size < expected {
        return Err(damaged(format!(
            "truncated: it has {size} of {expected} bytes"
        )));
    }

    let path = path.to_owned();
    let file = Arc::new(OpenFile { path, file });
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (from, to) = info.data_offsets;
        let offset = data_start + from as u64;
        (
            canonical(&name),
            StoredTensor {
                name,
                file: Arc::clone(&file),
                offset,
                length: to - from,
                dtype: StoredType::Plain(info.dtype),
                shape: info.shape.clone(),
                order: RowOrder::Plain,
            },
        )
    });
    Ok(tensors.collect())
}
