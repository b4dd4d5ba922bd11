//! OpenAI's Responses API, without anything that a server would have to store.

mod request;
mod response;

pub use self::{request::read, response::Writer};
