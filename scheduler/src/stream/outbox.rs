//! The way from a relay to its client. It never makes the relay wait, so a client that does not
//! read holds no worker's memory and slows nobody.

use std::mem;

use futures::{Stream, stream};
use plimsoll_proto::Failure;
use tokio::sync::mpsc;

use super::{Delta, Event, Finish, Start};

const CAPACITY: usize = 64;
/// Room that is kept for the last delta and the ending.
const RESERVED: usize = 2;

pub struct Outbox {
    sender: mpsc::Sender<Result<Event, Failure>>,
    /// Output that found the channel full, joined into one delta. `max_tokens` bounds it.
    backlog: Delta,
}

impl Outbox {
    /// The stream ends with exactly one `Finish` or one error, even if the outbox is just dropped.
    pub fn new() -> (Self, impl Stream<Item = Result<Event, Failure>> + Send + 'static) {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        let events = stream::unfold(Some(receiver), async |receiver| {
            let mut receiver: mpsc::Receiver<_> = receiver?;
            let event = receiver
                .recv()
                .await
                .unwrap_or_else(|| Err(Failure::Internal("the stream broke off".to_owned())));
            let goes_on = matches!(event, Ok(Event::Start(_) | Event::Delta(_)));
            Some((event, goes_on.then_some(receiver)))
        });
        (Self { sender, backlog: Delta::default() }, events)
    }

    /// Resolves when the client has left.
    pub fn abandoned(&self) -> impl Future<Output = ()> + use<> {
        let sender = self.sender.clone();
        async move { sender.closed().await }
    }

    pub fn start(&mut self, start: Start) {
        self.send(Ok(Event::Start(start)));
    }

    pub fn token(&mut self, token: u32, text: &str) {
        self.backlog.token_ids.push(token);
        self.backlog.text.push_str(text);
        if self.sender.capacity() > RESERVED {
            self.flush();
        }
    }

    pub fn end(mut self, ending: Result<Finish, Failure>) {
        self.flush();
        self.send(ending.map(Event::Finish));
    }

    fn flush(&mut self) {
        if !self.backlog.token_ids.is_empty() {
            let delta = mem::take(&mut self.backlog);
            self.send(Ok(Event::Delta(delta)));
        }
    }

    fn send(&self, event: Result<Event, Failure>) {
        // There is always room, so this fails only if the client has left.
        let _ = self.sender.try_send(event);
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    #[tokio::test]
    async fn a_client_that_reads_late_gets_everything_in_few_events() {
        let (mut outbox, events) = Outbox::new();
        (0..4000).for_each(|token| outbox.token(token, "x"));
        outbox.end(Err(Failure::DeadlineExceeded));

        let mut events: Vec<_> = events.collect().await;
        assert!(events.len() <= CAPACITY);
        assert!(matches!(events.pop(), Some(Err(Failure::DeadlineExceeded))));
        let deltas = events
            .iter()
            .map(|event| if let Ok(Event::Delta(delta)) = event { delta } else { panic!("{event:?}") });
        assert!(deltas.clone().flat_map(|delta| delta.token_ids.clone()).eq(0..4000));
        assert_eq!(deltas.map(|delta| delta.text.len()).sum::<usize>(), 4000);
    }

    #[tokio::test]
    async fn a_stream_that_breaks_off_never_closes_cleanly() {
        let (mut outbox, events) = Outbox::new();
        outbox.token(1, "x");
        drop(outbox);
        assert!(matches!(
            events.collect::<Vec<_>>().await[..],
            [Ok(Event::Delta(_)), Err(Failure::Internal(_))]
        ));
    }
}
