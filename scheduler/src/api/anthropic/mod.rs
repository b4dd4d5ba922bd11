//! Anthropic's Messages API.

mod request;
mod response;

pub use self::{
    request::{read, read_input},
    response::{Writer, refusal},
};
