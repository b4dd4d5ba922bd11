//! Products of bytes, four to a lane, on each instruction set.

use std::arch::x86_64::*;

use plimsoll_kernels::blocks::Field;

use super::{
    quantized_matrix::Line,
    simd::{
        Vector, intrinsics,
        x86::{Avx2, Avx512},
    },
};

/// Each method needs its instructions.
///
/// Products are summed in bursts, because AVX2 sums them in 16 bits.
pub trait ByteProducts: Vector {
    /// Four bytes, or a sum, in each lane.
    type Words: Copy;
    /// The widest values that [`dot`](Self::dot) takes. Wider ones are multiplied a half at a time.
    const VALUE_BITS: usize;

    /// How many quads of values of this many bits a burst may have.
    fn longest_burst(value_bits: usize) -> usize;

    /// Runs `work`, which must be `#[inline(always)]`, as a function of its own that has the
    /// instructions. One function for all of a kernel's register blocks takes minutes to compile.
    unsafe fn outlined(work: impl FnOnce());

    unsafe fn splat_word(word: i32) -> Self::Words;
    unsafe fn load(line: *const Line) -> Self::Words;
    /// `byte >> shift & mask` for each byte.
    unsafe fn field(words: Self::Words, field: Field) -> Self::Words;
    /// `low | high << shift`
    unsafe fn join(low: Self::Words, high: Self::Words, shift: usize) -> Self::Words;
    /// The table's entry for each byte, which is under 16.
    unsafe fn entries(codes: Self::Words, table: &[u8; 16]) -> Self::Words;
    /// Begins a burst that is to be added to `sum`.
    unsafe fn begin(sum: Self::Words) -> Self::Words;
    /// Adds the products of each lane's four unsigned values and these four signed bytes.
    unsafe fn dot(burst: Self::Words, values: Self::Words, bytes: i32) -> Self::Words;
    /// `sum + burst × factor`. The factor is 1 unless the values were halves.
    unsafe fn end(sum: Self::Words, burst: Self::Words, factor: i16) -> Self::Words;
    unsafe fn floats(sum: Self::Words) -> Self;
}

// With VNNI.
impl ByteProducts for Avx512 {
    type Words = __m512i;
    const VALUE_BITS: usize = 8;

    #[inline(always)]
    fn longest_burst(_: usize) -> usize {
        8
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vnni,fma,f16c")]
    unsafe fn outlined(work: impl FnOnce()) {
        work();
    }

    intrinsics! {
        fn splat_word(word: i32) -> __m512i = _mm512_set1_epi32(word);
        fn load(line: *const Line) -> __m512i = _mm512_load_si512(line.cast());
        fn field(words: __m512i, field: Field) -> __m512i = _mm512_and_si512(
            _mm512_srl_epi32(words, _mm_cvtsi32_si128(field.shift as i32)),
            _mm512_set1_epi8(field.mask as i8),
        );
        fn join(low: __m512i, high: __m512i, shift: usize) -> __m512i =
            _mm512_or_si512(low, _mm512_sll_epi32(high, _mm_cvtsi32_si128(shift as i32)));
        fn entries(codes: __m512i, table: &[u8; 16]) -> __m512i = {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            _mm512_shuffle_epi8(table, codes)
        };
        fn begin(sum: __m512i) -> __m512i = sum;
        fn dot(burst: __m512i, values: __m512i, bytes: i32) -> __m512i =
            _mm512_dpbusd_epi32(burst, values, _mm512_set1_epi32(bytes));
        fn end(_sum: __m512i, burst: __m512i, _factor: i16) -> __m512i = burst;
        fn floats(sum: __m512i) -> Self = Self(_mm512_cvtepi32_ps(sum));
    }
}

/// An expression for each half of an AVX2 vector.
macro_rules! both {
    ($half:ident => $value:expr) => {
        [
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ]
    };
}

impl ByteProducts for Avx2 {
    type Words = [__m256i; 2];
    const VALUE_BITS: usize = 6;

    /// A sum takes two products of a value and a byte from each quad, and must stay under 2¹⁵.
    #[inline(always)]
    fn longest_burst(value_bits: usize) -> usize {
        (1 << (7 - value_bits)).min(8)
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn outlined(work: impl FnOnce()) {
        work();
    }

    intrinsics! {
        fn splat_word(word: i32) -> Self::Words = [_mm256_set1_epi32(word); 2];
        fn load(line: *const Line) -> Self::Words =
            both!(half => _mm256_load_si256(line.cast::<__m256i>().add(half)));
        fn field(words: Self::Words, field: Field) -> Self::Words = both!(half => {
            let shifted = _mm256_srl_epi32(words[half], _mm_cvtsi32_si128(field.shift as i32));
            _mm256_and_si256(shifted, _mm256_set1_epi8(field.mask as i8))
        });
        fn join(low: Self::Words, high: Self::Words, shift: usize) -> Self::Words = both!(half => {
            let shifted = _mm256_sll_epi32(high[half], _mm_cvtsi32_si128(shift as i32));
            _mm256_or_si256(low[half], shifted)
        });
        fn entries(codes: Self::Words, table: &[u8; 16]) -> Self::Words = {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            both!(half => _mm256_shuffle_epi8(table, codes[half]))
        };
        fn begin(_sum: Self::Words) -> Self::Words = Self::splat_word(0);
        fn dot(burst: Self::Words, values: Self::Words, bytes: i32) -> Self::Words = both!(half => {
            let products = _mm256_maddubs_epi16(values[half], _mm256_set1_epi32(bytes));
            _mm256_add_epi16(burst[half], products)
        });
        fn end(sum: Self::Words, burst: Self::Words, factor: i16) -> Self::Words = both!(half => {
            let widened = _mm256_madd_epi16(burst[half], _mm256_set1_epi16(factor));
            _mm256_add_epi32(sum[half], widened)
        });
        fn floats(sum: Self::Words) -> Self =
            Self(_mm256_cvtepi32_ps(sum[0]), _mm256_cvtepi32_ps(sum[1]));
    }
}
