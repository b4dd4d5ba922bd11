//! OpenAI's chat and text completions.

mod logprobs;
mod request;
mod response;

pub use self::{
    request::{Endpoint, chat, read},
    response::{streamed, whole},
};
