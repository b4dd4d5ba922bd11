//! The header of a GGUF file: its metadata, and where its tensors lie.
//!
//! Nothing is allocated for a count or a length that the header states, until the bytes are there.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{config::BlockType, headers::StoredType};

/// The largest real headers, which have Gemma's vocabulary, are a quarter of this.
pub const MAX_HEADER_BYTES: usize = 64 << 20;
/// The limit on keys, and on tensors.
const MAX_ENTRIES: u64 = 1 << 16;
/// The longest real arrays, which are Gemma's merges, are a quarter of this.
const MAX_ARRAY_LENGTH: u64 = 1 << 21;
const MAX_AXES: u32 = 4;
const DEFAULT_ALIGNMENT: u64 = 32;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// GGML's other types, by number.
#[rustfmt::skip]
const UNSUPPORTED_TYPES: [(u32, &str); 20] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"),
    (21, "IQ3_S"), (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (40, "NVFP4"), (41, "Q1_0"), (42, "Q2_0"),
    (43, "F8_E4M3"),
];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    /// The header goes on past the bytes that were given.
    #[error("truncated in its header; download the file again")]
    Truncated,
    #[error("{0}")]
    Invalid(String),
}

type Result<T> = std::result::Result<T, HeaderError>;

pub struct Header {
    pub(super) metadata: BTreeMap<String, RawValue>,
    pub(super) tensors: Vec<TensorInfo>,
    /// Where the tensors' data begin in the file.
    pub(super) data_start: u64,
}

/// A value as the file has it. Few are ever wanted, and some are long.
pub(super) struct RawValue {
    kind: u32,
    bytes: Vec<u8>,
}

pub(super) struct TensorInfo {
    pub name: String,
    /// The slowest axis comes first, as in PyTorch.
    pub shape: Vec<usize>,
    pub dtype: StoredType,
    /// Counted from the start of the data.
    pub offset: u64,
    pub length: usize,
}

impl Header {
    /// Reads the header at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader { bytes, position: 0 };
        reader.magic_and_version()?;
        let num_tensors = reader.count("tensors", MAX_ENTRIES)?;
        let num_keys = reader.count("keys", MAX_ENTRIES)?;

        let mut metadata = BTreeMap::new();
        for _ in 0..num_keys {
            let key = reader.name()?;
            let value = reader.raw_value()?;
            if metadata.insert(key.to_owned(), value).is_some() {
                return invalid(format!("it has the key {key:?} twice"));
            }
        }
        let mut tensors = Vec::new();
        for _ in 0..num_tensors {
            tensors.push(reader.tensor_info()?);
        }

        let alignment = match metadata.get("general.alignment") {
            Some(value) => value.to_json()?.as_u64().unwrap_or(0),
            None => DEFAULT_ALIGNMENT,
        };
        if !alignment.is_power_of_two() || alignment > MAX_HEADER_BYTES as u64 {
            return invalid("`general.alignment` must be a power of two".to_owned());
        }
        refuse_overlaps(&mut tensors)?;
        Ok(Self {
            metadata,
            tensors,
            data_start: (reader.position as u64).next_multiple_of(alignment),
        })
    }

    /// The least size of a file that has all the tensors.
    pub fn file_size(&self) -> u64 {
        let end = |last: &TensorInfo| self.data_start.saturating_add(last.end());
        self.tensors.last().map_or(0, end)
    }
}

impl TensorInfo {
    fn end(&self) -> u64 {
        self.offset.saturating_add(self.length as u64)
    }
}

/// Sorts the tensors by their place in the file. If none overlap, the weights in memory are no
/// larger than the file.
fn refuse_overlaps(tensors: &mut [TensorInfo]) -> Result<()> {
    tensors.sort_by_key(|tensor| tensor.offset);
    for pair in tensors.windows(2) {
        if pair[0].end() > pair[1].offset {
            let [first, second] = [&pair[0].name, &pair[1].name];
            return invalid(format!("the tensors {first:?} and {second:?} overlap"));
        }
    }
    Ok(())
}

impl RawValue {
    /// A float that is not finite becomes null.
    pub fn to_json(&self) -> Result<Value> {
        let mut reader = Reader {
            bytes: &self.bytes,
            position: 0,
        };
        if self.kind != ARRAY {
            return reader.scalar(self.kind);
        }
        let (kind, length) = reader.array_start()?;
        (0..length).map(|_| reader.scalar(kind)).collect()
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: u64) -> Result<&'a [u8]> {
        if length > (MAX_HEADER_BYTES - self.position) as u64 {
            let limit = MAX_HEADER_BYTES >> 20;
            return invalid(format!("damaged, or its header is over {limit} MiB"));
        }
        let end = self.position + length as usize;
        let taken = self.bytes.get(self.position..end);
        self.position = end;
        taken.ok_or(HeaderError::Truncated)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.take(N as u64)?.first_chunk();
        bytes.copied().ok_or(HeaderError::Truncated)
    }

    fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        match self.u64()? {
            count if count <= limit => Ok(count),
            count => invalid(format!(
                "it claims {count} {what}, but the limit is {limit}"
            )),
        }
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.u64()?;
        self.take(length)
    }

    fn name(&mut self) -> Result<&'a str> {
        let bytes = self.string()?;
        str::from_utf8(bytes).or_else(|_| invalid("it has text that is not UTF-8".to_owned()))
    }

    fn magic_and_version(&mut self) -> Result<()> {
        if &self.fixed()? != b"GGUF" {
            return invalid(
                "not a GGUF file; for safetensors, give the folder that holds config.json"
                    .to_owned(),
            );
        }
        match self.u32()? {
            2 | 3 => Ok(()),
            version if version.swap_bytes() <= 3 => {
                invalid("it is big-endian, which is not supported".to_owned())
            }
            version => invalid(format!(
                "GGUF version {version} is not supported; 2 and 3 are"
            )),
        }
    }

    /// The type of an array's items, and their number.
    fn array_start(&mut self) -> Result<(u32, u64)> {
        let kind = self.u32()?;
        Ok((kind, self.count("items in an array", MAX_ARRAY_LENGTH)?))
    }

    fn raw_value(&mut self) -> Result<RawValue> {
        let kind = self.u32()?;
        let start = self.position;
        let (item_kind, length) = match kind {
            ARRAY => self.array_start()?,
            _ => (kind, 1),
        };
        for _ in 0..length {
            match item_kind {
                STRING => drop(self.string()?),
                _ => drop(self.scalar(item_kind)?),
            }
        }
        Ok(RawValue {
            kind,
            bytes: self.bytes[start..self.position].to_vec(),
        })
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            6 => f32::from_le_bytes(self.fixed()?).into(),
            7 => (self.fixed()? != [0]).into(),
            STRING => self.name()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => f64::from_le_bytes(self.fixed()?).into(),
            _ => return invalid(format!("damaged: a value has the unknown type {kind}")),
        })
    }

    fn tensor_info(&mut self) -> Result<TensorInfo> {
        let name = self.name()?;
        let refuse = |problem: String| HeaderError::Invalid(format!("tensor {name:?} {problem}"));
        let num_axes = self.u32()?;
        if !(1..=MAX_AXES).contains(&num_axes) {
            return Err(refuse(format!("has {num_axes} axes")));
        }
        let mut shape = Vec::new();
        for _ in 0..num_axes {
            shape.insert(0, self.u64()? as usize);
        }
        let dtype = stored_type(self.u32()?).map_err(refuse)?;
        let length = length_of(&shape, dtype).map_err(refuse)?;
        Ok(TensorInfo {
            name: name.to_owned(),
            shape,
            dtype,
            offset: self.u64()?,
            length,
        })
    }
}

fn stored_type(number: u32) -> std::result::Result<StoredType, String> {
    match (number, BlockType::of_ggml(number)) {
        (0, _) => Ok(StoredType::Plain(safetensors::Dtype::F32)),
        (1, _) => Ok(StoredType::Plain(safetensors::Dtype::F16)),
        (30, _) => Ok(StoredType::Plain(safetensors::Dtype::BF16)),
        (_, Some(block_type)) => Ok(StoredType::Blocks(block_type)),
        (_, None) => {
            let known = UNSUPPORTED_TYPES.iter().find(|entry| entry.0 == number);
            let name = known.map_or(format!("of type {number}"), |entry| entry.1.to_owned());
            let supported = BlockType::GGML.map(|(.., name)| name).join(", ");
            Err(format!(
                "is {name}, which is not supported; the types are F32, F16, BF16, {supported}"
            ))
        }
    }
}

/// The bytes of a tensor.
fn length_of(shape: &[usize], dtype: StoredType) -> std::result::Result<usize, String> {
    /// No product that is made of a count below this can overflow.
    const MAX_WEIGHTS: usize = 1 << 48;
    let weights = shape
        .iter()
        .try_fold(1_usize, |product, &size| product.checked_mul(size))
        .filter(|weights| (1..=MAX_WEIGHTS).contains(weights))
        .ok_or_else(|| format!("has the impossible shape {shape:?}"))?;
    match dtype {
        StoredType::Plain(dtype) => Ok(weights * dtype.bitsize() / 8),
        StoredType::Blocks(block_type) => {
            let scheme = block_type.scheme();
            match shape.last() {
                Some(columns) if columns.is_multiple_of(scheme.block) => {
                    Ok(scheme.row_bytes(weights))
                }
                _ => Err(format!(
                    "has shape {shape:?}, but {block_type} has blocks of {}",
                    scheme.block
                )),
            }
        }
    }
}

fn invalid<T>(problem: String) -> Result<T> {
    Err(HeaderError::Invalid(problem))
}
