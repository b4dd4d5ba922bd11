// Paged flash attention on the tensor cores, for prefill and decode alike.
//
// The host cuts a step into tasks. A warp runs one task for one KV head: up to 16 queries against a
// run of pages. A query is one head of one token, so the heads that share a KV head are served by
// one read of it. A sequence with few new tokens has its context split among several tasks, whose
// partial results combine.cu joins.
#include "kv_cache.cuh"

struct Task {
  // The row and the position of the first token that the sequence has in this step.
  u32 row, position;
  // Query i is head i % group of token i / group. A task that only pads the step has no queries.
  u32 first_query, queries;
  // The sequence's page i is block_tables[block_table + i], where the sum may wrap around, because
  // the pages behind a window are left out. The task reads from the first page to the end.
  u32 block_table, first_page, end_page;
  // The partial results of token i go to split + i × splits. If `splits` is 0, the task covers the
  // whole context.
  u32 split, splits;
  // Every query attends to at least this many tokens. In an encoder that is the sequence's length,
  // and in a decoder it is 0.
  u32 always_seen;
};

struct Args {
  // [tokens, row_heads, HEAD_DIM], with the queries first.
  const Number* qkv;
  const Task* tasks;
  const u32* block_tables;
  KvLayer cache;
  // The attention sinks: for each query head, the score of a key that has no value. The pointer may
  // be null.
  const float* sinks;
  // [tokens, query heads, HEAD_DIM]
  Number* out;
  // [splits, query heads, HEAD_DIM], and the logarithm of each one's total weight.
  float* partials;
  float* log_sums;
  float scale;
  // A window or a soft cap of 0 means that the model has none.
  float soft_cap;
  u32 window;
  u32 task_count, query_heads, kv_heads, row_heads, head_dim, cache_bits;
};

constexpr u32 kChunks = (HEAD_DIM + kChunkColumns - 1) / kChunkColumns;
// A warp has registers for the sums of two spans of 64 channels. The grid's z covers the rest of a
// wider head.
constexpr u32 kSpanChannels = 64;
constexpr u32 kSpans = HEAD_DIM > kSpanChannels ? 2 : 1;
// The queries of a wider head do not fit in registers, and are read again for each page.
constexpr bool kKeepsQueries = HEAD_DIM <= 128;
// This score is finite, so that a query that has seen no key yet rescales by exp(0) and not by
// exp(NaN).
constexpr float kNoScore = -1e30f;

// The position after the latest that a token attends to. The sequence's first token in the step is
// token 0.
DEVICE u32 end_of_seen(const Task& task, u32 token) {
  return max(task.position + token + 1, task.always_seen);
}

// One of the two queries of a lane, which are rows q and q + 8 of the tensor cores' tile, and its
// running softmax.
struct Query {
  bool exists;
  // `position` is that of the latest key that the query attends to.
  u32 row, head, position;
  const Number* channels;
  float max = kNoScore;
  // The weights of the keys that this lane has scored. The rest of the quad has the others.
  float total = 0.0f;

  DEVICE void find(const Args& args, const Task& task, u32 index) {
    const u32 group = args.query_heads / args.kv_heads;
    const u32 query = task.first_query + min(index, task.queries - 1);
    exists = index < task.queries;
    row = task.row + query / group;
    head = blockIdx.y * group + query % group;
    position = end_of_seen(task, query / group) - 1;
    channels = args.qkv + (u64(row) * args.row_heads + head) * HEAD_DIM;
  }

  DEVICE Vector load(u32 chunk) const {
    return load_eight<true>(channels, own_column(chunk), HEAD_DIM);
  }

  // Turns the lane's scores of one page into weights, and returns the factor that brings the
  // earlier sums in line. `scores[tile][at + i]` belongs to key `first_key + 8 × tile + i`.
  DEVICE float weigh(const Args& args, float (&scores)[2][4], u32 at, u32 first_key) {
    float new_max = max;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      float& score = scores[i / 2][at + i % 2];
      const u32 key = first_key + i / 2 * 8 + i % 2;
      score *= args.scale;
      if (args.soft_cap != 0.0f) score = args.soft_cap * tanhf(score / args.soft_cap);
      if (key > position || (args.window != 0 && position - key >= args.window))
        score = negative_infinity();
      new_max = fmaxf(new_max, score);
    }
    new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, 1));
    new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, 2));

    const float rescale = __expf(max - new_max);
    max = new_max;
    total *= rescale;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      float& score = scores[i / 2][at + i % 2];
      score = __expf(score - max);
      total += score;
    }
    return rescale;
  }
};

// One KV head of one page.
struct Page {
  const Number* keys;
  // The Numbers from a token's keys to its values.
  u32 kv_width;
  // Later slots may hold anything, a NaN included, so they read as zeros.
  u32 tokens;

  DEVICE Vector load(const Number* head, u32 token, u32 channel) const {
    if (token >= tokens || channel >= HEAD_DIM) return {};
    return load_cached(head + token * 2 * kv_width, channel);
  }
  DEVICE Vector key(u32 token, u32 channel) const { return load(keys, token, channel); }
  DEVICE Vector value(u32 token, u32 channel) const {
    return load(keys + kv_width, token, channel);
  }
};

DEVICE u32 first_channel(u32 span) { return (blockIdx.z * kSpans + span) * kSpanChannels; }

// Channel `i` of two vectors, side by side in one word.
DEVICE u32 interleave(const Vector& low, const Vector& high, u32 i) {
  return __byte_perm(low.words[i / 2], high.words[i / 2], i % 2 ? 0x7632 : 0x5410);
}

// sums[span][i][at + j] is channel 8 × (2 × lane_in_quad() + j) + i of the span.
DEVICE void store(const Args& args, const Task& task, const Query& query,
                  const float (&sums)[kSpans][8][4], u32 at) {
  float total = warp_sum<4>(query.total);
  if (!query.exists) return;
  const bool is_whole = task.splits == 0;
  const u64 place =
      u64(is_whole ? query.row : task.split + (query.row - task.row) * task.splits) *
          args.query_heads + query.head;
  if (is_whole && args.sinks) total += __expf(args.sinks[query.head] - query.max);
  if (!is_whole && blockIdx.z == 0 && lane_in_quad() == 0)
    args.log_sums[place] = query.max + logf(total);
  // A split that the window has passed has no weight at all.
  const float inverse = total == 0.0f ? 0.0f : 1.0f / total;

#pragma unroll
  for (u32 span = 0; span < kSpans; span++)
#pragma unroll
    for (u32 j = 0; j < 2; j++) {
      const u32 channel = first_channel(span) + 8 * (2 * lane_in_quad() + j);
      if (channel >= HEAD_DIM) continue;
      Vector numbers;
#pragma unroll
      for (u32 i = 0; i < 8; i += 2) {
        const float even = sums[span][i][at + j] * inverse;
        const float odd = sums[span][i + 1][at + j] * inverse;
        numbers.words[i / 2] = pack(even, odd);
        if (is_whole) continue;
        args.partials[place * HEAD_DIM + channel + i] = even;
        args.partials[place * HEAD_DIM + channel + i + 1] = odd;
      }
      if (is_whole) *reinterpret_cast<Vector*>(args.out + place * HEAD_DIM + channel) = numbers;
    }
}

KERNEL void attention(const Args args) {
  const u32 index = blockIdx.x * kWarps + warp();
  if (index >= args.task_count) return;
  const Task task = args.tasks[index];
  if (task.queries == 0) return;

  Query upper, lower;
  upper.find(args, task, quad());
  lower.find(args, task, quad() + 8);
  Vector kept[kKeepsQueries ? kChunks : 1][2];
  if constexpr (kKeepsQueries) {
#pragma unroll
    for (u32 chunk = 0; chunk < kChunks; chunk++) {
      kept[chunk][0] = upper.load(chunk);
      kept[chunk][1] = lower.load(chunk);
    }
  }

  const u32 group = args.query_heads / args.kv_heads;
  const u32 shortest_context = end_of_seen(task, task.first_query / group);
  const u32 longest_context = end_of_seen(task, (task.first_query + task.queries - 1) / group);
  const u32 first_seen =
      args.window != 0 && shortest_context > args.window ? shortest_context - args.window : 0;
  const u32 first_page = max(task.first_page, first_seen / kPageTokens);
  const auto find_page = [&](u32 number) {
    return args.cache.page(args.block_tables[task.block_table + min(number, task.end_page - 1)]);
  };

  float sums[kSpans][8][4] = {};
  const Number* next_page = find_page(first_page);
  for (u32 number = first_page; number < task.end_page; number++) {
    const Page page = {next_page + blockIdx.y * kCachedHeadLength,
                       args.kv_heads * kCachedHeadLength, longest_context - number * kPageTokens};
    // Finding a page takes two dependent loads, so the lookup runs one page ahead. Values are
    // loaded early for the same reason.
    next_page = find_page(number + 1);
    Vector values[kSpans][4];
#pragma unroll
    for (u32 span = 0; span < kSpans; span++)
#pragma unroll
      for (u32 i = 0; i < 4; i++)
        values[span][i] =
            page.value(2 * lane_in_quad() + i / 2 * 8 + i % 2, first_channel(span) + 8 * quad());

    float scores[2][4] = {};
#pragma unroll 4
    for (u32 chunk = 0; chunk < kChunks; chunk++) {
      const Vector upper_chunk = kKeepsQueries ? kept[chunk][0] : upper.load(chunk);
      const Vector lower_chunk = kKeepsQueries ? kept[chunk][1] : lower.load(chunk);
      mma_chunk(scores[0], upper_chunk, lower_chunk, page.key(quad(), own_column(chunk)));
      mma_chunk(scores[1], upper_chunk, lower_chunk, page.key(quad() + 8, own_column(chunk)));
    }

    const u32 first_key = number * kPageTokens + 2 * lane_in_quad();
    const float upper_rescale = upper.weigh(args, scores, 0, first_key);
    const float lower_rescale = lower.weigh(args, scores, 2, first_key);
    // The layout of one matmul's result is that of the next one's left operand.
    const u32 weights[4] = {pack(scores[0][0], scores[0][1]), pack(scores[0][2], scores[0][3]),
                            pack(scores[1][0], scores[1][1]), pack(scores[1][2], scores[1][3])};
#pragma unroll
    for (u32 span = 0; span < kSpans; span++)
#pragma unroll
      for (u32 i = 0; i < 8; i++) {
        float(&sum)[4] = sums[span][i];
        sum[0] *= upper_rescale;
        sum[1] *= upper_rescale;
        sum[2] *= lower_rescale;
        sum[3] *= lower_rescale;
        const Vector(&own)[4] = values[span];
        mma(sum, weights[0], weights[1], weights[2], weights[3], interleave(own[0], own[1], i),
            interleave(own[2], own[3], i));
      }
  }
  store(args, task, upper, sums, 0);
  store(args, task, lower, sums, 2);
}
