// Block decoders: how each encoding of weights becomes Numbers.
//
// A matrix is cut into tiles of 16 rows, and a tile into blocks of 64 columns, which are two
// chunks. `Fragment` is what one lane holds of a block: its eight columns of each chunk, in two rows
// of the tile, which are called its halves. An encoding defines that struct, with `load` and
// `decode`, and every kernel that reads weights then takes it.
#pragma once

#include "common.cuh"
#include "matrix.cuh"

constexpr u32 kTileRows = 16;
constexpr u32 kBlockColumns = 2 * kChunkColumns;

DEVICE u32 tiles_of(const Matrix& matrix) { return (matrix.rows + kTileRows - 1) / kTileRows; }
DEVICE u32 blocks_of(const Matrix& matrix) {
  return (matrix.columns + kBlockColumns - 1) / kBlockColumns;
}

// The halves of quad q are rows 2 q and 2 q + 1 in a matrix of blocks, and else rows q and q + 8.
DEVICE u32 row_of(u32 quad, u32 half) { return BLOCK_COLUMNS ? 2 * quad + half : quad + 8 * half; }
DEVICE u32 quad_of(u32 row) { return (BLOCK_COLUMNS ? row / 2 : row) % 8; }
DEVICE u32 half_of(u32 row) { return (BLOCK_COLUMNS ? row : row / 8) % 2; }

#if BITS == 16

// Plain Numbers in row-major order, which cuBLAS can read too.
struct Fragment {
  Vector numbers[2][2];

  DEVICE void load(const Matrix& matrix, u32 tile, u32 block, u32 for_lane) {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      const u32 index = min(tile * kTileRows + 8 * half + for_lane / 4, matrix.rows - 1);
      const Number* row =
          reinterpret_cast<const Number*>(matrix.data) + u64(index) * matrix.columns;
#pragma unroll
      for (u32 chunk = 0; chunk < 2; chunk++) {
        const u32 column = block * kBlockColumns + chunk * kChunkColumns + for_lane % 4 * 8;
        if (!IS_ALIGNED) numbers[chunk][half] = load_eight<false>(row, column, matrix.columns);
        else if (column < matrix.columns)
          numbers[chunk][half] = load_once(reinterpret_cast<const Vector*>(row + column));
        else numbers[chunk][half] = {};
      }
    }
  }

  DEVICE Vector decode(u32 chunk, u32 half) const { return numbers[chunk][half]; }
};

#elif BLOCK_COLUMNS

#include "blocks.cuh"

#else

// Codes of 4 or 8 bits that stand for (code - zero) × scale. src/matrix.rs lays them out.
struct Fragment {
  static constexpr u32 kVectors = BITS / 4;

  Vector codes[kVectors];
  // For each chunk, the f16 scale and zero of row q, and then those of row q + 8.
  u64 levels[2];

  DEVICE void load(const Matrix& matrix, u32 tile, u32 block, u32 for_lane) {
    const u32 blocks = blocks_of(matrix);
    const Vector* first =
        matrix.data + (u64(tile) * blocks + block) * kVectors * kWarpSize + for_lane;
#pragma unroll
    for (u32 i = 0; i < kVectors; i++) codes[i] = load_once(first + i * kWarpSize);

    const u32 groups = (blocks * kBlockColumns + GROUP_COLUMNS - 1) / GROUP_COLUMNS;
    const u64* own_levels =
        static_cast<const u64*>(matrix.levels) + u64(tile) * groups * 8 + for_lane / 4;
    const u32 column = block * kBlockColumns;
    levels[0] = own_levels[column / GROUP_COLUMNS * 8];
    if (GROUP_COLUMNS % kBlockColumns == 0) levels[1] = levels[0];
    else levels[1] = own_levels[(column + kChunkColumns) / GROUP_COLUMNS * 8];
  }

  DEVICE Vector decode(u32 chunk, u32 half) const {
    const u32 level = u32(levels[chunk] >> (32 * half));
    const float scale = f16_to_float(u16(level));
    const float offset = -(256.0f + f16_to_float(u16(level >> 16))) * scale;
    float weights[8];
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      // Of two 4-bit codes in a byte, the first has the high bits.
      const u32 bit = (2 * chunk + half) * 8 * BITS + (BITS == 4 ? i ^ 1 : i) * BITS;
      const u32 code = codes[bit / 128].words[bit / 32 % 4] >> (bit % 32) & ((1 << BITS) - 1);
      // These are the bits of 256 + code, which saves a slow conversion from an integer.
      weights[i] = fmaf(__uint_as_float(0x43800000 | code << 15), scale, offset);
    }
    return {{pack(weights[0], weights[1]), pack(weights[2], weights[3]),
             pack(weights[4], weights[5]), pack(weights[6], weights[7])}};
  }
};

#endif
