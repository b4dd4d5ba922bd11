//! A repository of GGUF files: only the chosen one is downloaded, and only its header to plan with.

use std::{
    fs,
    path::{Path, PathBuf},
};

use futures::{StreamExt, stream};
use plimsoll_model::{
    config::ModelSpec,
    gguf::{Choice, Choices, FIRST_READ_BYTES, HEADER_ONLY, Header, HeaderError, Variant},
};
use plimsoll_units::Bytes;

use crate::{
    client::RemoteFile,
    download::{Downloader, PARALLEL_DOWNLOADS},
    retry::Failure,
};

impl Downloader<'_> {
    /// Writes the headers of a variant's files into `folder`, and returns the path of the first.
    pub async fn download_headers(
        &self,
        variant: &Variant,
        folder: &Path,
    ) -> Result<PathBuf, String> {
        let path_of = |name: &str| {
            let own_name = name.rsplit('/').next().unwrap_or(name);
            folder.join(format!("{own_name}{HEADER_ONLY}"))
        };
        for name in &variant.files {
            let file = self.describe(name.clone()).await?;
            let mut retries = self.download_retries;
            let header = loop {
                match self.read_header(&file).await {
                    Ok(header) => break header,
                    Err(failure) => retries.wait(name, failure).await?,
                }
            };
            let path = path_of(name);
            let written = fs::write(&path, header);
            written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
        Ok(path_of(&variant.files[0]))
    }

    /// Nothing says how long a header is, so the file is read until it can be parsed. That takes at
    /// most twice its length.
    async fn read_header(&self, file: &RemoteFile) -> Result<Vec<u8>, Failure> {
        let mut body = self.client.open(file, 0).await?;
        let mut bytes = Vec::new();
        let mut next_try = FIRST_READ_BYTES;
        while let Some(chunk) = body.next_chunk().await? {
            bytes.extend_from_slice(chunk.as_ref());
            if bytes.len() >= next_try {
                // Whoever opens the header will say what is wrong with one that is invalid.
                if Header::parse(&bytes).err() != Some(HeaderError::Truncated) {
                    break;
                }
                next_try = 2 * bytes.len();
            }
        }
        Ok(bytes)
    }

    /// The variants with their sizes. What cannot be had is left out, since the list is only advice.
    pub async fn choices(
        &self,
        model: &str,
        tag: Option<&str>,
        variants: Vec<Variant>,
        scratch: &Path,
    ) -> Choices {
        let sized = stream::iter(variants).map(|variant| self.sized(variant));
        let sized = sized.buffered(PARALLEL_DOWNLOADS).collect().await;
        let mut choices = Choices::new(model, tag, sized);
        if let Some((variant, size)) = choices.smallest_supported()
            && let Ok(path) = self.download_headers(variant, scratch).await
        {
            choices.sample = ModelSpec::read(&path).ok().map(|spec| (spec, size));
        }
        choices
    }

    async fn sized(&self, variant: Variant) -> Choice {
        let mut sizes = Vec::new();
        for name in &variant.files {
            let file = self.describe(name.clone()).await.ok();
            sizes.push(file.and_then(|file| file.size).map(Bytes));
        }
        Choice::new(variant, sizes.into_iter().sum())
    }
}
