//! One tensor's place in a file, and the reading of its rows.

use std::{
    fmt::{self, Display},
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::Arc,
};

use crate::{
    Dtype, ModelError,
    config::{BlockType, Module, Rows},
};

/// The file is kept open, so that weights can be loaded again after it is deleted or replaced.
#[derive(Debug)]
pub(crate) struct OpenFile {
    pub path: PathBuf,
    pub file: File,
}

/// The file is known to be long enough for the tensor.
#[derive(Debug, Clone)]
pub struct StoredTensor {
    pub(crate) name: String,
    pub(crate) file: Arc<OpenFile>,
    pub(crate) offset: u64,
    pub(crate) length: usize,
    pub(crate) dtype: StoredType,
    pub(crate) shape: Vec<usize>,
    pub(crate) order: RowOrder,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoredType {
    Plain(safetensors::Dtype),
    /// GGML's blocks.
    Blocks(BlockType),
}

/// How the rows in the file stand to those of the tensor.
#[derive(Debug, Clone)]
pub(crate) enum RowOrder {
    Plain,
    /// The file has side by side the two rows of a head that RoPE rotates together. The tensor has
    /// all the first rows of a head, and then all the second ones.
    RopePairs {
        head_dim: usize,
    },
    /// The file has the tensor's even rows here, and its odd rows in this other tensor.
    Alternating(Box<StoredTensor>),
}

impl Display for StoredType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => dtype.fmt(f),
            Self::Blocks(block_type) => block_type.fmt(f),
        }
    }
}

impl StoredTensor {
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The tensor's bytes, in the order of the file.
    pub fn read(&self) -> Result<Vec<u8>, ModelError> {
        self.read_part(0, self.length)
    }

    /// A range of the tensor's first axis, which must not be empty.
    pub fn read_rows(&self, rows: Range<usize>) -> Result<Vec<u8>, ModelError> {
        let row_bytes = self.row_bytes();
        let read = |tensor: &Self, rows: Range<usize>| {
            tensor.read_part(rows.start * row_bytes, rows.len() * row_bytes)
        };
        let mut bytes = Vec::new();
        match &self.order {
            RowOrder::Plain => return read(self, rows),
            &RowOrder::RopePairs { head_dim } => {
                let first = rows.start / head_dim * head_dim;
                let heads = read(self, first..rows.end.next_multiple_of(head_dim))?;
                for row in rows {
                    let channel = row % head_dim;
                    let in_pairs = channel % (head_dim / 2) * 2 + channel / (head_dim / 2);
                    let stored = row - channel + in_pairs - first;
                    bytes.extend_from_slice(&heads[stored * row_bytes..][..row_bytes]);
                }
            }
            RowOrder::Alternating(odd) => {
                let pairs = rows.start / 2..rows.end.div_ceil(2);
                let halves = [read(self, pairs.clone())?, read(odd, pairs.clone())?];
                for row in rows {
                    let stored = row / 2 - pairs.start;
                    bytes.extend_from_slice(&halves[row % 2][stored * row_bytes..][..row_bytes]);
                }
            }
        }
        Ok(bytes)
    }

    /// The rows that give some of a module's outputs.
    pub fn read_outputs(
        &self,
        module: &Module,
        outputs: Range<usize>,
    ) -> Result<Vec<u8>, ModelError> {
        if module.rows == Rows::All {
            return self.read_rows(outputs);
        }
        let first = module.stored_row(outputs.start);
        let last = module.stored_row(outputs.end - 1);
        let stored = self.read_rows(first..last + 1)?;
        let row_bytes = self.row_bytes();
        let row = |output| &stored[(module.stored_row(output) - first) * row_bytes..][..row_bytes];
        Ok(Vec::from_iter(outputs.map(row)).concat())
    }

    /// Whether the tensor is 32-bit words.
    pub fn is_in_words(&self) -> bool {
        self.dtype == StoredType::Plain(safetensors::Dtype::I32)
    }

    pub fn refuse(&self, problem: impl Display) -> ModelError {
        let problem = format_args!("tensor {} {problem}", self.name);
        ModelError::file(&self.file.path, problem)
    }

    /// Up to `most` of the bytes in the file, from byte `from` on.
    pub(super) fn read_part(&self, from: usize, most: usize) -> Result<Vec<u8>, ModelError> {
        let OpenFile { path, file } = &*self.file;
        let mut bytes = vec![0; most.min(self.length.saturating_sub(from))];
        file.read_exact_at(&mut bytes, self.offset + from as u64)
            .map_err(|error| ModelError::file(path, error))?;
        Ok(bytes)
    }

    fn row_bytes(&self) -> usize {
        let rows = self.shape.first().map_or(1, |&rows| rows.max(1));
        match self.order {
            RowOrder::Alternating(_) => 2 * self.length / rows,
            _ => self.length / rows,
        }
    }

    /// A range of the first axis, as a tensor of its own. The rows must be in the file's order.
    pub(crate) fn narrowed(&self, rows: Range<usize>) -> Self {
        let row_bytes = self.row_bytes();
        Self {
            offset: self.offset + (rows.start * row_bytes) as u64,
            length: rows.len() * row_bytes,
            shape: [&[rows.len()], &self.shape[1..]].concat(),
            ..self.clone()
        }
    }

    /// One expert's part of a tensor whose first axis is the expert.
    pub(crate) fn expert(&self, expert: usize) -> Self {
        Self {
            name: format!("{} (expert {expert})", self.name),
            shape: self.shape[1..].to_vec(),
            ..self.narrowed(expert..expert + 1)
        }
    }

    pub(super) fn equals(&self, other: &Self) -> Result<bool, ModelError> {
        const PART: usize = 1 << 20;
        if self.dtype != other.dtype || self.shape != other.shape {
            return Ok(false);
        }
        for from in (0..self.length).step_by(PART) {
            if self.read_part(from, PART)? != other.read_part(from, PART)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn float_type(&self) -> Option<Dtype> {
        match self.dtype {
            StoredType::Plain(safetensors::Dtype::F32) => Some(Dtype::F32),
            StoredType::Plain(safetensors::Dtype::F16) => Some(Dtype::F16),
            StoredType::Plain(safetensors::Dtype::BF16) => Some(Dtype::Bf16),
            _ => None,
        }
    }

    /// The tensor's type, if it is floats of a type that Plimsoll reads.
    pub(crate) fn require_floats(&self) -> Result<Dtype, ModelError> {
        let refusal = || format!("is {}; only F32, F16 and BF16 are read", self.dtype);
        self.float_type().ok_or_else(|| self.refuse(refusal()))
    }
}
