// Stores keys and values in a quantised KV cache, after rope_store.cu has left them in `qkv`. A warp
// has one head of one token, and a lane has one channel of each group. src/quantized_head.rs
// explains the rotation and the choice of codes.
#include "kv_cache.cuh"

struct Args {
  // [tokens, row_heads, HEAD_DIM]: queries, keys, values and any gates. Queries are rotated in
  // place.
  Number* qkv;
  const Row* rows;
  KvLayer cache;
  // A layer that reads another's cache has no KV heads here.
  u32 tokens, query_heads, kv_heads, row_heads, head_dim, cache_bits;
};

// The largest power of two that divides the head.
constexpr u32 kRotatedChannels = HEAD_DIM & (~HEAD_DIM + 1);

DEVICE void rotate(float (&channels)[kGroups]) {
#pragma unroll
  for (u32 apart = 1; apart < kWarpSize; apart *= 2)
#pragma unroll
    for (u32 group = 0; group < kGroups; group++) {
      const float other = __shfl_xor_sync(kAllLanes, channels[group], apart);
      channels[group] = lane() & apart ? other - channels[group] : channels[group] + other;
    }
#pragma unroll
  for (u32 apart = 1; apart < kRotatedChannels / kGroupChannels; apart *= 2)
#pragma unroll
    for (u32 group = 0; group < kGroups; group++) {
      if (group & apart) continue;
      const float low = channels[group];
      const float high = channels[group | apart];
      channels[group] = low + high;
      channels[group | apart] = low - high;
    }
#pragma unroll
  for (u32 group = 0; group < kGroups; group++)
    channels[group] *= 1.0f / sqrtf(float(kRotatedChannels));
}

DEVICE float warp_max(float value) {
#pragma unroll
  for (u32 apart = 1; apart < kWarpSize; apart *= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, apart));
  return value;
}

// This rounds exactly as the CPU's does, so that both choose the same codes where two choices nearly
// tie. __fmul_rn is never fused with an addition.
DEVICE float warp_dot(float left, float right) {
  float sum = __fmul_rn(left, right);
#pragma unroll
  for (u32 apart = kWarpSize / 2; apart > 0; apart /= 2) sum += __shfl_xor_sync(kAllLanes, sum, apart);
  return sum;
}

DEVICE void store_group(Number* head, u32 group, float channel) {
  const float highest = warp_max(channel);
  const float lowest = -warp_max(-channel);
  const float extreme = highest >= -lowest ? highest : lowest;
  const float squares = warp_dot(channel, channel);

  float best_level = 0.0f;
  float best_fit = 0.0f;
  float scale = squares;
  for (float offset = -1.0f; offset <= 1.0f; offset += 0.5f) {
    const float rounded = rintf(channel * ((offset - kZeroCode) / extreme));
    const float level = fminf(fmaxf(rounded, -kZeroCode), kZeroCode - 1.0f);
    const float along = warp_dot(channel, level);
    const float fit = along * along / warp_dot(level, level);
    if (fit > best_fit) {
      best_fit = fit;
      best_level = level;
      scale = squares / along;
    }
  }

  u32 byte = u32(best_level + kZeroCode);
  if (KV_BITS == 4) byte |= __shfl_xor_sync(kAllLanes, byte, 16) << 4;
  if (lane() < kGroupChannels * KV_BITS / 8)
    reinterpret_cast<unsigned char*>(head)[code_byte(group * kGroupChannels + lane())] = byte;
  if (lane() == 0) head[kCodesLength + group].bits = float_to_f16(scale);
}

KERNEL void store_quantized(const Args args) {
  const u32 heads = args.query_heads + 2 * args.kv_heads;
  const u32 head = blockIdx.y * kWarps + warp();
  const Row row = args.rows[blockIdx.x];
  if (head >= heads || row.slot == kNone) return;

  Number* own = args.qkv + (u64(blockIdx.x) * args.row_heads + head) * HEAD_DIM + lane();
  float channels[kGroups];
#pragma unroll
  for (u32 group = 0; group < kGroups; group++)
    channels[group] = to_float(own[group * kGroupChannels]);

  const bool is_value = head >= args.query_heads + args.kv_heads;
  if (!is_value) rotate(channels);
  if (head < args.query_heads) {
#pragma unroll
    for (u32 group = 0; group < kGroups; group++)
      own[group * kGroupChannels] = to_number(channels[group]);
    return;
  }

  const u32 head_in_page = row.slot % kPageTokens * 2 * args.kv_heads + head - args.query_heads;
  Number* cached = args.cache.page(row.slot / kPageTokens) + head_in_page * kCachedHeadLength;
#pragma unroll
  for (u32 group = 0; group < kGroups; group++) store_group(cached, group, channels[group]);
}
