// One head of one token in the KV cache: HEAD_DIM Numbers if KV_BITS is 0, and otherwise the codes
// and the scales that src/quantized_head.rs describes.
#pragma once

#include "step.cuh"

constexpr u32 kGroupChannels = 32;
constexpr u32 kGroups = HEAD_DIM / kGroupChannels;
// These two count in Numbers, which are 16 bits.
constexpr u32 kCodesLength = HEAD_DIM * KV_BITS / 16;
constexpr u32 kCachedHeadLength = KV_BITS == 0 ? HEAD_DIM : kCodesLength + (kGroups + 1) / 2 * 2;
constexpr float kZeroCode = (1 << KV_BITS) / 2;

// The byte that has a channel's code.
DEVICE u32 code_byte(u32 channel) {
  return KV_BITS == 8 ? channel : channel / kGroupChannels * 16 + channel % 16;
}

// Byte `i` of the codes, less the zero. The byte becomes the low bits of the float 2^23, which is
// quicker than a conversion.
DEVICE float level_of(u32 codes, u32 i) {
  return __uint_as_float(__byte_perm(codes, 0x4B000000, 0x7440 + i)) - (8388608.0f + kZeroCode);
}

// Eight channels, from a multiple of eight on.
DEVICE Vector load_cached(const Number* head, u32 channel) {
#if KV_BITS == 0
  return *reinterpret_cast<const Vector*>(head + channel);
#else
  const u32* words = reinterpret_cast<const u32*>(head) + code_byte(channel) / 4;
  const float scale = f16_to_float(head[kCodesLength + channel / kGroupChannels].bits);
  Vector loaded;
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    const u32 codes = KV_BITS == 8 ? words[i] : words[i] >> (channel / 16 % 2 * 4) & 0x0F0F0F0F;
    loaded.words[2 * i] = pack(level_of(codes, 0) * scale, level_of(codes, 1) * scale);
    loaded.words[2 * i + 1] = pack(level_of(codes, 2) * scale, level_of(codes, 3) * scale);
  }
  return loaded;
#endif
}
