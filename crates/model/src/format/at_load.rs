//! `--quantize` packs a checkpoint of floats while it is loaded.

use std::fmt;

use crate::config::{Bits, QuantScheme};

/// With a 16-bit zero and scale, a group of this many columns adds half a bit to each weight.
const GROUP: usize = 64;

/// How `--quantize` packs a checkpoint of floats.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Quantize {
    /// 8.5 bits a weight
    Int8,
    /// 4.5 bits a weight, and 8 for the embeddings and the head
    Int4,
}

impl fmt::Display for Quantize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Int8 { "int8" } else { "int4" })
    }
}

impl Quantize {
    pub(crate) fn layer_scheme(self) -> QuantScheme {
        let bits = match self {
            Self::Int8 => Bits::Eight,
            Self::Int4 => Bits::Four,
        };
        QuantScheme { bits, group: GROUP }
    }

    /// The embeddings and the head suffer most from 4 bits, so they keep 8. Beside the error of
    /// 4-bit layers, one group for each row is enough.
    pub(crate) fn table_scheme(self) -> QuantScheme {
        let group = match self {
            Self::Int8 => GROUP,
            Self::Int4 => usize::MAX,
        };
        QuantScheme {
            bits: Bits::Eight,
            group,
        }
    }
}
