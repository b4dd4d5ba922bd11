// out = in × matrixᵀ + bias, for few tokens or a batch, with weights decoded in registers.
//
// The weights are the tensor cores' left operand, so one MMA serves 16 rows of weights and 8
// tokens. A warp has ROW_TILES × TOKEN_TILES such MMAs. ROW_WARPS warps of a block have
// different rows and share their tokens through L1. The block's other warps take slices of the
// columns, and their sums meet in shared memory.
//
// With HAS_EXPERTS, one launch multiplies each tile of routed rows by its own expert's matrix.
#include "decoders.cuh"
#include "experts.cuh"

struct Matmul {
  Matrix matrix;
  // [tokens, matrix.columns]
  const Number* in;
  // The bias may be null.
  const float* bias;
  Number* out;
  u32 tokens, out_stride;
};

constexpr u32 kSlices = kWarps / ROW_WARPS;
constexpr u32 kBlockTokens = 8 * TOKEN_TILES;
// A warp asks for this many blocks of weights before it uses the first, to keep the memory bus
// full.
constexpr u32 kBlocksInFlight = 4 / ROW_TILES;

// A row of 20 floats puts the lanes of a warp in different banks.
__shared__ float slice_sums[kWarps][kBlockTokens][kTileRows + 4];

using Sums = float[ROW_TILES][TOKEN_TILES][4];

DEVICE void multiply_block(const Matmul& problem, const Fragment (&fragments)[ROW_TILES], u32 block,
                           u32 first_token, Sums& sums) {
#pragma unroll
  for (u32 chunk = 0; chunk < 2; chunk++) {
    Vector weights[ROW_TILES][2];
#pragma unroll
    for (u32 tile = 0; tile < ROW_TILES; tile++) {
      weights[tile][0] = fragments[tile].decode(chunk, 0);
      weights[tile][1] = fragments[tile].decode(chunk, 1);
    }
#pragma unroll
    for (u32 token_tile = 0; token_tile < TOKEN_TILES; token_tile++) {
      // Rows and tokens past the end repeat the last one, and their results are not stored.
      const u32 token = min(first_token + 8 * token_tile + quad(), problem.tokens - 1);
      const Number* row = problem.in + u64(token) * problem.matrix.columns;
      const Vector in =
          load_eight<IS_ALIGNED>(row, own_column(2 * block + chunk), problem.matrix.columns);
#pragma unroll
      for (u32 tile = 0; tile < ROW_TILES; tile++)
        mma_chunk(sums[tile][token_tile], weights[tile][0], weights[tile][1], in);
    }
  }
}

// Adds up and stores what is in `slice_sums`: one tile of each row warp, of which the first starts
// at `first_row`.
DEVICE void store_sums(const Matmul& problem, u32 first_row, u32 first_token) {
  for (u32 index = threadIdx.x; index < ROW_WARPS * kBlockTokens * kTileRows; index += THREADS) {
    const u32 row_in_tile = index % kTileRows;
    const u32 token_in_block = index / kTileRows % kBlockTokens;
    const u32 row_warp = index / kTileRows / kBlockTokens;
    const u32 row = first_row + row_warp * ROW_TILES * kTileRows + row_in_tile;
    const u32 token = first_token + token_in_block;
    if (row >= problem.matrix.rows || token >= problem.tokens) continue;
    float sum = problem.bias ? problem.bias[row] : 0.0f;
#pragma unroll
    for (u32 slice = 0; slice < kSlices; slice++)
      sum += slice_sums[slice * ROW_WARPS + row_warp][token_in_block][row_in_tile];
    problem.out[u64(token) * problem.out_stride + row] = to_number(sum);
  }
}

// The block computes its tokens from `first_token` on, by block `row_block` of the matrix's rows.
DEVICE void multiply(const Matmul& problem, u32 first_token, u32 row_block) {
  const u32 first_tile = row_block * ROW_WARPS * ROW_TILES;
  const u32 own_tile = first_tile + warp() % ROW_WARPS * ROW_TILES;
  const u32 last_tile = tiles_of(problem.matrix) - 1;
  const u32 blocks = blocks_of(problem.matrix);

  Sums sums = {};
  for (u32 first = warp() / ROW_WARPS; first < blocks; first += kSlices * kBlocksInFlight) {
    Fragment fragments[kBlocksInFlight][ROW_TILES];
#pragma unroll
    for (u32 i = 0; i < kBlocksInFlight; i++)
#pragma unroll
      for (u32 tile = 0; tile < ROW_TILES; tile++)
        fragments[i][tile].load(problem.matrix, min(own_tile + tile, last_tile),
                                min(first + i * kSlices, blocks - 1), lane());
#pragma unroll
    for (u32 i = 0; i < kBlocksInFlight; i++)
      if (first + i * kSlices < blocks)
        multiply_block(problem, fragments[i], first + i * kSlices, first_token, sums);
  }

#pragma unroll
  for (u32 tile = 0; tile < ROW_TILES; tile++) {
    if (tile > 0) __syncthreads();
#pragma unroll
    for (u32 token_tile = 0; token_tile < TOKEN_TILES; token_tile++)
#pragma unroll
      for (u32 i = 0; i < 4; i++)
        slice_sums[warp()][8 * token_tile + 2 * lane_in_quad() + i % 2][row_of(quad(), i / 2)] =
            sums[tile][token_tile][i];
    __syncthreads();
    store_sums(problem, (first_tile + tile) * kTileRows, first_token);
  }
}

// In both grids, neighbouring blocks have the same weights and different tokens, so that they share
// the weights through L2.
#if HAS_EXPERTS

struct Args {
  // Every expert's matrix has the shape and the encoding of the first.
  Matrix first;
  const Expert* experts;
  Routing routing;
  // [routed rows, columns]
  const Number* in;
  // [experts, rows], or null.
  const float* biases;
  Number* out;
};

KERNEL void matmul(const Args args) {
  const ExpertTile tile = args.routing.tiles[blockIdx.x];
  if (tile.rows == 0) return;
  const u32 outputs = args.first.rows;
  const Matmul problem = {args.experts[tile.expert].matrix,
                          args.in + u64(tile.first_row) * args.first.columns,
                          args.biases ? args.biases + u64(tile.expert) * outputs : nullptr,
                          args.out + u64(tile.first_row) * outputs,
                          tile.rows,
                          outputs};
  multiply(problem, 0, blockIdx.y);
}

#else

using Args = Matmul;

KERNEL void matmul(const Args args) {
  const u32 token_blocks = (args.tokens + kBlockTokens - 1) / kBlockTokens;
  multiply(args, blockIdx.x % token_blocks * kBlockTokens, blockIdx.x / token_blocks);
}

#endif
