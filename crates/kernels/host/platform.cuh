// What CUDA and cuda/platform.cuh give a kernel, for running its source on the CPU. Each thread is
// a fibre of fibres.cpp. The tensor cores' layouts follow the PTX manual's figures for mma.m16n8k8
// and mma.m16n8k16.
#pragma once

#include <math.h>
#include <string.h>

#include "fibres.h"
#include "types.cuh"

#define DEVICE inline
#define KERNEL static
// Shared memory has a section of its own, which is poisoned before each block.
#define __shared__ static __attribute__((section("shared_memory")))

template <class To, class From>
inline To bit_cast(From from) {
  To to = {};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T>
inline T min(T left, T right) {
  return right < left ? right : left;
}

template <class T>
inline T max(T left, T right) {
  return left < right ? right : left;
}

inline float __uint_as_float(u32 bits) { return bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return bit_cast<u32>(value); }
inline Vector load_once(const Vector* from) { return *from; }
inline u64 load_once(const u64* from) { return *from; }
#define __expf expf
#define sincospif(half_turns, sine, cosine) sincosf(float(M_PI) * (half_turns), sine, cosine)

// Fibres switch only at barriers and warp operations, so a plain addition is atomic.
inline u32 atomicAdd(u32* total, u32 amount) {
  const u32 before = *total;
  *total += amount;
  return before;
}

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  const u64 bytes = u64(high) << 32 | low;
  u32 chosen = 0;
  for (u32 i = 0; i < 4; i++)
    chosen |= u32(bytes >> (selectors >> (4 * i) & 7) * 8 & 0xFF) << (8 * i);
  return chosen;
}

// Multiplying by 2^112 moves the exponent from f16's bias to f32's, for subnormals too.
inline float f16_to_float(u16 bits) {
  const u32 sign = u32(bits & 0x8000) << 16;
  const u32 magnitude = u32(bits & 0x7FFF) << 13;
  const bool is_finite = (bits & 0x7C00) != 0x7C00;
  return __uint_as_float(sign | (is_finite ? __float_as_uint(__uint_as_float(magnitude) * 0x1p112f)
                                           : magnitude | 0x7F800000));
}

inline float number_to_float(u16 bits) {
  return IS_BF16 ? __uint_as_float(u32(bits) << 16) : f16_to_float(bits);
}

inline float __fmul_rn(float left, float right) {
  const volatile float product = left * right;
  return product;
}

// This and the next round to the nearest, and ties to even.
inline u16 float_to_f16(float value) {
  if (value != value) return 0x7FFF;
  const u32 bits = __float_as_uint(value);
  const u16 sign = bits >> 16 & 0x8000;
  if (fabsf(value) >= 65520.0f) return sign | 0x7C00;
  if (fabsf(value) < 0x1p-14f) return sign | u16(rintf(fabsf(value) * 0x1p24f));
  const u32 rebiased = (bits & 0x7FFFFFFF) - (112 << 23);
  return sign | u16((rebiased + 0xFFF + (rebiased >> 13 & 1)) >> 13);
}

inline u16 float_to_number(float value) {
  if (!IS_BF16 || value != value) return float_to_f16(value);
  const u32 bits = __float_as_uint(value);
  return u16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

inline u32 pack(float low, float high) {
  return float_to_number(low) | u32(float_to_number(high)) << 16;
}

struct Shuffle {
  u64 value;
  u32 source_lane;
  u64 result;
};

inline void shuffle_all(void* const* lanes) {
  for (u32 lane = 0; lane < 32; lane++) {
    auto* own = static_cast<Shuffle*>(lanes[lane]);
    own->result = static_cast<Shuffle*>(lanes[own->source_lane % 32])->value;
  }
}

template <class T>
inline T __shfl_sync(u32, T value, u32 source_lane) {
  Shuffle shuffle = {bit_cast<u64>(value), source_lane, 0};
  warp_operation(shuffle_all, &shuffle);
  return bit_cast<T>(shuffle.result);
}

template <class T>
inline T __shfl_xor_sync(u32 lanes, T value, u32 apart) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ apart);
}

struct Mma {
  u32 a[4], b[2];
  float* sums;
};

template <u32 kDepth>
inline void mma_all(void* const* lanes) {
  float a[16][kDepth], b[kDepth][8], product[16][8] = {};
  for (u32 lane = 0; lane < 32; lane++) {
    const Mma& own = *static_cast<Mma*>(lanes[lane]);
    for (u32 part = 0; part < kDepth / 8; part++)
      for (u32 i = 0; i < 2; i++) {
        const u32 k = 8 * part + lane % 4 * 2 + i;
        a[lane / 4][k] = number_to_float(own.a[2 * part] >> 16 * i);
        a[lane / 4 + 8][k] = number_to_float(own.a[2 * part + 1] >> 16 * i);
        b[k][lane / 4] = number_to_float(own.b[part] >> 16 * i);
      }
  }
  for (u32 row = 0; row < 16; row++)
    for (u32 k = 0; k < kDepth; k++)
      for (u32 column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
  for (u32 lane = 0; lane < 32; lane++)
    for (u32 i = 0; i < 4; i++)
      static_cast<Mma*>(lanes[lane])->sums[i] +=
          product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

inline void mma_m16n8k8(float (&sums)[4], u32 a0, u32 a1, u32 b0) {
  Mma operands = {{a0, a1}, {b0}, sums};
  warp_operation(mma_all<8>, &operands);
}

inline void mma_m16n8k16(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  Mma operands = {{a0, a1, a2, a3}, {b0, b1}, sums};
  warp_operation(mma_all<16>, &operands);
}
