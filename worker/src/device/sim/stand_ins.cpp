// Operations that CUDA does its own way. Each makes the real kernel's argument checks and
// allocates on the card what the real kernel allocates.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "sim.h"

namespace sim {
namespace {

using at::Tensor;
using MaybeTensor = const std::optional<Tensor>&;

// Accumulates in f32 as cuBLAS does, which on a CPU is also several times faster than 16 bits.
Tensor& mm_out(const Tensor& left, const Tensor& right, Tensor& out) {
  TORCH_CHECK(left.dtype() == right.dtype() && left.dtype() == out.dtype(),
              "mm needs matrices of one dtype");
  TORCH_CHECK(left.is_floating_point(), "mm on CUDA needs a floating-point dtype");
  TORCH_CHECK(out.sizes() == at::IntArrayRef({left.size(0), right.size(1)}),
              "mm's output has the wrong shape");
  const auto workspace = cublas_workspace(left);
  const Launch launch({left, right, out});
  const Tensor wide = left.to(at::kFloat);
  constexpr int64_t kColumns = 512;
  for (int64_t from = 0; from < right.size(1); from += kColumns)
    out.slice(1, from, from + kColumns)
        .copy_(wide.mm(right.slice(1, from, from + kColumns).to(at::kFloat)));
  return out;
}

std::tuple<Tensor, Tensor> fused_rms_norm(const Tensor& input, at::IntArrayRef shape,
                                          MaybeTensor weight, std::optional<double> eps) {
  TORCH_CHECK(weight && eps && shape.size() == 1,
              "the simulated RMS norm needs a weight, an eps and one axis");
  TORCH_CHECK(input.size(-1) == shape[0] && weight->sizes() == shape, "RMS norm shapes differ");
  TORCH_CHECK(weight->dtype() == input.dtype(), "RMS norm needs its weight in the input's dtype");
  const Tensor rows = input.contiguous();
  auto one_per_row = rows.sizes().vec();
  one_per_row.back() = 1;
  Tensor out = at::empty(rows.sizes(), rows.options());
  Tensor inverse_rms = at::empty(one_per_row, rows.options().dtype(at::kFloat));

  const Launch launch({rows, *weight, out, inverse_rms});
  const Tensor wide = rows.to(at::kFloat);
  inverse_rms.copy_((wide.square().mean(-1, true) + *eps).rsqrt());
  out.copy_(wide * inverse_rms * weight->to(at::kFloat));
  return {out, inverse_rms};
}

}  // namespace

void register_stand_ins(torch::Library& aten) {
  aten.impl("mm.out", TORCH_FN(mm_out));
  aten.impl("_fused_rms_norm", TORCH_FN(fused_rms_norm));
}

}  // namespace sim
