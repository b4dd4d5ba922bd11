//! Notices when a checkpoint's files are written to while a worker depends on them.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use plimsoll_model::{ModelError, lora::Adapter, weight_files::weight_files};

/// The size and the time of the last write of each weight file, as a worker first found them.
///
/// A worker reads weights from files that it keeps open, so a file that is deleted or replaced does
/// no harm. One that is overwritten in place no longer matches its header or the fingerprint.
pub struct FileStamps(Vec<StampedFile>);

struct StampedFile {
    path: PathBuf,
    file: File,
    stamp: Stamp,
}

#[derive(PartialEq)]
struct Stamp {
    size: u64,
    modified: SystemTime,
}

impl FileStamps {
    pub fn take(model: &Path, adapters: &[Adapter]) -> Result<Self, ModelError> {
        let mut files = Vec::new();
        let of_adapters = adapters.iter().map(Adapter::weight_file);
        for path in weight_files(model)?.into_iter().chain(of_adapters) {
            let unreadable = |error: io::Error| ModelError::file(&path, error);
            let file = File::open(&path).map_err(unreadable)?;
            let stamp = stamp_of(&file).map_err(unreadable)?;
            files.push(StampedFile { path, file, stamp });
        }
        Ok(Self(files))
    }

    /// Fails if any file has been written to.
    pub fn check(&self) -> Result<(), ModelError> {
        for StampedFile { path, file, stamp } in &self.0 {
            if stamp_of(file).map_err(|error| ModelError::file(path, error))? != *stamp {
                let problem = "was overwritten after the worker had started; a restart loads it";
                return Err(ModelError::file(path, problem));
            }
        }
        Ok(())
    }
}

fn stamp_of(file: &File) -> io::Result<Stamp> {
    let metadata = file.metadata()?;
    Ok(Stamp {
        size: metadata.len(),
        modified: metadata.modified()?,
    })
}
