//! The buffer between a relay and its client. It never makes the relay wait, so a client that does
//! not read holds no worker's memory and slows nobody. Output that stays unread for
//! `--read-timeout` is thrown away, and output that the budget has no room for ends the stream.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use futures::{Stream, stream};
use plimsoll_proto::Failure;
use plimsoll_units::Bytes;
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};

use super::{Delta, Event};
use crate::in_flight::Charge;

/// Once this many events are unread, new output joins its choice's last delta.
const BACKLOG: usize = 64;
/// Keeps an event, with all its log-probabilities, far below what gRPC clients accept.
pub const MAX_EVENT_TOKENS: usize = 256;

/// The memory of an event, apart from the contents of a delta.
const EVENT_BYTES: Bytes = Bytes(256);

/// The room for unread output that a prompt is given before it starts. A client that keeps up needs
/// no more, so its stream goes on however full the budget is.
pub fn prepaid_output(choices: usize) -> Bytes {
    Bytes(32 << 10) + Bytes(4 << 10) * choices
}

struct Unread {
    events: VecDeque<Event>,
    /// The memory of the contents of `events`.
    content_bytes: Bytes,
    charge: Charge,
    /// The charge stays at least this large until the stream ends.
    prepaid: Bytes,
    ending: Option<Result<(), Failure>>,
    /// When the client could first have read the oldest event.
    since: Option<Instant>,
}

impl Unread {
    fn push(&mut self, event: Event) -> Result<(), Failure> {
        let added = content_bytes(&event);
        self.charge.grow_to(self.bytes() + EVENT_BYTES + added)?;
        self.content_bytes = self.content_bytes + added;
        self.since.get_or_insert_with(Instant::now);
        match event {
            Event::Delta(delta) if self.events.len() >= BACKLOG => {
                match open_delta(&mut self.events, delta.choice) {
                    Some(last) => last.join(delta),
                    None => self.events.push_back(Event::Delta(delta)),
                }
            }
            event => self.events.push_back(event),
        }
        Ok(())
    }

    fn pop(&mut self) -> Option<Event> {
        let event = self.events.pop_front();
        let removed = event.as_ref().map_or(Bytes(0), content_bytes);
        self.content_bytes = self.content_bytes.saturating_sub(removed);
        self.release_spare();
        self.since = if self.events.is_empty() {
            None
        } else {
            Some(Instant::now())
        };
        event
    }

    fn end(&mut self, ending: Result<(), Failure>) {
        self.ending = Some(ending);
        self.prepaid = Bytes(0);
        self.release_spare();
    }

    fn discard(&mut self) {
        self.events = VecDeque::new();
        self.content_bytes = Bytes(0);
        self.since = None;
        self.release_spare();
    }

    fn bytes(&self) -> Bytes {
        EVENT_BYTES * self.events.len() + self.content_bytes
    }

    fn release_spare(&mut self) {
        self.charge.shrink_to(self.bytes().max(self.prepaid));
    }
}

fn content_bytes(event: &Event) -> Bytes {
    match event {
        Event::Echo(delta) | Event::Delta(delta) => delta.heap_bytes(),
        Event::Start(_) | Event::Finish(_) => Bytes(0),
    }
}

pub struct Outbox {
    unread: Arc<Mutex<Unread>>,
    /// Wakes the reader. The channel's closing also tells each side that the other has gone.
    wake_reader: mpsc::Sender<()>,
    read_timeout: Duration,
}
/// The client's end of an outbox.
struct Reader {
    unread: Arc<Mutex<Unread>>,
    wakeups: mpsc::Receiver<()>,
}

impl Reader {
    /// Returns `None` once the outbox has gone and every event has been read.
    async fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = lock(&self.unread).pop() {
                return Some(event);
            }
            if self.wakeups.recv().await.is_none() {
                return lock(&self.unread).pop();
            }
        }
    }

    fn take_ending(&self) -> Result<(), Failure> {
        let ending = lock(&self.unread).ending.take();
        ending.unwrap_or_else(|| Err(Failure::Internal("the stream broke off".to_owned())))
    }
}

impl Outbox {
    /// Returns an outbox and its stream of events. The stream closes cleanly only after
    /// [`end`](Self::end) is given `Ok`. Otherwise its last item is an error.
    /// `charge` holds the [prepaid](prepaid_output) room, and grows with what is unread.
    pub fn new(
        read_timeout: Duration,
        charge: Charge,
    ) -> (
        Self,
        impl Stream<Item = Result<Event, Failure>> + Send + 'static,
    ) {
        let unread = Arc::new(Mutex::new(Unread {
            events: VecDeque::new(),
            content_bytes: Bytes(0),
            prepaid: charge.bytes(),
            charge,
            ending: None,
            since: None,
        }));
        let (wake_reader, wakeups) = mpsc::channel(1);
        let reader = Reader {
            unread: Arc::clone(&unread),
            wakeups,
        };
        let events = stream::unfold(Some(reader), async |reader| {
            let mut reader = reader?;
            if let Some(event) = reader.next_event().await {
                return Some((Ok(event), Some(reader)));
            }
            let failure = reader.take_ending().err()?;
            Some((Err(failure), None))
        });
        let outbox = Self {
            unread,
            wake_reader,
            read_timeout,
        };
        (outbox, events)
    }

    /// Resolves when the client has left.
    pub async fn client_left(&self) {
        self.wake_reader.closed().await;
    }

    /// Resolves when the client has left an event unread for too long.
    pub async fn read_timed_out(&self) -> Failure {
        while !discard_if_timed_out(&Arc::downgrade(&self.unread), self.read_timeout).await {}
        Failure::ClientTooSlow(self.read_timeout)
    }

    /// Fails if the budget has no room for the event.
    pub fn send(&self, event: Event) -> Result<(), Failure> {
        lock(&self.unread).push(event)?;
        // This fails if a wake-up is pending already, or if the client has left.
        let _ = self.wake_reader.try_send(());
        Ok(())
    }

    /// Ends the stream as soon as the future is polled. The future then lasts until the client has
    /// read everything, has left or has timed out.
    pub async fn end(self, ending: Result<(), Failure>) {
        lock(&self.unread).end(ending);
        let unread = Arc::downgrade(&self.unread);
        let timeout = self.read_timeout;
        drop(self);
        while unread
            .upgrade()
            .is_some_and(|unread| lock(&unread).since.is_some())
        {
            discard_if_timed_out(&unread, timeout).await;
        }
    }
}

/// Sleeps a little, and then discards the unread events if the oldest has waited for `timeout`.
/// Returns whether it did.
async fn discard_if_timed_out(unread: &Weak<Mutex<Unread>>, timeout: Duration) -> bool {
    time::sleep((timeout / 4).min(Duration::from_secs(1))).await;
    let Some(unread) = unread.upgrade() else {
        return false;
    };
    let mut unread = lock(&unread);
    let has_timed_out = unread.since.is_some_and(|since| since.elapsed() >= timeout);
    if has_timed_out {
        unread.discard();
        unread.end(Err(Failure::ClientTooSlow(timeout)));
    }
    has_timed_out
}

/// A choice's last delta, if it has room.
fn open_delta(events: &mut VecDeque<Event>, choice: usize) -> Option<&mut Delta> {
    let last = events.iter_mut().rev().find_map(|event| match event {
        Event::Delta(delta) if delta.choice == choice => Some(delta),
        _ => None,
    });
    last.filter(|delta| delta.tokens.len() < MAX_EVENT_TOKENS)
}

fn lock(unread: &Mutex<Unread>) -> MutexGuard<'_, Unread> {
    unread.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;
    use crate::{access::Caller, in_flight::InFlight, stream::Token};

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn delta(choice: usize, id: u32) -> Event {
        Event::Delta(Delta {
            choice,
            text: "x".to_owned(),
            tokens: vec![Token { id, scores: None }],
            ..Delta::default()
        })
    }

    #[tokio::test]
    async fn a_client_that_reads_late_gets_everything_in_few_events() {
        let (outbox, events) = Outbox::new(TIMEOUT, Charge::unlimited());
        for id in 0..4000 {
            outbox.send(delta(0, id)).unwrap();
            outbox.send(delta(1, id)).unwrap();
        }
        tokio::spawn(outbox.end(Err(Failure::DeadlineExceeded)));

        let mut events: Vec<_> = events.collect().await;
        assert!(events.len() < 100);
        assert!(matches!(events.pop(), Some(Err(Failure::DeadlineExceeded))));
        let mut joined = [Delta::default(), Delta::default()];
        for event in events {
            let Ok(Event::Delta(delta)) = event else {
                panic!("{event:?}")
            };
            assert!(delta.tokens.len() <= MAX_EVENT_TOKENS);
            joined[delta.choice].join(delta);
        }
        for Delta { text, tokens, .. } in joined {
            assert_eq!(text.len(), 4000);
            assert!(tokens.iter().map(|token| token.id).eq(0..4000));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_client_that_stops_reading_loses_its_output_even_after_the_last_token() {
        for (pause, kept) in [(TIMEOUT / 2, 3), (TIMEOUT * 2, 0)] {
            let (outbox, events) = Outbox::new(TIMEOUT, Charge::unlimited());
            // A long wait for the first token is not the client's doing.
            let timed_out = time::timeout(TIMEOUT * 9, outbox.read_timed_out()).await;
            assert!(timed_out.is_err());
            for id in 0..3 {
                outbox.send(delta(0, id)).unwrap();
            }
            tokio::spawn(outbox.end(Ok(())));
            time::sleep(pause).await;
            let read_slowly = events.then(async |event| {
                time::sleep(pause).await;
                event
            });
            let events: Vec<_> = read_slowly.collect().await;
            assert_eq!(events.iter().flatten().count(), kept);
            assert_eq!(
                matches!(events.last(), Some(Err(Failure::ClientTooSlow(_)))),
                kept == 0
            );
        }
    }

    #[tokio::test]
    async fn unread_output_is_charged_until_it_is_read_and_stops_at_the_budget() {
        let budget = InFlight::new(Bytes(100_000));
        let (outbox, events) = Outbox::new(TIMEOUT, budget.for_progress(&Caller::anonymous()));
        let sent = (0..4000)
            .take_while(|id| outbox.send(delta(0, *id)).is_ok())
            .count();
        assert!((1000..1600).contains(&sent), "{sent}");
        assert!(budget.used() > Bytes(99_000));

        let mut events = Box::pin(events);
        while let Some(Some(_)) = futures::FutureExt::now_or_never(events.next()) {}
        assert_eq!(budget.used(), Bytes(0));
    }

    #[tokio::test]
    async fn a_stream_that_breaks_off_never_closes_cleanly() {
        let (outbox, events) = Outbox::new(TIMEOUT, Charge::unlimited());
        outbox.send(delta(0, 1)).unwrap();
        drop(outbox);
        assert!(matches!(
            events.collect::<Vec<_>>().await[..],
            [Ok(Event::Delta(_)), Err(Failure::Internal(_))]
        ));
    }
}
