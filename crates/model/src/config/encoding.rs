//! How a weight matrix is held in memory, whichever checkpoint format it came from.

use plimsoll_units::Bytes;
use serde::{Deserialize, Serialize};

use super::BlockType;
use crate::Dtype;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// Each weight is one number of the model's [`Dtype`].
    Floats,
    /// Each weight is an integer code, which the scheme says how to decode.
    Affine(QuantScheme),
    /// Each weight is a code, which is scaled by the levels of its block.
    Blocks(BlockType),
}

impl Encoding {
    /// The scheme as it applies to a matrix of this many columns: no group is longer than a row.
    pub(crate) fn affine(scheme: QuantScheme, columns: usize) -> Self {
        Self::Affine(QuantScheme {
            group: scheme.group.min(columns),
            ..scheme
        })
    }

    pub fn is_packed(self) -> bool {
        self != Self::Floats
    }

    /// The scheme of an affine encoding.
    pub fn scheme(self) -> Option<QuantScheme> {
        match self {
            Self::Floats | Self::Blocks(_) => None,
            Self::Affine(scheme) => Some(scheme),
        }
    }

    /// The size of one row of a matrix, without the padding that a kernel's layout may add.
    pub fn row_size(self, columns: usize, dtype: Dtype) -> Bytes {
        match self {
            Self::Floats => dtype.size() * columns,
            Self::Blocks(block_type) => Bytes(block_type.scheme().row_bytes(columns) as u64),
            Self::Affine(scheme) => {
                let codes = Bytes(scheme.row_bytes(columns) as u64);
                codes + QuantScheme::ZERO_AND_SCALE * scheme.groups(columns)
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bits {
    Four = 4,
    Eight = 8,
}

/// A weight is `(code − zero) × scale`. Each row has a zero and a scale for each group of its
/// columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuantScheme {
    pub bits: Bits,
    /// The columns in a group. The last may have fewer.
    pub group: usize,
}

impl Bits {
    /// The codes in 32 bits.
    pub fn per_word(self) -> usize {
        32 / self as usize
    }

    pub fn largest_code(self) -> u8 {
        u8::MAX >> (8 - self as u8)
    }
}

impl QuantScheme {
    /// A group has a zero and a scale of 16 bits each.
    pub const ZERO_AND_SCALE: Bytes = Bytes(4);

    pub fn groups(self, columns: usize) -> usize {
        columns.div_ceil(self.group)
    }

    /// The codes that a group takes in memory, where it fills whole words.
    pub fn padded_group(self) -> usize {
        self.group.next_multiple_of(self.bits.per_word())
    }

    pub fn padded_columns(self, columns: usize) -> usize {
        self.groups(columns) * self.padded_group()
    }

    /// The bytes of one row's codes in memory.
    pub fn row_bytes(self, columns: usize) -> usize {
        self.padded_columns(columns) * self.bits as usize / 8
    }
}
