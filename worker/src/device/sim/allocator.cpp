// The GPU's memory, counted as libtorch's caching allocator counts expandable segments.
// Blocks always pack perfectly here; on a real GPU they can fragment.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <mutex>

#include "../capped_allocator.h"
#include "sim.h"

namespace sim {
namespace {

constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kBlock = 512;
constexpr uint64_t kPoisonSpan = 16 * kMiB;

uint64_t round_up(uint64_t bytes, uint64_t unit) { return (bytes + unit - 1) / unit * unit; }

// New memory is all 0xFF, which is NaN in every float type. A large block is copy-on-write views of
// one poisoned file, so a GPU can be larger than the machine as long as its KV cache stays unused.
void* take_poisoned(uint64_t bytes) {
  if (bytes < kPoisonSpan) {
    void* data = std::aligned_alloc(kBlock, bytes);
    TORCH_CHECK(data, "the host has no memory left to simulate the card");
    return std::memset(data, 0xFF, bytes);
  }
  static const int file = [] {
    const std::vector<char> poison(kPoisonSpan, '\xFF');
    const int file = memfd_create("plimsoll-sim", MFD_CLOEXEC);
    const auto written = write(file, poison.data(), kPoisonSpan);
    TORCH_CHECK(written == kPoisonSpan, "cannot simulate the card's memory");
    return file;
  }();
  constexpr int kLazy = MAP_PRIVATE | MAP_NORESERVE;
  auto* data = static_cast<char*>(mmap(nullptr, bytes, PROT_NONE, kLazy | MAP_ANONYMOUS, -1, 0));
  bool mapped = data != MAP_FAILED;
  for (uint64_t at = 0; mapped && at < bytes; at += kPoisonSpan) {
    const uint64_t length = std::min(kPoisonSpan, bytes - at);
    void* view = mmap(data + at, length, PROT_READ | PROT_WRITE, kLazy | MAP_FIXED, file, 0);
    mapped = view != MAP_FAILED;
  }
  TORCH_CHECK(mapped, "the host has no memory left to simulate the card");
  return data;
}

// Memory is reserved a page at a time, and stays reserved after its blocks are freed.
struct Pool {
  uint64_t page;
  uint64_t allocated = 0;
  uint64_t reserved = 0;

  uint64_t growth_for(uint64_t bytes) const {
    return std::max(round_up(allocated + bytes, page), reserved) - reserved;
  }
  void trim() { reserved = round_up(allocated, page); }
};

std::mutex mutex;

struct Books {
  Pool small_blocks{2 * kMiB};
  Pool large_blocks{20 * kMiB};
  uint64_t peak_allocated = 0;
  uint64_t peak_reserved = 0;

  Pool& pool_for(uint64_t bytes) { return bytes <= kMiB ? small_blocks : large_blocks; }
  uint64_t reserved() const { return small_blocks.reserved + large_blocks.reserved; }
  uint64_t allocated() const { return small_blocks.allocated + large_blocks.allocated; }
  void trim() {
    small_blocks.trim();
    large_blocks.trim();
  }
};

Books books[kMaxGpus];

uint64_t unclaimed(c10::DeviceIndex gpu) {
  const uint64_t claimed = settings[gpu].context + books[gpu].reserved() + neighbours[gpu];
  return settings[gpu].memory - std::min(settings[gpu].memory, claimed);
}

void charge(c10::DeviceIndex gpu, uint64_t bytes) {
  const std::lock_guard lock(mutex);
  Books& own = books[gpu];
  Pool& pool = own.pool_for(bytes);
  const uint64_t number = counts.allocations++;
  const auto fits = [&] {
    const uint64_t growth = pool.growth_for(bytes);
    const bool doomed = failing.first <= number && number < failing.second;
    const bool is_under_cap = own.reserved() + growth <= settings[gpu].allocator_cap;
    return !doomed && growth <= unclaimed(gpu) && is_under_cap;
  };
  if (!fits()) own.trim();
  TORCH_CHECK_WITH(OutOfMemoryError, fits(), "CUDA out of memory. Tried to allocate ", bytes,
                   " bytes");
  pool.reserved += pool.growth_for(bytes);
  pool.allocated += bytes;
  own.peak_allocated = std::max(own.peak_allocated, own.allocated());
  own.peak_reserved = std::max(own.peak_reserved, own.reserved());
}

struct Block {
  void* data;
  uint64_t bytes;
  c10::DeviceIndex gpu;
};

void release(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (!block->data || block->bytes < kPoisonSpan) std::free(block->data);
  else munmap(block->data, block->bytes);
  const std::lock_guard lock(mutex);
  books[block->gpu].pool_for(block->bytes).allocated -= block->bytes;
}

struct SimAllocator final : CappedAllocator {
  c10::DataPtr allocate(size_t asked) override {
    const c10::Device label =
        Launch::active() ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, current_gpu);
    if (asked == 0) return {nullptr, label};
    const uint64_t bytes = round_up(asked, kBlock);
    charge(current_gpu, bytes);
    void* data = take_poisoned(bytes);
    return {data, new Block{data, bytes, current_gpu}, release, label};
  }

  void emptyCache(c10::MempoolId_t) override {
    const std::lock_guard lock(mutex);
    for (Books& own : books) own.trim();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex gpu) override {
    const std::lock_guard lock(mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = books[gpu].allocated();
    stats.allocated_bytes[0].peak = books[gpu].peak_allocated;
    stats.reserved_bytes[0].current = books[gpu].reserved();
    stats.reserved_bytes[0].peak = books[gpu].peak_reserved;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex gpu) override {
    const std::lock_guard lock(mutex);
    books[gpu].peak_allocated = books[gpu].allocated();
    books[gpu].peak_reserved = books[gpu].reserved();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex gpu) override {
    const std::lock_guard lock(mutex);
    return {unclaimed(gpu), settings[gpu].memory};
  }

  double getMemoryFraction(c10::DeviceIndex gpu) override {
    return double(settings[gpu].allocator_cap) / settings[gpu].memory;
  }

  void setMemoryFraction(double fraction, c10::DeviceIndex gpu) override {
    const std::lock_guard lock(mutex);
    settings[gpu].allocator_cap = std::llround(fraction * settings[gpu].memory);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
};

}  // namespace

c10::DeviceAllocator& allocator() {
  static auto* const instance = new SimAllocator;
  return *instance;
}

c10::DataPtr cublas_workspace(const at::Tensor& operand) {
  TORCH_CHECK(operand.is_cuda(), "Expected all tensors to be on the same device, but found cpu");
  const c10::DeviceIndex gpu = operand.device().index();
  const uint64_t bytes = settings[gpu].major >= 9 ? 32 * kMiB : 8 * kMiB + kMiB / 8;
  charge(gpu, bytes);
  return {nullptr, new Block{nullptr, bytes, gpu}, release, operand.device()};
}

void move_to_card(const at::Tensor& tensor) {
  c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (storage->allocator() == &allocator()) return;
  storage->set_data_ptr_noswap(allocator().clone(storage->data(), storage->nbytes()));
  storage->set_allocator(&allocator());
}

}  // namespace sim
