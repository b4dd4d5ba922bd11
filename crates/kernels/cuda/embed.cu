// Looks up the embedding of each token, position or token type, and writes the residual stream.
#include "arrangement.cuh"
#include "decoders.cuh"
#include "step.cuh"

// What a table has a row for. The rows for tokens start the stream, and the others are added to it.
enum class TableIndex : u32 { kToken, kPosition, kTokenType };

struct Args {
  Matrix table;
  Arrangement arrangement;
  const Row* rows;
  const SampleResult* results;
  float* residual;
  float multiplier;
  u32 tokens;
  TableIndex index;
};

DEVICE u32 index_in_table(const Args& args) {
  const Row row = args.rows[blockIdx.x];
  if (args.index == TableIndex::kPosition) return row.position;
  if (args.index == TableIndex::kTokenType) return row.token_type;
  return row.token & kFromLastStep ? args.results[row.token & ~kFromLastStep].token : row.token;
}

// The word that holds this even column of a row, and the next column.
DEVICE u32 load_pair(const Matrix& table, u32 row, u32 column) {
  Fragment fragment;
  fragment.load(table, row / kTileRows, column / kBlockColumns,
                quad_of(row) * 4 + column % kChunkColumns / 8);
  u32 pair = 0;
  // Registers cannot be indexed by a variable, so every word is decoded and one is kept.
#pragma unroll
  for (u32 chunk = 0; chunk < 2; chunk++)
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      const Vector numbers = fragment.decode(chunk, half);
      const bool is_ours = chunk == column / kChunkColumns % 2 && half == half_of(row);
#pragma unroll
      for (u32 word = 0; word < 4; word++)
        if (is_ours && word == column % 8 / 2) pair = numbers.words[word];
    }
  return pair;
}

KERNEL void embed(const Args args) {
  const u32 column = own_column_pair();
  const u32 width = args.table.columns;
  if (column >= width) return;
  // The start-up probe may pass the end of a table of positions, and RoBERTa has one token type.
  const u32 packed = load_pair(args.table, min(index_in_table(args), args.table.rows - 1), column);
  float pair[2] = {to_float({u16(packed)}), to_float({u16(packed >> 16)})};
  // The table's columns were scaled and then rotated, so the two are undone in the other order.
  if (args.arrangement.is_rotated) rotate(pair);

  float* out = args.residual + u64(blockIdx.x) * width;
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    if (column + i >= width) break;
    if (args.arrangement.factors) pair[i] *= args.arrangement.factors[column + i];
    pair[i] *= args.multiplier;
    out[column + i] = args.index == TableIndex::kToken ? pair[i] : out[column + i] + pair[i];
  }
}
