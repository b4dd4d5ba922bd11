//! Copies through pinned host memory, which the driver makes without waiting for the GPU.

use std::{ffi::c_uint, ptr, slice};

use super::{
    Context,
    api::{Api, DEFAULT_STREAM, Handle},
};
use crate::{Ptr, Result, Transfer};

const EVENT_DISABLE_TIMING: c_uint = 2;
/// Pinning is slow, so a buffer starts at this many words and grows by doubling.
const MIN_WORDS: usize = 1 << 16;

pub(super) struct PinnedTransfer {
    api: &'static Api,
    context: Context,
    outgoing: Pinned,
    incoming: Pinned,
    downloaded_words: usize,
    /// This event is recorded after each copy.
    event: Handle,
    /// Whether a copy may still be using one of the buffers.
    is_busy: bool,
}

impl PinnedTransfer {
    pub fn new(context: Context) -> Result<Self> {
        context.enter()?;
        let api = context.api;
        let outgoing = Pinned::new(api, 0)?;
        let incoming = Pinned::new(api, 0)?;
        let mut event = ptr::null_mut();
        // SAFETY: the call writes only to its first argument.
        unsafe { api.cuEventCreate(&mut event, EVENT_DISABLE_TIMING)? };
        Ok(Self {
            api,
            context,
            outgoing,
            incoming,
            downloaded_words: 0,
            event,
            is_busy: false,
        })
    }

    fn mark_busy(&mut self) -> Result<()> {
        self.is_busy = true;
        // SAFETY: the event is ours.
        unsafe { self.api.cuEventRecord(self.event, DEFAULT_STREAM) }
    }

    fn finish(&mut self) -> Result<()> {
        if self.is_busy {
            // SAFETY: the event is ours.
            unsafe { self.api.cuEventSynchronize(self.event)? };
            self.is_busy = false;
        }
        Ok(())
    }
}

impl Transfer for PinnedTransfer {
    unsafe fn upload(&mut self, words: &[u32], to: Ptr<u32>) -> Result<()> {
        self.context.enter()?;
        self.finish()?;
        if words.len() > self.outgoing.words {
            self.outgoing = Pinned::new(self.api, words.len())?;
        }
        // SAFETY: the buffer is long enough and no copy is using it. The caller vouches for `to`.
        unsafe {
            ptr::copy_nonoverlapping(words.as_ptr(), self.outgoing.data, words.len());
            self.api.cuMemcpyHtoDAsync_v2(
                to.address(),
                self.outgoing.data,
                size_of_val(words),
                DEFAULT_STREAM,
            )?;
        }
        self.mark_busy()
    }

    unsafe fn start_download(&mut self, from: Ptr<u32>, words: usize) -> Result<()> {
        self.context.enter()?;
        if words > self.incoming.words {
            self.finish()?;
            self.incoming = Pinned::new(self.api, words)?;
        }
        // SAFETY: the buffer is long enough, and the caller vouches for `from`.
        unsafe {
            self.api.cuMemcpyDtoHAsync_v2(
                self.incoming.data,
                from.address(),
                4 * words,
                DEFAULT_STREAM,
            )?
        };
        self.downloaded_words = words;
        self.mark_busy()
    }

    fn wait(&mut self) -> Result<&[u32]> {
        self.finish()?;
        // SAFETY: the download has written that many words, and another needs `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.incoming.data, self.downloaded_words) })
    }
}

impl Drop for PinnedTransfer {
    fn drop(&mut self) {
        // These calls fail only on a GPU that has failed already.
        let _ = self.finish();
        // SAFETY: the event is ours.
        let _ = unsafe { self.api.cuEventDestroy_v2(self.event) };
    }
}

struct Pinned {
    api: &'static Api,
    data: *mut u32,
    words: usize,
}

impl Pinned {
    fn new(api: &'static Api, least_words: usize) -> Result<Self> {
        let words = least_words.next_power_of_two().max(MIN_WORDS);
        let mut data = ptr::null_mut();
        // SAFETY: the call writes only to its first argument.
        unsafe { api.cuMemHostAlloc(&mut data, 4 * words, 0)? };
        Ok(Self { api, data, words })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and its transfer has waited for the copies that used it.
        let _ = unsafe { self.api.cuMemFreeHost(self.data) };
    }
}
