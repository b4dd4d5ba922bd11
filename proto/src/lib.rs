//! Plimsoll's gRPC protocol. The `.proto` files beside this crate are its reference.

mod failure;

pub use failure::{Failure, Shortfall};

/// `plimsoll.v1`: what clients call.
pub mod v1 {
    tonic::include_proto!("plimsoll.v1");

    /// The encoded descriptors of this package, for server reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("inference");
}

/// What schedulers call.
pub mod worker {
    /// `plimsoll.worker.v1`.
    pub mod v1 {
        tonic::include_proto!("plimsoll.worker.v1");
    }
}
