// What the kernels of the gated delta net share. Mirrored in src/ops/delta_net/mod.rs.
//
// A step reads each sequence's state from one set of pages and writes it to another, so a step can
// be run again.
#pragma once

#include "step.cuh"

// The tokens that one sequence has in a step. A run that only pads the step has none.
struct Run {
  u32 first_row, rows;
  // Where the two lists of pages start in `page_lists`. A new sequence has kNone for its source.
  u32 source, target;
};

// A run of up to this many tokens takes the recurrent kernel, and a longer one the chunked kernel.
constexpr u32 kMaxRecurrentTokens = 4;

struct DeltaNet {
  // [tokens, q + k + v + z + b + a], from the input projection.
  const Number* projected;
  // [tokens, q + k + v], after the convolution. Each head's result then replaces its v.
  Number* convolved;
  const float* a_log;
  const float* dt_bias;
  const Run* runs;
  const u32* page_lists;
  KvLayer cache;
  // The layer's state is rows of KEY_DIM floats, from this entry of a list of pages on: a row for
  // each channel of each value head, and then the convolution's history.
  u32 first_page, rows_per_page;
  u32 tokens, run_count, key_heads, value_heads, key_dim, value_dim;
  // Whether the value heads take the key heads in turn. Otherwise neighbours share one.
  u32 is_tiled;

  DEVICE u32 key_width() const { return key_heads * KEY_DIM; }
  DEVICE u32 value_width() const { return value_heads * value_dim; }
  DEVICE u32 conv_width() const { return 2 * key_width() + value_width(); }

  DEVICE float* state_row(u32 list, u32 row) const {
    Number* page = cache.page(page_lists[list + first_page + row / rows_per_page]);
    return reinterpret_cast<float*>(page) + row % rows_per_page * KEY_DIM;
  }

  DEVICE const Number* projected_row(u32 row) const {
    return projected + u64(row) * (conv_width() + value_width() + 2 * value_heads);
  }

  // The next five take a value head.
  DEVICE const Number* query(u32 row, u32 head) const {
    const u32 key_head = is_tiled ? head % key_heads : head / (value_heads / key_heads);
    return convolved + u64(row) * conv_width() + key_head * KEY_DIM;
  }
  DEVICE const Number* key(u32 row, u32 head) const { return query(row, head) + key_width(); }
  DEVICE Number* value(u32 row, u32 head) const {
    return convolved + u64(row) * conv_width() + 2 * key_width() + head * value_dim;
  }

  // How much of the way to its value a token moves the state.
  DEVICE float beta(u32 row, u32 head) const {
    return sigmoid(to_float(projected_row(row)[conv_width() + value_width() + head]));
  }

  // The logarithm of what a token multiplies the state by.
  DEVICE float log_decay(u32 row, u32 head) const {
    const Number a = projected_row(row)[conv_width() + value_width() + value_heads + head];
    const float x = to_float(a) + dt_bias[head];
    const float softplus = x > 20.0f ? x : log1pf(expf(x));
    return -expf(a_log[head]) * softplus;
  }
};
