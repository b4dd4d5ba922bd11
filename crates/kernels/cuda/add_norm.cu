// Adds a layer's output to the residual stream, and normalises the sum for the next matmul. Each
// block handles one row.
#include "arrangement.cuh"
#include "block_sum.cuh"

// The stream becomes (stream + norm(values) × multiplier) × stream_multiplier.
struct Update {
  // The values are null if there is nothing to add.
  const Number* values;
  // The weight of the values' own RMS norm, or null if they have none.
  const float* norm_weight;
  float eps, multiplier, stream_multiplier;
};

struct Args {
  float* residual;
  Update update;
  // The rows of the stream to take, or null for the first `rows`.
  const u32* row_indices;
  // If the weight is null, the stream goes to the matmul as it is.
  const float* weight;
  // A layer norm has a bias and subtracts the mean. The bias is null for an RMS norm.
  const float* bias;
  Arrangement arrangement;
  // If `out` is null, the kernel only adds.
  Number* out;
  u32 rows, width;
  float eps;
  // If this flag is set, the norm's result also becomes the stream, as it does in an encoder.
  u32 replaces_stream;
};

DEVICE float update_scale(const Update& update, u64 start, u32 width) {
  if (!update.norm_weight) return update.multiplier;
  float squares = 0.0f;
  for (u32 column = threadIdx.x; column < width; column += THREADS) {
    const float value = to_float(update.values[start + column]);
    squares += value * value;
  }
  return update.multiplier * inverse_rms(squares, width, update.eps, 2);
}

KERNEL void add_norm(const Args args) {
  const u64 start = u64(args.row_indices ? args.row_indices[blockIdx.x] : blockIdx.x) * args.width;
  float* hidden = args.residual + start;
  const Update& update = args.update;
  const float added_scale = update_scale(update, start, args.width);

  float sum = 0.0f;
  float squares = 0.0f;
#pragma unroll 4
  for (u32 column = threadIdx.x; column < args.width; column += THREADS) {
    float added = update.values ? to_float(update.values[start + column]) * added_scale : 0.0f;
    if (update.norm_weight) added *= update.norm_weight[column];
    const float value = (hidden[column] + added) * update.stream_multiplier;
    hidden[column] = value;
    sum += value;
    squares += value * value;
  }
  if (!args.out) return;

  float mean = 0.0f;
  if (args.bias) {
    mean = block_sum(sum, 0) / args.width;
    squares = 0.0f;
    for (u32 column = threadIdx.x; column < args.width; column += THREADS)
      squares += (hidden[column] - mean) * (hidden[column] - mean);
  }
  // The barrier in this sum also lets each thread see the columns that the others have written.
  const float scale = inverse_rms(squares, args.width, args.eps, 1);
  const auto normalised = [&](u32 column) {
    if (!args.weight) return hidden[column];
    return (hidden[column] - mean) * scale * args.weight[column] +
           (args.bias ? args.bias[column] : 0.0f);
  };

  Number* out = args.out + u64(blockIdx.x) * args.width;
  for (u32 pair = 2 * threadIdx.x; pair < args.width; pair += 2 * THREADS)
    store_arranged(args.arrangement, out, args.width, pair, normalised);
  if (!args.replaces_stream) return;

  // No thread may write to the stream while another still reads it for the output.
  __syncthreads();
  for (u32 column = threadIdx.x; column < args.width; column += THREADS)
    hidden[column] = normalised(column);
}
