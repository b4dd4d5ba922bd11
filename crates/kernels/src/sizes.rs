//! The block sizes of the kernels. The planner sizes the workspace and the weights by them.

/// `--quantize` rotates a matrix's columns in blocks of this many, if they come out even.
pub const ROTATED_COLUMNS: usize = 64;
/// Our CUDA kernels keep packed weights in panels of this many rows and columns.
pub const KERNEL_TILE_ROWS: usize = 16;
pub const KERNEL_TILE_COLUMNS: usize = 64;
/// The queries that one task of the attention kernel serves.
pub const TASK_QUERIES: usize = 16;
/// One sequence's attention is split at most this many ways, which fills any GPU and keeps the join
/// short.
pub const MAX_SEQUENCE_SPLITS: usize = 128;
/// A sequence with up to this many tokens in a step takes the gated delta rule token by token.
pub const MAX_RECURRENT_TOKENS: usize = 4;
/// The tokens that the chunked form of the gated delta rule takes at a time.
pub const DELTA_CHUNK: usize = 16;
/// The widest key head whose state the chunked CUDA kernel keeps in registers.
pub const MAX_DELTA_KEY_DIM: usize = 128;
/// The rows that are sampled at the same time. Each needs the vocabulary in f32.
pub const SAMPLER_BLOCKS: usize = 64;

/// The portable backend scores at most this many queries at once.
pub const PORTABLE_QUERY_BLOCK: usize = 128;
/// The portable backend scores a block of queries against at most this many keys at once.
pub const PORTABLE_KEY_BLOCK: usize = 1024;
/// A vision tower scores at most this many of an image tile's patches at once, against all of them.
pub const TOWER_QUERY_BLOCK: usize = 256;
/// About how many query rows one task of the cpu backend scores against a whole context.
pub const CPU_TASK_ROWS: usize = 24;
/// The cpu backend decodes one head of a quantised KV cache for this many tokens at a time.
pub const CPU_DECODED_TOKENS: usize = 64;
/// The cpu backend multiplies packed weights this many columns at a time.
pub const CPU_STRETCH_COLUMNS: usize = 256;
/// What a token's input for those columns takes, once it is rounded to bytes.
pub const CPU_ROUNDED_BYTES: usize = 448;
/// The portable backend unpacks about this many weights at a time.
const UNPACKED_BLOCK_WEIGHTS: usize = 1 << 22;

/// The rows of a packed matrix that the portable backend unpacks at a time.
pub fn unpacked_block_rows(padded_columns: usize) -> usize {
    (UNPACKED_BLOCK_WEIGHTS / padded_columns).max(1)
}

/// The sizes of the kernels' records, in 32-bit words. Each record's definition asserts its size.
pub const ROW_WORDS: usize = 8;
pub const RUN_WORDS: usize = 4;
pub const TASK_WORDS: usize = 10;
pub const REQUEST_WORDS: usize = 11;
pub const EDIT_WORDS: usize = 3;
pub const RESULT_WORDS: usize = 43;
