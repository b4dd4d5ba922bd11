//! Standard error behind a bounded queue, so that a reader who stops cannot stop the process.
//!
//! A full queue drops its oldest lines, because the last ones say why a process ended.
//! `tracing-appender` drops the newest, and may itself block at exit.

use std::{
    collections::VecDeque,
    io::{self, IsTerminal, Write},
    mem,
    sync::{Condvar, Mutex, MutexGuard, Once, PoisonError},
    thread,
    time::Duration,
};

const MAX_QUEUED_BYTES: usize = 1 << 20;
/// An exiting process whose reader is slow writes only this much of its latest lines.
const LAST_LINES_BYTES: usize = 4 << 10;

const DROPPED_LINES: &str = "plimsoll_log_lines_dropped_total";

static QUEUE: Mutex<Queue> = Mutex::new(Queue::new());
/// This is notified when the queue gets a line, and when all its lines have been written.
static CHANGED: Condvar = Condvar::new();
/// The thread starts with the first line, so a command that logs nothing has none.
static WRITER_THREAD: Once = Once::new();

struct Queue {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    /// Whether a line is queued or is being written.
    is_pending: bool,
    dropped_lines: u64,
}

impl Queue {
    const fn new() -> Self {
        Self {
            lines: VecDeque::new(),
            bytes: 0,
            is_pending: false,
            dropped_lines: 0,
        }
    }

    fn pop(&mut self) -> Option<Vec<u8>> {
        let line = self.lines.pop_front()?;
        self.bytes -= line.len();
        Some(line)
    }

    /// Drops the oldest lines until the rest fit in `max_bytes`. The newest line always stays.
    fn trim_to(&mut self, max_bytes: usize) {
        while self.bytes > max_bytes && self.lines.len() > 1 {
            self.pop();
            self.count_dropped_line();
        }
    }

    fn count_dropped_line(&mut self) {
        self.dropped_lines += 1;
        metrics::counter!(DROPPED_LINES).absolute(self.dropped_lines);
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Queues a line, which must end in a line break. This never waits for the reader.
pub fn write_line(line: impl Into<Vec<u8>>) {
    WRITER_THREAD.call_once(|| {
        let _ = thread::Builder::new()
            .name("log".to_owned())
            .spawn(write_queued_lines);
    });
    let line = line.into();
    let mut queue = queue();
    queue.bytes += line.len();
    queue.lines.push_back(line);
    queue.trim_to(MAX_QUEUED_BYTES);
    let was_pending = mem::replace(&mut queue.is_pending, true);
    if !was_pending {
        CHANGED.notify_all();
    }
}

fn write_queued_lines() {
    // On a terminal, a line takes the place of any progress bar, which is then drawn again below.
    let clear_line: &[u8] = if io::stderr().is_terminal() {
        b"\r\x1b[2K"
    } else {
        b""
    };
    let mut reported_drops = 0;
    loop {
        let mut locked = queue();
        if let Some(line) = locked.pop() {
            drop(locked);
            if io::stderr()
                .write_all(&[clear_line, &line].concat())
                .is_err()
            {
                let mut locked = queue();
                locked.count_dropped_line();
                // A warning could not be written either.
                reported_drops = locked.dropped_lines;
            }
        } else if locked.dropped_lines > reported_drops {
            let count = locked.dropped_lines - reported_drops;
            reported_drops = locked.dropped_lines;
            drop(locked);
            tracing::warn!("dropped {count} log line(s), because standard error was not read");
        } else {
            locked.is_pending = false;
            CHANGED.notify_all();
            drop(CHANGED.wait_while(locked, |queue| !queue.is_pending));
        }
    }
}

/// Waits up to `timeout` for the queued lines to be written. Half-way through that time, all but
/// the last few are dropped, so that a slow reader gets those.
pub fn flush(timeout: Duration) {
    let wait = || drop(CHANGED.wait_timeout_while(queue(), timeout / 2, |queue| queue.is_pending));
    wait();
    queue().trim_to(LAST_LINES_BYTES);
    wait();
}

pub fn describe_metrics() {
    metrics::describe_counter!(
        DROPPED_LINES,
        "Log lines that were dropped, because standard error was not read."
    );
    metrics::counter!(DROPPED_LINES).absolute(queue().dropped_lines);
}

/// The writer for `tracing`, which gives it a whole line at a time.
pub struct QueuedStderr;

impl Write for QueuedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write_line(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
