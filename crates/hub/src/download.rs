//! Brings files of one commit into the cache.

use std::{
    fs,
    io::{self, SeekFrom},
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use plimsoll_units::Bytes;
use tokio::{
    fs::File,
    io::{AsyncSeekExt, AsyncWriteExt},
};

use crate::{
    cache::Cache,
    client::{Client, RemoteFile},
    progress::{Progress, Watcher},
    retry::{Failure, Retries},
};

pub(crate) const PARALLEL_DOWNLOADS: usize = 8;
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Downloader<'a> {
    pub client: &'a Client<'a>,
    pub cache: &'a Cache,
    pub commit: &'a str,
    pub metadata_retries: Retries,
    pub download_retries: Retries,
    pub watcher: Option<Watcher>,
}

impl Downloader<'_> {
    /// Downloads those of the files that the snapshot lacks. If it lacks none, this asks the hub
    /// nothing and writes nothing.
    pub async fn download(&self, names: Vec<String>) -> Result<(), String> {
        let snapshot = self.cache.snapshot(self.commit);
        let mut missing = names;
        missing.retain(|name| !snapshot.join(name).exists());
        if missing.is_empty() {
            return Ok(());
        }

        let files: Vec<RemoteFile> = stream::iter(missing)
            .map(|name| self.describe(name))
            .buffered(PARALLEL_DOWNLOADS)
            .try_collect()
            .await?;
        self.check_free_space(&files)?;

        let progress = &Progress::new(&files, self.watcher.clone());
        let downloads = stream::iter(files).map(Ok);
        downloads
            .try_for_each_concurrent(PARALLEL_DOWNLOADS, |file| async move {
                let added = self.add_to_snapshot(&file, progress).await;
                added.map_err(|problem| format!("{}: {problem}", file.name))
            })
            .await
    }

    pub async fn describe(&self, name: String) -> Result<RemoteFile, String> {
        let mut retries = self.metadata_retries;
        loop {
            let failure = match self.client.describe(self.commit, &name).await {
                Ok(file) => return Ok(file),
                Err(failure) => failure,
            };
            let waited = retries.wait(&name, failure).await;
            waited.map_err(|problem| format!("{name}: {problem}"))?;
        }
    }

    fn check_free_space(&self, files: &[RemoteFile]) -> Result<(), String> {
        let free = self.cache.free_space();
        let free = free.map_err(|error| self.cache.cannot_write(error))?;
        let needed: Bytes = files
            .iter()
            .filter(|file| !self.cache.blob(&file.etag).exists())
            .map(|file| Bytes(file.size.unwrap_or(0) - self.resume_offset(file)))
            .sum();
        match free {
            Some(free) if needed > free => Err(self.cache.cannot_write(format_args!(
                "the download needs {needed}, and the disk has {free} free"
            ))),
            _ => Ok(()),
        }
    }

    /// How many of the file's bytes earlier tries have left in the cache. The count is zero if it
    /// cannot be checked against the file's size.
    fn resume_offset(&self, file: &RemoteFile) -> u64 {
        match (fs::metadata(self.cache.partial_blob(&file.etag)), file.size) {
            (Ok(partial), Some(size)) if partial.len() <= size => partial.len(),
            _ => 0,
        }
    }

    async fn add_to_snapshot(&self, file: &RemoteFile, progress: &Progress) -> Result<(), String> {
        let cannot_write = |error| self.cache.cannot_write(error);
        let _lock = self.lock(file).await.map_err(cannot_write)?;
        // Whoever held the lock may have downloaded the file.
        let is_in_snapshot = self.cache.snapshot(self.commit).join(&file.name).exists();
        let blob = self.cache.blob(&file.etag);
        if !is_in_snapshot && !blob.exists() {
            progress.start(file);
            self.fill_partial_blob(file, progress).await?;
            fs::rename(self.cache.partial_blob(&file.etag), blob).map_err(cannot_write)?;
        }
        let linked = self.cache.link(self.commit, &file.name, &file.etag);
        linked.map_err(cannot_write)
    }

    /// This polls, because a thread that is blocked on a lock would hold up a shutdown.
    async fn lock(&self, file: &RemoteFile) -> io::Result<fs::File> {
        let mut has_logged = false;
        loop {
            if let Some(lock) = self.cache.try_lock(&file.etag)? {
                return Ok(lock);
            }
            if !has_logged {
                tracing::info!("waiting for another process to download {}", file.name);
                has_logged = true;
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
    }

    /// A try that gets further than any before it earns new retries, so that a large file arrives
    /// over a connection that drops often.
    async fn fill_partial_blob(
        &self,
        file: &RemoteFile,
        progress: &Progress,
    ) -> Result<(), String> {
        let mut retries = self.download_retries;
        let mut furthest = self.resume_offset(file);
        while let Err(failure) = self.resume(file, progress).await {
            let reached = self.resume_offset(file);
            if reached > furthest {
                furthest = reached;
                retries = self.download_retries;
            }
            retries.wait(&file.name, failure).await?;
        }
        Ok(())
    }

    /// Makes one try at getting the rest of the file into its partial blob.
    async fn resume(&self, file: &RemoteFile, progress: &Progress) -> Result<(), Failure> {
        let cannot_write = |error| Failure::Permanent(self.cache.cannot_write(error));
        let offset = self.resume_offset(file);
        if offset > 0 && Some(offset) == file.size {
            return Ok(());
        }
        let mut body = self.client.open(file, offset).await?;

        let mut partial = File::options()
            .create(true)
            .write(true)
            .truncate(body.start == 0)
            .open(self.cache.partial_blob(&file.etag))
            .await
            .map_err(cannot_write)?;
        let start = SeekFrom::Start(body.start);
        let mut length = partial.seek(start).await.map_err(cannot_write)?;
        while let Some(chunk) = body.next_chunk().await? {
            let chunk = chunk.as_ref();
            length += chunk.len() as u64;
            if let Some(size) = file.size.filter(|&size| length > size) {
                // These are not the file's bytes, so no later try may build on them.
                partial.set_len(0).await.map_err(cannot_write)?;
                let problem = format!("the hub sent more than the file's {size} bytes");
                return Err(Failure::Permanent(problem));
            }
            partial.write_all(chunk).await.map_err(cannot_write)?;
            partial.flush().await.map_err(cannot_write)?;
            progress.set_length(file, length);
        }
        if let Some(size) = file.size.filter(|&size| length < size) {
            let problem = format!("the hub sent {length} of the file's {size} bytes");
            return Err(Failure::transient(problem));
        }
        // A blob is trusted by its name alone, so a power cut must not leave an empty one.
        partial.sync_data().await.map_err(cannot_write)
    }
}
