//! What a request says of its response.

use plimsoll_proto::Failure;
use serde_json::{Map, Value};

use crate::api::settings;

#[derive(Default)]
pub struct Options {
    pub stream: bool,
    pub include_usage: bool,
    /// The settings that a response repeats.
    pub repeated: Map<String, Value>,
    /// The names of fields in Plimsoll's own service, each with its name in this request.
    pub names: Vec<(&'static str, String)>,
}

impl Options {
    pub fn renamed(&self, failure: Failure) -> Failure {
        settings::renamed(failure, &self.names)
    }
}
