// The parts of libtorch that tch does not bind. Declared for Rust in shim.rs.
#include <ATen/DeviceAccelerator.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/headeronly/version.h>

#include <dlfcn.h>
#include <malloc.h>

#include <string>

#include "capped_allocator.h"

namespace {

// No exception may reach Rust. Returns null, or a message that lasts until this thread's next call.
template <class Body>
const char* guarded(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

struct CardMemory {
  uint64_t total, free, allocated, reserved, peak_allocated, peak_reserved;
};

extern "C" const char* plimsoll_card_memory(c10::DeviceIndex gpu, CardMemory* out) {
  return guarded([&] {
    const auto [free, total] = at::accelerator::getMemoryInfo(gpu);
    const auto stats = at::accelerator::getDeviceStats(gpu);
    constexpr auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    out->total = total;
    out->free = free;
    out->allocated = stats.allocated_bytes[all].current;
    out->reserved = stats.reserved_bytes[all].current;
    out->peak_allocated = stats.allocated_bytes[all].peak;
    out->peak_reserved = stats.reserved_bytes[all].peak;
  });
}

extern "C" const char* plimsoll_empty_cache() {
  return guarded([] { at::accelerator::emptyCache(); });
}

extern "C" const char* plimsoll_cap_allocator(c10::DeviceIndex gpu, uint64_t bytes) {
  return guarded([&] {
    auto* allocator = static_cast<CappedAllocator*>(c10::getDeviceAllocator(c10::kCUDA));
    const size_t total = allocator->getMemoryInfo(gpu).second;
    allocator->setMemoryFraction(std::min(1.0, double(bytes) / total), gpu);
  });
}

extern "C" const char* plimsoll_libtorch_path() {
  Dl_info library;
  return dladdr(reinterpret_cast<void*>(&at::get_num_threads), &library) ? library.dli_fname : "";
}

extern "C" const char* plimsoll_reset_peaks(c10::DeviceIndex gpu) {
  return guarded([&] { at::accelerator::resetPeakStats(gpu); });
}

struct Dense {
  void* data;
  const int64_t* sizes;
  size_t dims;
  int kind;
};

// Leaves `out` as it is unless the tensor is contiguous and on the CPU.
extern "C" const char* plimsoll_dense(const at::Tensor* tensor, Dense* out) {
  return guarded([&] {
    if (!tensor->is_cpu() || !tensor->is_contiguous()) return;
    const auto sizes = tensor->sizes();
    const auto kind = static_cast<int>(tensor->scalar_type());
    *out = {tensor->data_ptr(), sizes.data(), sizes.size(), kind};
  });
}

extern "C" const char* plimsoll_host_floats(int64_t rows, int64_t columns, at::Tensor** out) {
  return guarded([&] {
    *out = new at::Tensor(at::detail::empty_cpu({rows, columns}, at::kFloat));
  });
}

extern "C" void plimsoll_trim_host_heap() { malloc_trim(0); }

extern "C" const char* plimsoll_torch_version() { return TORCH_VERSION; }
