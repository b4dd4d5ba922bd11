//! Keeps templates and tokenizers off the threads that move other streams' tokens.

use std::sync::Arc;

use plimsoll_proto::Failure;
use tokio::sync::Semaphore;

use super::Input;

/// A burst that workers have room for must not be refused on its way to them.
const BURST: usize = 1024;

pub struct TokenizerThreads {
    max_queue: usize,
    /// Bounds the inputs that wait for a thread.
    places: Semaphore,
    short: Arc<Semaphore>,
    /// Long texts take turns on a thread of their own, so they hold up no short one.
    long: Arc<Semaphore>,
}

impl TokenizerThreads {
    pub fn new(max_queue: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let [short, long] = [cores, 1].map(|threads| Arc::new(Semaphore::new(threads)));
        Self { max_queue, places: Semaphore::new(max_queue + BURST), short, long }
    }

    pub async fn run(
        &self,
        input: Input,
        work: impl FnOnce(&Input) -> Result<Vec<u32>, Failure> + Send + 'static,
    ) -> Result<Vec<u32>, Failure> {
        let _place =
            self.places.try_acquire().map_err(|_| Failure::QueueFull { max_queue: self.max_queue })?;
        // The thread holds its permit, because it runs on even if the client leaves.
        let thread =
            Arc::clone(if input.is_long_text() { &self.long } else { &self.short }).acquire_owned().await;
        let result = tokio::task::spawn_blocking(move || (work(&input), thread).0).await;
        result.map_err(|_| Failure::Internal("the tokenizer failed".to_owned()))?
    }
}
