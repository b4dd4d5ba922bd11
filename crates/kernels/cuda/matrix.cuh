// A matrix of weights. decoders.cuh says how each encoding is read.
#pragma once

#include "types.cuh"

struct Matrix {
  const Vector* data;
  // The scales and zeros of affine weights, or the levels of blocks.
  const void* levels;
  u32 rows, columns;
  // The next three fields decide the constants that the decoder is compiled with.
  u32 bits, group_columns, block_type;
};
