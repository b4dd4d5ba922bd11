//! The head of a model that embeds or reranks, and does not generate.

use super::Linear;

/// Turns the hidden rows of an input's tokens into one vector.
#[derive(Debug, Clone, PartialEq)]
pub struct Pooler {
    pub mode: PoolingMode,
    pub head: PoolerHead,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PoolingMode {
    /// The row of the first token.
    Cls,
    Mean,
    Max,
    /// The row of the last token, which in a decoder is the only one that has seen all the others.
    LastToken,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PoolerHead {
    /// The first `dimensions` numbers of the pooled row are the input's embedding.
    Embedding { dimensions: usize, normalizes: bool },
    /// The input is a query and a document, and the result is the document's relevance.
    Score(Classifier),
}

/// `out_proj(tanh(dense(x)))`, which is one number.
#[derive(Debug, Clone, PartialEq)]
pub struct Classifier {
    pub dense: Linear,
    pub out_proj: Linear,
    pub has_sigmoid: bool,
}

impl Pooler {
    /// The numbers in the result for one input.
    pub fn dimensions(&self) -> usize {
        match &self.head {
            PoolerHead::Embedding { dimensions, .. } => *dimensions,
            PoolerHead::Score(_) => 1,
        }
    }

    pub fn classifier(&self) -> Option<&Classifier> {
        match &self.head {
            PoolerHead::Embedding { .. } => None,
            PoolerHead::Score(classifier) => Some(classifier),
        }
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let classifier = self.classifier().into_iter();
        classifier.flat_map(|classifier| [&classifier.dense, &classifier.out_proj])
    }
}
