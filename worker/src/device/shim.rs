//! Safe calls into `shim.cpp`.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr, c_char, c_void},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use tch::{Kind, TchError, Tensor};
use torch_sys::C_tensor;

/// What the driver and libtorch's allocator say of the GPU, in bytes.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct CardMemory {
    pub total: u64,
    pub free: u64,
    /// Held by tensors.
    pub allocated: u64,
    /// Held by the allocator: `allocated` and its cache.
    pub reserved: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
}

#[repr(C)]
struct RawDense {
    data: *mut c_void,
    sizes: *const usize,
    dims: usize,
    kind: std::ffi::c_int,
}

unsafe extern "C" {
    safe fn plimsoll_card_memory(gpu: i8, out: &mut CardMemory) -> *const c_char;
    safe fn plimsoll_empty_cache() -> *const c_char;
    safe fn plimsoll_cap_allocator(gpu: i8, bytes: u64) -> *const c_char;
    safe fn plimsoll_libtorch_path() -> *const c_char;
    safe fn plimsoll_reset_peaks(gpu: i8) -> *const c_char;
    fn plimsoll_dense(tensor: *const C_tensor, out: &mut RawDense) -> *const c_char;
    safe fn plimsoll_host_floats(rows: i64, columns: i64, out: &mut *mut C_tensor)
    -> *const c_char;
    safe fn plimsoll_torch_version() -> *const c_char;
    safe fn plimsoll_trim_host_heap();
}

fn check(message: *const c_char) -> Result<(), TchError> {
    if message.is_null() {
        return Ok(());
    }
    // SAFETY: the shim returns a C string that lives until this thread calls it again.
    let message = unsafe { CStr::from_ptr(message) };
    Err(TchError::Torch(message.to_string_lossy().into_owned()))
}

/// `gpu` is libtorch's index, here and below.
pub fn card_memory(gpu: usize) -> Result<CardMemory, TchError> {
    let mut memory = CardMemory::default();
    check(plimsoll_card_memory(gpu as i8, &mut memory))?;
    Ok(memory)
}

/// Returns the allocator's cached memory to the driver.
pub fn empty_cache() -> Result<(), TchError> {
    check(plimsoll_empty_cache())
}

/// From now on the allocator refuses to hold more than this.
pub fn cap_allocator(gpu: usize, bytes: u64) -> Result<(), TchError> {
    check(plimsoll_cap_allocator(gpu as i8, bytes))
}

/// The folder that libtorch's libraries were loaded from.
pub fn libtorch_folder() -> PathBuf {
    // SAFETY: the pointer is the loader's own string, or an empty literal.
    let path = unsafe { CStr::from_ptr(plimsoll_libtorch_path()) };
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    path.parent().unwrap_or(path).to_owned()
}

pub fn reset_peaks(gpu: usize) -> Result<(), TchError> {
    check(plimsoll_reset_peaks(gpu as i8))
}

/// Returns the host's freed memory to the system, including holes in the middle of the heap.
pub fn trim_host_heap() {
    plimsoll_trim_host_heap();
}

/// The elements and the shape of a contiguous tensor on the CPU, if it is one and has elements
/// of this kind.
///
/// This and [`host_floats`] are one call where tch makes several. A small model's step has hundreds
/// of each.
pub fn dense(tensor: &Tensor, kind: Kind) -> Option<(*mut c_void, &[usize])> {
    let mut raw = RawDense {
        data: std::ptr::null_mut(),
        sizes: std::ptr::null(),
        dims: 0,
        kind: -1,
    };
    // SAFETY: the tensor is alive.
    check(unsafe { plimsoll_dense(tensor.as_ptr(), &mut raw) }).ok()?;
    // The numbers of c10::ScalarType.
    let is_of_kind = matches!(
        (kind, raw.kind),
        (Kind::Int, 3) | (Kind::Half, 5) | (Kind::Float, 6) | (Kind::BFloat16, 15)
    );
    if !is_of_kind {
        return None;
    }
    // SAFETY: sizes are 64 bits and not negative, and last as long as the tensor keeps its shape.
    let sizes = unsafe { std::slice::from_raw_parts(raw.sizes, raw.dims) };
    Some((raw.data, sizes))
}

/// An f32 matrix on the CPU, with nothing written in it.
pub fn host_floats(rows: usize, columns: usize) -> Result<Tensor, TchError> {
    let mut tensor = std::ptr::null_mut();
    let error = plimsoll_host_floats(rows as i64, columns as i64, &mut tensor);
    check(error)?;
    // SAFETY: the tensor is new, and nothing else owns it.
    Ok(unsafe { Tensor::from_ptr(tensor) })
}

/// The version of libtorch that the worker was built with.
pub fn torch_version() -> String {
    // SAFETY: the pointer is a string literal.
    let version = unsafe { CStr::from_ptr(plimsoll_torch_version()) };
    version.to_string_lossy().into_owned()
}
