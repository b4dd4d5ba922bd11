//! Shows how far downloads have come.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use plimsoll_units::Bytes;

use crate::client::RemoteFile;

/// The bar is one line, which a log line can clear and take the place of.
const BAR_TEMPLATE: &str = "downloading {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
/// A smaller file downloads too quickly to deserve a log line.
const MIN_LOGGED_SIZE: Bytes = Bytes::mib(1);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Is given a sentence about a download's progress.
pub type Watcher = Arc<dyn Fn(&str) + Send + Sync>;

/// One bar for some files on a terminal, and log lines elsewhere.
pub(crate) struct Progress {
    bar: ProgressBar,
    total: Bytes,
    watcher: Option<Watcher>,
    state: Mutex<State>,
}

struct State {
    /// What has arrived of each file.
    lengths: BTreeMap<String, u64>,
    next_watch: Instant,
    next_log: Instant,
}

impl Progress {
    /// The bar is cleared when this is dropped.
    pub fn new(files: &[RemoteFile], watcher: Option<Watcher>) -> Self {
        let total = Bytes(files.iter().filter_map(|file| file.size).sum());
        let style = ProgressStyle::with_template(BAR_TEMPLATE)
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let state = State {
            lengths: BTreeMap::new(),
            next_watch: Instant::now(),
            next_log: Instant::now() + LOG_INTERVAL,
        };
        Self {
            bar: ProgressBar::new(total.0)
                .with_style(style)
                .with_finish(ProgressFinish::AndClear),
            total,
            watcher,
            state: Mutex::new(state),
        }
    }

    pub fn start(&self, file: &RemoteFile) {
        let size = Bytes(file.size.unwrap_or(0));
        if !io::stderr().is_terminal() && size >= MIN_LOGGED_SIZE {
            tracing::info!("downloading {} ({size})", file.name);
        }
    }

    pub fn set_length(&self, file: &RemoteFile, length: u64) {
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.lengths.insert(file.name.clone(), length);
        let arrived = Bytes(state.lengths.values().sum());
        self.bar.set_position(arrived.0);

        let sentence = || format!("downloading: {arrived} of {}", self.total.max(arrived));
        let now = Instant::now();
        if let Some(watcher) = self.watcher.as_ref().filter(|_| now >= state.next_watch) {
            state.next_watch = now + WATCH_INTERVAL;
            watcher(&sentence());
        }
        if now >= state.next_log && !io::stderr().is_terminal() {
            state.next_log = now + LOG_INTERVAL;
            tracing::info!("{}", sentence());
        }
    }
}
