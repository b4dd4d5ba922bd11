// Simulated GPUs. Their tensors lie in host memory but carry the CUDA dispatch key, so the
// code above libtorch cannot tell them from real ones. One thread at a time may use them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/library.h>

#include <atomic>
#include <vector>

namespace sim {

// MAX_SPLIT in plimsoll_plan.
constexpr int kMaxGpus = 16;

// Mirrored in mod.rs.
struct Settings {
  uint64_t memory, context, allocator_cap;
  uint32_t major, minor;
  // Looking this token up fails, or hangs. A negative value names no token.
  int64_t fatal_row;
  bool hangs;
};

// Mirrored in mod.rs.
struct Counts {
  uint64_t launches, uploads, read_backs, allocations;
};

inline Settings settings[kMaxGpus];
// The GPU that allocations are charged to.
inline c10::DeviceIndex current_gpu = 0;
inline Counts counts;
// The bytes that another process wants of each GPU, and takes as soon as they are free.
inline std::atomic<uint64_t> neighbours[kMaxGpus];
// The allocations numbered from the first up to the second fail.
inline std::pair<uint64_t, uint64_t> failing;

// allocator.cpp
c10::DeviceAllocator& allocator();
// Charges an operand's GPU, for as long as the result lives, for what cuBLAS borrows for a matmul.
c10::DataPtr cublas_workspace(const at::Tensor& operand);
// Charges the GPU for a tensor that a CPU kernel made, unless it is already there.
void move_to_card(const at::Tensor& tensor);

// dispatch.cpp
// While a launch lives, its tensors are labelled as CPU tensors, so that CPU kernels accept them.
// What those kernels allocate for themselves costs the GPU nothing.
class Launch {
 public:
  explicit Launch(std::vector<at::Tensor> tensors);
  Launch(const Launch&) = delete;
  ~Launch();
  static bool active();
  // Takes a result, which is on the GPU once the launch ends.
  void keep(const at::Tensor& result);

 private:
  std::vector<at::Tensor> tensors_;
  c10::Device device_;
};

// Fails as a device-side assert does: this call and every later one.
[[noreturn]] void poison(const std::string& cause);

// stand_ins.cpp
void register_stand_ins(torch::Library& aten);

}  // namespace sim
