// What the host says of each token of a step, and where the KV cache lies. Mirrored in src/step.rs.
#pragma once

#include "common.cuh"

constexpr u32 kPageTokens = 16;
constexpr u32 kMaxLogprobs = 20;
// If this bit is set in a token's id, the other bits index the tokens that the previous step
// sampled.
constexpr u32 kFromLastStep = 0x80000000;

struct Row {
  u32 token, position;
  // page × kPageTokens + the place in the page, or kNone for a row that only pads the step.
  u32 slot;
  // These fields locate the partial results of the token's attention. If `splits` is 0, attention
  // has written the whole result.
  u32 first_split, splits;
  // The index of the token's sequence in the step.
  u32 sequence;
  // 1 if the sequence takes LongRoPE's long frequencies, and otherwise 0.
  u32 rope_table;
  // 1 for a token of a pair's second text, and otherwise 0.
  u32 token_type;
};

struct SampleResult {
  u32 token, has_overflowed;
  float logprob;
  u32 top_tokens[kMaxLogprobs];
  float top_logprobs[kMaxLogprobs];
};

// One layer's view of the KV cache. A page is [kPageTokens, keys and then values, kv heads] of the
// heads that kv_cache.cuh describes.
struct KvLayer {
  Number* const* slabs;
  // The stride and the offset are counted in Numbers. A slab holds whole pages, and a page holds
  // every layer.
  u64 page_stride, layer_offset;
  // A slab has 2 to this power of pages.
  u32 slab_shift;

  DEVICE Number* page(u32 id) const {
    return slabs[id >> slab_shift] + (id & ((1 << slab_shift) - 1)) * page_stride + layer_offset;
  }
};
