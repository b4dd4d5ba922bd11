// Operations that CUDA does its own way. Each makes the real kernel's argument checks and
// allocates on the card what the real kernel allocates.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <cstring>

#include "sim.h"

namespace sim {
namespace {

using at::Tensor;
using MaybeTensor = const std::optional<Tensor>&;

// Accumulates in f32 as cuBLAS does, which on a CPU is also several times faster than 16 bits.
Tensor& mm_out(const Tensor& left, const Tensor& right, Tensor& out) {
  TORCH_CHECK(left.dtype() == right.dtype() && left.dtype() == out.dtype(), "mm needs matrices of one dtype");
  TORCH_CHECK(left.is_floating_point(), "mm on CUDA needs a floating-point dtype");
  TORCH_CHECK(out.sizes() == at::IntArrayRef({left.size(0), right.size(1)}), "mm's output has the wrong shape");
  const auto workspace = cublas_workspace();
  const Launch launch({left, right, out});
  const Tensor wide = left.to(at::kFloat);
  constexpr int64_t kColumns = 512;
  for (int64_t from = 0; from < right.size(1); from += kColumns)
    out.slice(1, from, from + kColumns).copy_(wide.mm(right.slice(1, from, from + kColumns).to(at::kFloat)));
  return out;
}

std::tuple<Tensor, Tensor> fused_rms_norm(const Tensor& input, at::IntArrayRef shape, MaybeTensor weight,
                                          std::optional<double> eps) {
  TORCH_CHECK(weight && eps && shape.size() == 1, "the simulated RMS norm needs a weight, an eps and one axis");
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

void check_indices(MaybeTensor tensor, const char* name, int64_t dims, int64_t rows) {
  TORCH_CHECK(tensor && tensor->defined(), "the simulated flash attention is paged, and needs ", name);
  TORCH_CHECK(tensor->dtype() == at::kInt, name, " must have dtype int32");
  TORCH_CHECK(tensor->dim() == dims && tensor->size(0) == rows, name, " has the wrong shape");
  TORCH_CHECK(tensor->stride(-1) == 1, name, " must be contiguous in its last dimension");
}

// The kernel moves 16 bytes at a time, and does not check that it may.
void check_rows(const Tensor& tensor, const char* name, const Tensor& query) {
  TORCH_CHECK(tensor.dtype() == query.dtype(), name, " must have the query's dtype");
  TORCH_CHECK(tensor.stride(-1) == 1, name, " must be contiguous in its last dimension");
  bool aligned = tensor.storage_offset() % 8 == 0;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); dim++) aligned &= tensor.stride(dim) % 8 == 0;
  if (!aligned) poison(c10::str("misaligned address in ", name));
}

// query: [rows, heads, dim]; keys and values: [context, kv heads, dim]. The mask is aligned at the
// bottom right, so the last row sees every key.
Tensor attend(const Tensor& query, const Tensor& keys, const Tensor& values, double scale, int64_t window_left) {
  const int64_t rows = query.size(0), context = keys.size(0), group = query.size(1) / keys.size(1);
  const auto by_head = [](const Tensor& tensor) { return tensor.to(at::kFloat).transpose(0, 1); };
  Tensor scores = by_head(query).matmul(by_head(keys).repeat_interleave(group, 0).transpose(1, 2)).mul_(scale);
  const Tensor age = at::arange(context - rows, context).unsqueeze(1) - at::arange(context);
  scores.masked_fill_(age < 0, -INFINITY);
  if (window_left >= 0) scores.masked_fill_(age > window_left, -INFINITY);
  scores.sub_(scores.amax(-1, true)).exp_();
  // The real kernel rounds the weights to 16 bits for its second product.
  const Tensor rounded = scores.to(query.dtype()).to(at::kFloat);
  return (rounded.matmul(by_head(values).repeat_interleave(group, 0)) / scores.sum(-1, true)).transpose(0, 1);
}

Tensor flash_attention(Tensor& out, const Tensor& query, const Tensor& key, const Tensor& value,
                       MaybeTensor cu_seqlens_q, MaybeTensor cu_seqlens_k, int64_t max_q, int64_t max_k,
                       double dropout, bool is_causal, bool return_debug_mask, std::optional<double> scale,
                       std::optional<int64_t> window_left, std::optional<int64_t> window_right,
                       MaybeTensor seqused_k, MaybeTensor alibi_slopes, MaybeTensor block_table,
                       std::optional<int64_t> num_splits) {
  TORCH_CHECK(settings.major >= 8, "flash attention needs Ampere or newer");
  TORCH_CHECK(query.dtype() == at::kHalf || query.dtype() == at::kBFloat16, "flash attention needs f16 or bf16");
  TORCH_CHECK(num_splits == 1, "num_splits must be 1: paged split-KV leaves rows unwritten");
  TORCH_CHECK(window_right == 0, "window_size_right must be 0: a grouped-query decode could write to a copy of out");
  TORCH_CHECK(is_causal && dropout == 0 && !return_debug_mask && !alibi_slopes,
              "the simulated flash attention is causal, with no dropout or ALiBi");
  TORCH_CHECK(query.dim() == 3 && out.sizes() == query.sizes(), "query and out must be [tokens, heads, dim]");
  TORCH_CHECK(key.dim() == 4 && value.sizes() == key.sizes() && key.size(3) == query.size(2),
              "key and value must be [pages, page tokens, kv heads, dim]");
  const int64_t page_tokens = key.size(1), dim = query.size(2);
  TORCH_CHECK(page_tokens % 256 == 0, "a page must hold a multiple of 256 tokens");
  TORCH_CHECK(dim % 8 == 0 && dim <= 256, "the head size must be a multiple of 8 and at most 256");
  TORCH_CHECK(query.size(1) % key.size(2) == 0, "kv heads must divide query heads");
  const int64_t sequences = cu_seqlens_q ? cu_seqlens_q->numel() - 1 : 0;
  TORCH_CHECK(sequences > 0, "the batch must not be empty");
  check_indices(cu_seqlens_q, "cu_seqlens_q", 1, sequences + 1);
  check_indices(cu_seqlens_k, "cu_seqlens_k", 1, sequences + 1);
  check_indices(seqused_k, "seqused_k", 1, sequences);
  check_indices(block_table, "block_table", 2, sequences);
  check_rows(query, "query", query);
  check_rows(key, "key", query);
  check_rows(value, "value", query);
  check_rows(out, "out", query);

  Tensor logsumexp = at::empty({query.size(1), query.size(0)}, query.options().dtype(at::kFloat));
  const Tensor rng_state = at::empty({2}, query.options().dtype(at::kLong));
  const Tensor unused = at::empty({}, query.options().dtype(at::kLong));

  const Launch launch({out, query, key, value, *cu_seqlens_q, *cu_seqlens_k, *seqused_k, *block_table});
  counts.flash_attention_calls++;
  const int *starts = cu_seqlens_q->const_data_ptr<int>(), *contexts = seqused_k->const_data_ptr<int>();
  for (int64_t sequence = 0; sequence < sequences; sequence++) {
    const int64_t from = starts[sequence], to = starts[sequence + 1], context = contexts[sequence];
    const Tensor pages = (*block_table)[sequence].slice(0, 0, (context + page_tokens - 1) / page_tokens);
    if (to > query.size(0) || to - from > max_q || context > max_k || context > pages.size(0) * page_tokens ||
        pages.min().item<int>() < 0 || pages.max().item<int>() >= key.size(0))
      poison("flash attention was given lengths or pages out of range");
    const auto gather = [&](const Tensor& cache) { return cache.index_select(0, pages).flatten(0, 1); };
    const Tensor keys = gather(key), values = gather(value);
    constexpr int64_t kRows = 128;
    for (int64_t row = from; row < to; row += kRows) {
      const int64_t end = std::min(row + kRows, to), seen = context - (to - end);
      out.slice(0, row, end).copy_(attend(query.slice(0, row, end), keys.slice(0, 0, seen), values.slice(0, 0, seen),
                                          scale.value_or(1 / std::sqrt(dim)), window_left.value_or(-1)));
    }
  }
  return logsumexp;
}

// The real layout is the tensor cores'. This one has the same shape, and only int4_mm reads either.
Tensor pack_int4(const Tensor& codes, int64_t tiles) {
  TORCH_CHECK(settings.major >= 8, "the int4 kernel needs Ampere or newer");
  TORCH_CHECK(codes.dim() == 2 && codes.dtype() == at::kByte && codes.is_contiguous(), "codes must be contiguous uint8");
  TORCH_CHECK(tiles == 2 || tiles == 4 || tiles == 8, "innerKTiles must be 2, 4 or 8");
  const int64_t rows = codes.size(0), columns = 2 * codes.size(1);
  TORCH_CHECK(rows % 8 == 0 && columns % (16 * tiles) == 0, "the matrix must be whole tiles");
  Tensor packed = at::empty({rows / 8, columns / (16 * tiles), 32, tiles / 2}, codes.options().dtype(at::kInt));
  const Launch launch({codes, packed});
  std::memcpy(packed.mutable_data_ptr(), codes.const_data_ptr(), codes.numel());
  return packed;
}

Tensor int4_mm(const Tensor& x, const Tensor& packed, int64_t group, const Tensor& levels) {
  TORCH_CHECK(x.dim() == 2 && x.dtype() == at::kBFloat16 && x.is_contiguous(), "the input must be contiguous bf16");
  TORCH_CHECK(packed.dim() == 4 && packed.dtype() == at::kInt && packed.is_contiguous(), "the weight is not packed");
  const int64_t rows = 8 * packed.size(0), columns = x.size(1);
  TORCH_CHECK(columns == packed.size(1) * packed.size(3) * 32, "the input and the weight differ in columns");
  TORCH_CHECK((group == 32 || group == 64 || group == 128 || group == 256) && columns % group == 0, "bad group size");
  // The kernel reads these as they lie, and checks only two of their sizes.
  TORCH_CHECK(levels.sizes() == at::IntArrayRef({columns / group, rows, 2}) && levels.dtype() == at::kBFloat16 &&
                  levels.is_contiguous(),
              "scales and offsets must be contiguous bf16 [groups, rows, 2]");
  Tensor out = at::empty({x.size(0), rows}, x.options());

  const Launch launch({x, packed, levels, out});
  counts.int4_calls++;
  const auto* codes = static_cast<const uint8_t*>(packed.const_data_ptr());
  const auto* pairs = levels.const_data_ptr<at::BFloat16>();
  constexpr int64_t kRows = 64;
  const Tensor wide = x.to(at::kFloat), tile = at::empty({kRows, columns}, at::kFloat);
  for (int64_t first = 0; first < rows; first += kRows) {
    const int64_t count = std::min(kRows, rows - first);
    float* weight = tile.mutable_data_ptr<float>();
    for (int64_t row = first; row < first + count; row++)
      for (int64_t index = 0; index < columns / group; index++) {
        const float scale = pairs[2 * (index * rows + row)], offset = pairs[2 * (index * rows + row) + 1];
        // The real kernel rounds each weight to bf16.
        float values[16];
        for (int code = 0; code < 16; code++) values[code] = at::BFloat16((code - 8) * scale + offset);
        for (const uint8_t* end = codes + group / 2; codes < end; codes++) {
          *weight++ = values[*codes >> 4];
          *weight++ = values[*codes & 15];
        }
      }
    out.slice(1, first, first + count).copy_(wide.mm(tile.slice(0, 0, count).t()));
  }
  return out;
}

}  // namespace

void register_stand_ins(torch::Library& aten) {
  aten.impl("mm.out", TORCH_FN(mm_out));
  aten.impl("_convert_weight_to_int4pack", TORCH_FN(pack_int4));
  aten.impl("_weight_int4pack_mm", TORCH_FN(int4_mm));
  aten.impl("_fused_rms_norm", TORCH_FN(fused_rms_norm));
  aten.impl("_flash_attention_forward_no_dropout_inplace", TORCH_FN(flash_attention));
}

}  // namespace sim
