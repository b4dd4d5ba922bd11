// Normalises and rotates queries and keys, and stores keys and values in the KV cache. A warp has
// one head of one token.
#include "step.cuh"

struct Args {
  // [tokens, row_heads, head_dim]: queries, keys, values and any gates. Queries are rewritten in
  // place.
  Number* qkv;
  const Row* rows;
  KvLayer cache;
  // The weights of the RMS norms of queries, keys and values, or null.
  const float* query_norm;
  const float* key_norm;
  const float* value_norm;
  // RoPE's inverse frequencies: radians per position, as [tables, pairs].
  const float* frequencies;
  // Channel i is rotated together with channel i + pairs. A layer without RoPE has no pairs.
  u32 pairs;
  float amplitude, eps;
  // Queries are multiplied by 1 + query_beta × ln(1 + the whole periods before their position).
  float query_beta;
  u32 query_period;
  // A layer that reads another's cache has no KV heads here.
  u32 tokens, query_heads, kv_heads, row_heads, head_dim;
  // If this is not 0, keys and values are rewritten in place too, for store_quantized.cu.
  u32 cache_bits;
};

// The angle is rounded to f32, as transformers rounds it. Whole turns are then taken off in f64,
// which loses nothing.
DEVICE void sine_and_cosine(u32 position, float frequency, float& sine, float& cosine) {
  const double turns = double(float(position) * frequency) * 0.15915494309189535;
  sincospif(2.0f * float(turns - rint(turns)), &sine, &cosine);
}

KERNEL void rope_store(const Args args) {
  const u32 heads = args.query_heads + 2 * args.kv_heads;
  const u32 head = blockIdx.y * kWarps + warp();
  const Row row = args.rows[blockIdx.x];
  if (head >= heads || row.slot == kNone) return;

  const bool is_query = head < args.query_heads;
  const bool is_value = head >= args.query_heads + args.kv_heads;
  Number* channels = args.qkv + (u64(blockIdx.x) * args.row_heads + head) * args.head_dim;
  const float* norm = is_query ? args.query_norm : is_value ? args.value_norm : args.key_norm;
  float scale = 1.0f;
  if (norm) {
    float squares = 0.0f;
    for (u32 i = lane(); i < args.head_dim; i += kWarpSize)
      squares += to_float(channels[i]) * to_float(channels[i]);
    scale = 1.0f / sqrtf(warp_sum(squares) / args.head_dim + args.eps);
  }

  if (is_query) scale *= 1.0f + args.query_beta * log1pf(float(row.position / args.query_period));

  Number* out = channels;
  if (!is_query && args.cache_bits == 0) {
    const u32 head_in_page = row.slot % kPageTokens * 2 * args.kv_heads + head - args.query_heads;
    out = args.cache.page(row.slot / kPageTokens) + head_in_page * args.head_dim;
  }
  for (u32 i = lane(); i < args.head_dim / 2; i += kWarpSize) {
    // The channels that are not rotated go in neighbouring pairs.
    const bool is_rotated = i < args.pairs && !is_value;
    const u32 low = is_rotated ? i : 2 * i;
    const u32 high = is_rotated ? i + args.pairs : 2 * i + 1;
    float first = to_float(channels[low]) * scale * (norm ? norm[low] : 1.0f);
    float second = to_float(channels[high]) * scale * (norm ? norm[high] : 1.0f);
    if (is_rotated) {
      float sine, cosine;
      sine_and_cosine(row.position, args.frequencies[row.rope_table * args.pairs + i], sine, cosine);
      const float turned = (first * cosine - second * sine) * args.amplitude;
      second = (second * cosine + first * sine) * args.amplitude;
      first = turned;
    }
    out[low] = to_number(first);
    out[high] = to_number(second);
  }
}
