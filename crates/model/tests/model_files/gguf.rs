//! GGUF files that are whole, cut short, inconsistent, or of a kind that is not read.

use std::{
    fs,
    path::{Path, PathBuf},
};

use plimsoll_model::{
    Dtype, ModelError, ResolvedModel,
    config::ModelSpec,
    format::Quantize,
    gguf::{HEADER_ONLY, Header, HeaderError},
    headers::Headers,
    text::TextFiles,
};
use tempfile::TempDir;

use crate::folder::{assert_refused, tiny};

fn fixture(name: &str) -> PathBuf {
    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models/gguf");
    models.join(format!("{name}.gguf"))
}

fn bytes_of(name: &str) -> Vec<u8> {
    fs::read(fixture(name)).unwrap()
}

fn resolve(path: &Path) -> Result<ResolvedModel, ModelError> {
    let spec = ModelSpec::read(path)?;
    ResolvedModel::new(&spec, &Headers::read(path, &spec)?)
}

fn read_as(name: &str, bytes: &[u8]) -> Result<ModelSpec, ModelError> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    ModelSpec::read(&path)
}

/// Reads `mixed.gguf` with `new` written this many bytes after the first place that has `marker`.
fn read_patched(marker: &str, distance: usize, new: &[u8]) -> Result<ModelSpec, ModelError> {
    let mut bytes = bytes_of("mixed");
    let mut windows = bytes.windows(marker.len());
    let start = windows.position(|own| own == marker.as_bytes()).unwrap();
    bytes[start + marker.len() + distance..][..new.len()].copy_from_slice(new);
    read_as("model.gguf", &bytes)
}

#[test]
fn the_template_the_special_tokens_and_the_end_tokens_come_from_the_file() {
    let text = TextFiles::read(&fixture("llama")).unwrap();
    let original = TextFiles::read(tiny().path()).unwrap();
    assert_eq!(text.chat_template, original.chat_template);
    assert_eq!(text.special_tokens["eos_token"], "<|im_end|>");
    assert_eq!(text.defaults.end_token_ids, [0, 2]);
}

#[test]
fn a_file_of_floats_may_be_quantised_and_one_of_blocks_may_not() {
    let floats = resolve(&fixture("llama")).unwrap();
    assert_eq!(floats.quantization(), None);
    assert!(floats.quantized(Some(Quantize::Int8)).is_ok());

    let path = fixture("mixed");
    let blocks = resolve(&path).unwrap();
    let refusal = blocks.quantized(Some(Quantize::Int8)).unwrap_err();
    assert!(
        refusal.contains("quantised already, with GGUF"),
        "{refusal}"
    );
    let headers = Headers::read(&path, &blocks).unwrap();
    assert_eq!(headers.stored_dtype(), Dtype::F16);
}

#[test]
fn a_file_needs_no_extension() {
    let whole = ModelSpec::read(&fixture("mixed")).unwrap();
    assert_eq!(read_as("sha256-1f", &bytes_of("mixed")).unwrap(), whole);
}

#[test]
fn a_header_alone_gives_the_model_but_does_not_pass_for_its_weights() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(format!("model.gguf{HEADER_ONLY}"));
    fs::write(&path, &bytes_of("mixed")[..4096]).unwrap();
    let whole = ModelSpec::read(&fixture("mixed")).unwrap();
    assert_eq!(ModelSpec::read(&path).unwrap(), whole);
    assert!(!Headers::are_in(&path));
    assert!(Headers::are_in(&fixture("mixed")));
}

#[test]
fn any_file_of_a_split_set_stands_for_it_and_all_must_be_there() {
    let first = resolve(&fixture("split-00001-of-00002")).unwrap();
    assert_eq!(resolve(&fixture("split-00002-of-00002")).unwrap(), first);

    let bytes = bytes_of("split-00001-of-00002");
    let alone = read_as("m-00001-of-00002.gguf", &bytes);
    assert_refused(alone, "m-00002-of-00002.gguf: No such file");
    assert_refused(read_as("renamed.gguf", &bytes), "a set of 2 files");
}

#[test]
fn a_file_that_is_cut_anywhere_is_called_truncated() {
    let bytes = bytes_of("mixed");
    let header_bytes = (0..).find(|&length| Header::parse(&bytes[..length]).is_ok());
    let header_bytes = header_bytes.unwrap();
    for length in 0..header_bytes {
        let error = Header::parse(&bytes[..length]).err();
        assert_eq!(error, Some(HeaderError::Truncated), "{length}");
    }
    let size = Header::parse(&bytes).unwrap().file_size() as usize;
    for length in [0, 3, 100, header_bytes, size / 2, size - 1] {
        assert_refused(read_as("model.gguf", &bytes[..length]), "truncated");
    }
}

#[test]
fn what_a_header_claims_is_checked_before_anything_is_made_of_it() {
    let huge = &(1_u64 << 60).to_le_bytes()[..];
    let large = &(1_u64 << 30).to_le_bytes()[..];
    let word = |number: u32| number.to_le_bytes();
    let embeddings = "token_embd.weight";
    for (marker, distance, new, expected) in [
        ("GGUF", 0, &word(7)[..], "version 7"),
        ("GGUF", 0, &3_u32.to_be_bytes(), "big-endian"),
        ("GGUF", 4, huge, "tensors, but the limit is 65536"),
        ("GGUF", 12, huge, "keys, but the limit is 65536"),
        ("GGUF", 20, large, "over 64 MiB"),
        ("general.architecture", 0, &word(13), "unknown type 13"),
        (
            "general.architecture",
            12,
            b"mamba",
            "architecture \"mamba\"",
        ),
        (
            "llama.block_count",
            4,
            &word(u32::MAX),
            "`block_count` is 4294967295",
        ),
        (
            "llama.block_count",
            4,
            &word(3),
            "need tensor blk.2.attn_q.weight",
        ),
        (
            "llama.embedding_length",
            4,
            &word(512),
            "but the metadata imply [259, 512]",
        ),
        ("llama.expert_count", 4, &word(3), "but there are 3 experts"),
        (embeddings, 0, &word(9), "has 9 axes"),
        (embeddings, 4, &word(255), "Q6_K has blocks of 256"),
        (embeddings, 12, huge, "impossible shape"),
        (embeddings, 12, large, "overlap"),
        (
            embeddings,
            20,
            &word(16),
            "is IQ2_XXS, which is not supported",
        ),
        (
            embeddings,
            20,
            &word(99),
            "is of type 99, which is not supported",
        ),
        (embeddings, 24, huge, "truncated"),
        (
            "output_norm.weight",
            32,
            b"outpux",
            "outpux.weight belongs to a variant",
        ),
    ] {
        assert_refused(read_patched(marker, distance, new), expected);
    }
}

#[test]
fn another_kind_of_file_is_named_as_such() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    assert_refused(read_as("model.gguf", pointer), "Git LFS pointer");
    let safetensors = tiny().read("model.safetensors");
    assert_refused(
        read_as("model.safetensors", &safetensors),
        "give the folder",
    );
}
