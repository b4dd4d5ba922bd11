//! Failures of loading and running a model.

use plimsoll_plan::ModelError;
use tch::TchError;

pub type Result<T> = std::result::Result<T, Error>;

/// How libtorch's allocator, the CUDA runtime, cuBLAS and the host allocator say it.
const OUT_OF_MEMORY: [&str; 4] = [
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "can't allocate memory",
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An allocation failed. The device is still usable.
    #[error("{0}")]
    OutOfMemory(String),
    /// Anything else from libtorch, after which the device cannot be trusted.
    #[error("libtorch: {0}")]
    Torch(String),
    #[error(transparent)]
    Model(#[from] ModelError),
}

impl From<TchError> for Error {
    fn from(error: TchError) -> Self {
        let text = match error {
            TchError::Torch(text) => text,
            other => other.to_string(),
        };
        // A C++ backtrace follows the message.
        let message = text.split("\nException raised from").next().unwrap_or_default().trim().to_owned();
        if OUT_OF_MEMORY.iter().any(|sign| message.contains(sign)) {
            Self::OutOfMemory(message)
        } else {
            Self::Torch(message)
        }
    }
}
