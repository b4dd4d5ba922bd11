// Takes the CUDA dispatch key: checks each operation as a card would, and runs it on the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <set>
#include <thread>

#include "sim.h"

namespace sim {
namespace {

thread_local bool launching = false;
std::string sticky_error;

// Some operations have a CPU kernel and no CUDA kernel, so only those known to have both may run.
// Look an operation up in PyTorch's native_functions.yaml before adding it.
const std::set<std::string> kOnCuda = {
    "_local_scalar_dense", "_softmax", "add", "addcmul", "amax", "bitwise_and",
    "bitwise_right_shift", "bmm", "cat", "copy_", "cos", "div", "exp", "fill_", "flip", "gelu",
    "gt", "index_copy", "index_fill_", "index_select", "lt", "masked_fill_", "maximum", "minimum",
    "mul", "native_layer_norm", "resize_", "rsqrt", "sigmoid", "silu", "sin", "softplus", "sub",
    "sum", "tanh", "zero_"};
// A bad index in one of these is a device-side assert.
const std::set<std::string> kIndexing = {"index_copy", "index_fill_", "index_select"};

void relabel(const at::Tensor& tensor, c10::Device device) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  c10::Storage storage = impl->storage();
  storage.unsafeGetStorageImpl()->mutable_data_ptr().unsafe_set_device(device);
  impl->set_storage_keep_dtype(storage);
  impl->_change_backend_component_keys(device);
}

void collect_tensors(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) collect_tensors(item, tensors);
}

std::vector<at::Tensor> tensors_from(const torch::jit::Stack& stack, size_t first) {
  std::vector<at::Tensor> tensors;
  for (size_t i = first; i < stack.size(); i++) collect_tensors(stack[i], tensors);
  return tensors;
}

// A step's token ids are the first thing that it uploads, which tells them from its other indices.
void strike_if_fatal(const at::Tensor& rows) {
  const Settings& fault = settings[0];
  if (fault.fatal_row < 0) return;
  if (rows.dtype() != at::kInt || rows.storage_offset() != 0) return;
  const int* ids = rows.const_data_ptr<int>();
  if (std::find(ids, ids + rows.numel(), fault.fatal_row) == ids + rows.numel()) return;
  while (fault.hangs) std::this_thread::sleep_for(std::chrono::hours(1));
  poison("as --sim-fault asks");
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string name = op.schema().name().substr(std::size("aten::") - 1);
  TORCH_CHECK_NOT_IMPLEMENTED(kOnCuda.contains(name), "the simulated GPU does not know ", name,
                              " to run on CUDA");
  const size_t first = stack->size() - op.schema().arguments().size();
  for (size_t i = first; i < stack->size(); i++)
    if ((*stack)[i].isDevice()) (*stack)[i] = c10::Device(c10::kCPU);

  // Only a copy, or a scalar, may come from the host.
  auto arguments = tensors_from(*stack, first);
  const bool is_copy = name == "copy_";
  const bool reads_back = name == "_local_scalar_dense" || (is_copy && arguments[0].is_cpu());
  counts.read_backs += reads_back;
  counts.uploads += is_copy && arguments[1].is_cpu();
  std::erase_if(arguments, [&](const at::Tensor& tensor) {
    return tensor.is_cpu() && (is_copy || tensor.dim() == 0);
  });

  if (name == "index_select") strike_if_fatal(arguments[1]);

  c10::DataPtr borrowed;
  if (name == "bmm") borrowed = cublas_workspace(arguments[0]);
  Launch launch(std::move(arguments));
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    if (kIndexing.contains(name) && cause.find("out of ") != std::string::npos &&
        !cause.starts_with("CUDA"))
      poison(cause);
    throw;
  }
  if (!reads_back)
    for (const auto& result : tensors_from(*stack, first)) launch.keep(result);
}

at::ScalarType checked_type(std::optional<at::ScalarType> asked) {
  const auto type = c10::dtype_or_default(asked);
  TORCH_CHECK(type != at::kBFloat16 || settings[current_gpu].major >= 8,
              "bf16 needs compute capability 8.0 or newer");
  return type;
}

c10::DeviceIndex index_of(std::optional<at::Device> device) {
  TORCH_CHECK(device && device->has_index(), "a tensor must say which GPU it is for");
  return device->index();
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  current_gpu = index_of(device);
  return at::detail::empty_generic(size, &allocator(), c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   checked_type(type), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  current_gpu = index_of(device);
  return at::detail::empty_strided_generic(size, stride, &allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           checked_type(type));
}

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kMaxGpus; }
  int getNumGPUs() const override { return kMaxGpus; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

void take_over_cuda() {
  at::CUDAHooksRegistry()->Register("CUDAHooks",
                                    [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); });
  c10::SetAllocator(c10::kCUDA, &allocator(), 1);
  c10::impl::registerDeviceGuard(c10::kCUDA, new c10::impl::NoOpDeviceGuardImpl<c10::kCUDA>);

  // Registrations last as long as their library objects, so those are never freed.
  auto* all =
      new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  all->fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  auto* aten =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  // These have composite kernels, which would win over the fallback.
  for (const char* name : {"copy_", "native_layer_norm"})
    aten->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  // These launch no kernel.
  aten->impl("empty.memory_format", TORCH_FN(empty));
  aten->impl("empty_strided", TORCH_FN(empty_strided));
  aten->impl("view", TORCH_FN(at::native::view));
  aten->impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten->impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  register_stand_ins(*aten);
}

}  // namespace

Launch::Launch(std::vector<at::Tensor> tensors)
    : tensors_(std::move(tensors)), device_(tensors_.at(0).device()) {
  TORCH_CHECK(sticky_error.empty(), sticky_error);
  for (const auto& tensor : tensors_)
    TORCH_CHECK(tensor.is_cuda() && tensor.device() == device_,
                "Expected all tensors to be on the same device, but found ", device_, " and ",
                tensor.device());
  current_gpu = device_.index();
  for (const auto& tensor : tensors_) relabel(tensor, c10::kCPU);
  launching = true;
  counts.launches++;
}

Launch::~Launch() {
  launching = false;
  for (const auto& tensor : tensors_) relabel(tensor, device_);
}

bool Launch::active() { return launching; }

void Launch::keep(const at::Tensor& result) {
  move_to_card(result);
  tensors_.push_back(result);
}

void poison(const std::string& cause) {
  sticky_error = "CUDA error: device-side assert triggered (" + cause + ")";
  TORCH_CHECK(false, sticky_error);
}

}  // namespace sim

extern "C" void plimsoll_sim_install(size_t gpu, const sim::Settings* settings) {
  [[maybe_unused]] static const bool once = (sim::take_over_cuda(), true);
  sim::settings[gpu] = *settings;
  sim::sticky_error.clear();
  sim::failing = {};
  sim::allocator().emptyCache();
  sim::allocator().resetPeakStats(gpu);
}

extern "C" const char* plimsoll_sim_sticky_error() { return sim::sticky_error.c_str(); }

extern "C" void plimsoll_sim_strike() {
  sim::sticky_error = "CUDA error: device-side assert triggered (as --sim-fault asks)";
}

extern "C" sim::Counts plimsoll_sim_counts() { return sim::counts; }

extern "C" void plimsoll_sim_set_neighbour(size_t gpu, uint64_t bytes) {
  sim::neighbours[gpu] = bytes;
}

extern "C" void plimsoll_sim_fail_allocations(uint64_t first, uint64_t end) {
  sim::failing = {first, end};
}
