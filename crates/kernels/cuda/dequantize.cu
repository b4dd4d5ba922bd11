// Decodes some rows of a packed matrix to Numbers, for cuBLAS to multiply with a prompt. A warp has
// one block of weights.
#include "decoders.cuh"

struct Args {
  Matrix matrix;
  // [rows, matrix.columns]
  Number* out;
  // The first row is a multiple of kTileRows.
  u32 first_row, rows;
};

DEVICE void store_eight(Number* row, u32 column, u32 width, const Vector& numbers) {
  if (IS_ALIGNED) {
    if (column < width) *reinterpret_cast<Vector*>(row + column) = numbers;
  } else {
#pragma unroll
    for (u32 i = 0; i < 8; i++)
      if (column + i < width) row[column + i] = {u16(numbers.words[i / 2] >> (i % 2 * 16))};
  }
}

KERNEL void dequantize(const Args args) {
  const u32 block = blockIdx.y * kWarps + warp();
  if (block >= blocks_of(args.matrix)) return;
  Fragment fragment;
  fragment.load(args.matrix, args.first_row / kTileRows + blockIdx.x, block, lane());
#pragma unroll
  for (u32 half = 0; half < 2; half++) {
    const u32 row = blockIdx.x * kTileRows + row_of(quad(), half);
    if (row >= args.rows) continue;
    Number* out = args.out + u64(row) * args.matrix.columns;
#pragma unroll
    for (u32 chunk = 0; chunk < 2; chunk++)
      store_eight(out, own_column(2 * block + chunk), args.matrix.columns,
                  fragment.decode(chunk, half));
  }
}
