//! The workers: which are ready, what they serve, and how to call them.

mod catalog;
mod description;
mod dialer;
mod discovery;
mod fetch;
mod link;
mod membership;
mod program;
mod progress;
mod registry;
mod supervisor;
mod watch;

pub use self::{
    dialer::{Address, DialOptions, Dialer, client_tls},
    discovery::discover,
    link::{Link, Progress, StartOutcome, StreamEvent, TokenStream},
    program::{exit_reason, start_worker},
    registry::Fleet,
    supervisor::Supervisor,
};
