// The instructions that only a GPU has. NVRTC comes with no headers, so they are inline PTX.
// host/platform.cuh defines the same names for running the kernels on the CPU.
#pragma once

#include "types.cuh"

#define DEVICE __device__ __forceinline__
// RESIDENT_BLOCKS blocks must fit a multiprocessor's registers at once. Without that bound, the
// assembler may spill registers to fit more.
#ifndef RESIDENT_BLOCKS
#define RESIDENT_BLOCKS 1
#endif
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS)

#if IS_BF16
#define NUMBER_TYPE "bf16"
#else
#define NUMBER_TYPE "f16"
#endif

DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 float_to_f16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Rounds two floats to Numbers, and puts the first in the low half of the word.
DEVICE u32 pack(float low, float high) {
  u32 pair;
#if IS_TURING_FORM
  asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; "
      "cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#else
  asm("cvt.rn." NUMBER_TYPE "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

// Loads weights that no thread of this block will read again, so that they do not push activations
// out of L1.
DEVICE Vector load_once(const Vector* from) {
  Vector loaded;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(loaded.words[0]), "=r"(loaded.words[1]), "=r"(loaded.words[2]),
                 "=r"(loaded.words[3])
               : "l"(from));
  return loaded;
}

DEVICE u64 load_once(const u64* from) {
  u64 loaded;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.u64 %0, [%1];" : "=l"(loaded) : "l"(from));
  return loaded;
}

#if IS_TURING_FORM
DEVICE void mma_m16n8k8(float (&sums)[4], u32 a0, u32 a1, u32 b0) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a0), "r"(a1), "r"(b0));
}
#else
DEVICE void mma_m16n8k16(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." NUMBER_TYPE "." NUMBER_TYPE
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#endif
