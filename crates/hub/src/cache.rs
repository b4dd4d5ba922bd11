//! One model's part of the cache, in the layout of Python's `huggingface_hub`.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock         locked by whoever writes that blob
//! models--OWNER--NAME/blobs/ETAG               a file's contents, shared between commits
//! models--OWNER--NAME/snapshots/COMMIT/FILE    a relative link to a blob
//! models--OWNER--NAME/refs/REVISION            the commit of a branch or a tag
//! ```

use std::{
    fs::{self, File, Permissions, TryLockError},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use plimsoll_model::weight_files::names_in;
use plimsoll_units::Bytes;

/// Other users of the cache's group must be able to open a lock file.
const LOCK_MODE: u32 = 0o664;
/// The mode of any new file, before the umask.
const FILE_MODE: u32 = 0o666;

pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, model: &str) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(&name),
        }
    }

    /// The ids of the models that have a folder under `root`.
    pub fn models_in(root: &Path) -> Vec<String> {
        let id_of = |name: String| Some(name.strip_prefix("models--")?.replacen("--", "/", 1));
        names_in(root).into_iter().filter_map(id_of).collect()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn locks(&self) -> &Path {
        &self.locks
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// The file that holds the first bytes of a blob. The name is Plimsoll's own, because other
    /// programs may leave holes in theirs, and a download resumes at the file's length.
    pub fn partial_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.plimsoll.incomplete"))
    }

    /// The commit that `revision` stood for when it was last downloaded.
    pub fn read_ref(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// Replaces the ref in one step, so that another process never reads half of it.
    pub fn write_ref(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.read_ref(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(FILE_MODE))
            .tempfile_in(create_parent(&path)?)?;
        file.write_all(commit.as_bytes())?;
        file.persist(path)?;
        Ok(())
    }

    /// Takes a blob's lock, unless it is held. Closing the returned file releases the lock.
    pub fn try_lock(&self, etag: &str) -> io::Result<Option<File>> {
        fs::create_dir_all(&self.locks)?;
        let file = File::create(self.locks.join(format!("{etag}.lock")))?;
        // Only the file's owner may change its mode, and the owner has done so already.
        let _ = file.set_permissions(Permissions::from_mode(LOCK_MODE));
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Makes a blob the file `name` of a snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(name);
        if link.exists() {
            return Ok(());
        }
        if link.is_symlink() {
            fs::remove_file(&link)?; // It points to a blob that was deleted.
        }
        create_parent(&link)?;
        let parts = Path::new(name).components();
        let depth = parts.filter(|part| *part != Component::CurDir).count();
        symlink(format!("{}blobs/{etag}", "../".repeat(depth + 1)), link)
    }

    /// Creates the folder of the blobs, and returns the room on its disk. Some network file systems
    /// report no size.
    pub fn free_space(&self) -> io::Result<Option<Bytes>> {
        let blobs = self.folder.join("blobs");
        fs::create_dir_all(&blobs)?;
        let disk = rustix::fs::statvfs(&blobs)?;
        let free = Bytes(disk.f_bavail.saturating_mul(disk.f_frsize));
        Ok((disk.f_blocks > 0).then_some(free))
    }

    pub fn cannot_write(&self, cause: impl std::fmt::Display) -> String {
        format!(
            "cannot write to {}: {cause}; HF_HUB_CACHE moves the cache",
            self.folder.display()
        )
    }
}

pub(crate) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether `path` names something inside whichever folder it is joined to.
pub(crate) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(parent)?;
    Ok(parent)
}
