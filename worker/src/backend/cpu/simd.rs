//! Sixteen f32 lanes on each instruction set. Only the products of bytes have vector types of their
//! own.

use std::{array, fmt};

use half::{bf16, f16};
use tch::Kind;

pub const LANES: usize = 16;

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa(Level);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {
    /// AVX-512, with products of bytes.
    #[cfg(target_arch = "x86_64")]
    Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Plain,
}

impl Isa {
    /// Fastest first.
    pub fn available() -> Vec<Self> {
        let mut levels = vec![Level::Plain];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            levels.push(Level::Avx2);
            if is_x86_feature_detected!("avx512f") {
                levels.push(Level::Avx512);
            }
            if is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512bw") {
                levels.push(Level::Vnni);
            }
        }
        levels.into_iter().rev().map(Self).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    #[cfg(target_arch = "x86_64")]
    pub(super) fn level(self) -> Level {
        self.0
    }

    /// Runs loops that the compiler turns into this instruction set's vector code. `work` must be
    /// `#[inline(always)]`, as a [`Kernel`] is.
    pub(super) fn vectorise(self, work: impl FnOnce()) {
        struct Vectorised<F>(F);

        impl<F: FnOnce()> Kernel for Vectorised<F> {
            #[inline(always)]
            unsafe fn run<V: Vector>(self) {
                self.0();
            }
        }
        // SAFETY: a closure has no preconditions.
        unsafe { self.run(Vectorised(work)) }
    }

    /// Runs `kernel`, compiled for this instruction set.
    ///
    /// # Safety
    /// The kernel's own conditions must hold.
    pub(super) unsafe fn run(self, kernel: impl Kernel) {
        // SAFETY: an `Isa` is only made for instructions that the processor has.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 | Level::Vnni => x86::run_avx512(kernel),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => x86::run_avx2(kernel),
                Level::Plain => kernel.run::<Plain>(),
            }
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Vnni => "AVX-512 VNNI",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            Level::Plain => "plain",
        })
    }
}

/// Code to compile once for each instruction set. `run`, and all that it calls, must be
/// `#[inline(always)]`, or it is compiled without the set's instructions.
pub(super) trait Kernel {
    unsafe fn run<V: Vector>(self);
}

/// Each method needs the vector's instruction set, and a pointer to [`LANES`] elements.
pub(super) trait Vector: Copy {
    /// How many sums fit in registers beside the operands.
    const SUMS: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load_f32(from: *const f32) -> Self;
    unsafe fn load_f16(from: *const f16) -> Self;
    /// The result's lanes are in whichever order is quickest to load.
    unsafe fn load_bf16(from: *const bf16) -> Self;
    /// Undoes the reordering of [`load_bf16`](Self::load_bf16).
    #[inline(always)]
    unsafe fn bf16_in_order(self) -> Self {
        self
    }
    /// `word >> shift & mask` for each word, as a float.
    unsafe fn load_codes(from: *const u32, shift: usize, mask: i32) -> Self;
    /// The same for each byte.
    unsafe fn load_bits(from: &[u8; LANES], shift: usize, mask: i32) -> Self;
    /// The table's entry for the four bits from `shift` up, in each word.
    unsafe fn look_up(from: *const u32, shift: usize, table: &[f32; 16]) -> Self;
    /// `self × factor + addend`
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    unsafe fn to_array(self) -> [f32; LANES];
    /// Has the compiler compute this vector before any load that follows. Left alone, it loads far
    /// ahead, and then has too few registers for the sums.
    #[inline(always)]
    unsafe fn settled(self) -> Self {
        self
    }
}

/// A type in which weights, keys and values are stored.
pub(super) trait Element: Copy + Send + Sync + 'static {
    const KIND: Kind;

    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
    unsafe fn load<V: Vector>(from: *const Self) -> V;

    /// The lanes of a sum of what was loaded.
    #[inline(always)]
    unsafe fn lanes<V: Vector>(sum: V) -> [f32; LANES] {
        // SAFETY: the caller has the vector's instructions.
        unsafe {
            let is_bf16 = matches!(Self::KIND, Kind::BFloat16);
            let in_order = if is_bf16 { sum.bf16_in_order() } else { sum };
            in_order.to_array()
        }
    }
}

macro_rules! element {
    ($type:ty, $kind:ident, $narrow:expr, $load:ident) => {
        impl Element for $type {
            const KIND: Kind = Kind::$kind;

            #[inline(always)]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }

            #[inline(always)]
            fn widen(self) -> f32 {
                self.into()
            }

            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self) -> V {
                // SAFETY: the caller's conditions are the vector's.
                unsafe { V::$load(from) }
            }
        }
    };
}

element!(f32, Float, f32::from, load_f32);
element!(f16, Half, f16::from_f32, load_f16);
element!(bf16, BFloat16, bf16::from_f32, load_bf16);

/// Starts to load a cache line. Any address will do.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Implements a trait's methods from one expression for each.
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {
        $(
            #[inline(always)]
            #[allow(unused_unsafe)]
            unsafe fn $name($($parameters)*) -> $result {
                // SAFETY: the trait asks the caller for the instructions and for a valid pointer.
                unsafe { $body }
            }
        )*
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use intrinsics;

macro_rules! vector {
    ($type:ty, sums: $sums:expr, $($methods:tt)*) => {
        impl Vector for $type {
            const SUMS: usize = $sums;
            intrinsics!($($methods)*);
        }
    };
}

#[derive(Clone, Copy)]
struct Plain([f32; LANES]);

vector! {
    Plain, sums: 3,
    fn splat(value: f32) -> Self = Self([value; LANES]);
    fn load_f32(from: *const f32) -> Self = Self(*from.cast());
    fn load_f16(from: *const f16) -> Self = Self((*from.cast::<[f16; LANES]>()).map(f16::to_f32));
    fn load_bf16(from: *const bf16) -> Self =
        Self((*from.cast::<[u16; LANES]>()).map(|bits| f32::from_bits(u32::from(bits) << 16)));
    fn load_codes(from: *const u32, shift: usize, mask: i32) -> Self =
        Self((*from.cast::<[i32; LANES]>()).map(|word| (word >> shift & mask) as f32));
    fn load_bits(from: &[u8; LANES], shift: usize, mask: i32) -> Self =
        Self(from.map(|byte| (i32::from(byte) >> shift & mask) as f32));
    fn look_up(from: *const u32, shift: usize, table: &[f32; 16]) -> Self =
        Self((*from.cast::<[u32; LANES]>()).map(|word| table[(word >> shift) as usize & 15]));
    fn mul_add(self, factor: Self, addend: Self) -> Self =
        Self(array::from_fn(|lane| self.0[lane] * factor.0[lane] + addend.0[lane]));
    fn to_array(self) -> [f32; LANES] = self.0;
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::{
        arch::{asm, x86_64::*},
        mem::transmute,
    };

    use super::{Kernel, LANES, Vector, bf16, f16};

    #[derive(Clone, Copy)]
    pub struct Avx512(pub __m512);

    vector! {
        Avx512, sums: 24,
        fn splat(value: f32) -> Self = Self(_mm512_set1_ps(value));
        fn load_f32(from: *const f32) -> Self = Self(_mm512_loadu_ps(from));
        fn load_f16(from: *const f16) -> Self =
            Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
        fn load_bf16(from: *const bf16) -> Self = {
            let widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened)))
        };
        fn load_codes(from: *const u32, shift: usize, mask: i32) -> Self = {
            let words = _mm512_loadu_si512(from.cast());
            let shifted = _mm512_srl_epi32(words, _mm_cvtsi32_si128(shift as i32));
            Self(_mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32(mask))))
        };
        fn load_bits(from: &[u8; LANES], shift: usize, mask: i32) -> Self = {
            let words = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.as_ptr().cast()));
            Self::load_codes((&raw const words).cast(), shift, mask)
        };
        fn look_up(from: *const u32, shift: usize, table: &[f32; 16]) -> Self = {
            let words = _mm512_loadu_si512(from.cast());
            let codes = _mm512_srl_epi32(words, _mm_cvtsi32_si128(shift as i32));
            Self(_mm512_permutexvar_ps(codes, _mm512_loadu_ps(table.as_ptr())))
        };
        fn mul_add(self, factor: Self, addend: Self) -> Self =
            Self(_mm512_fmadd_ps(self.0, factor.0, addend.0));
        fn to_array(self) -> [f32; LANES] = transmute::<__m512, [f32; LANES]>(self.0);
        fn settled(self) -> Self = Self(settled(self.0));
    }

    /// For all that the compiler knows, this changes both the vector and memory.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn settled(mut vector: __m512) -> __m512 {
        // SAFETY: the assembly has no instruction.
        unsafe { asm!("/* {} */", inout(zmm_reg) vector, options(nostack, preserves_flags)) };
        vector
    }

    #[target_feature(enable = "avx512f,avx2,fma,f16c")]
    pub unsafe fn run_avx512(kernel: impl Kernel) {
        // SAFETY: the caller vouches for the instructions and for the kernel.
        unsafe { kernel.run::<Avx512>() }
    }

    #[derive(Clone, Copy)]
    pub struct Avx2(pub __m256, pub __m256);

    vector! {
        Avx2, sums: 6,
        fn splat(value: f32) -> Self = Self(_mm256_set1_ps(value), _mm256_set1_ps(value));
        fn load_f32(from: *const f32) -> Self =
            Self(_mm256_loadu_ps(from), _mm256_loadu_ps(from.add(8)));
        fn load_f16(from: *const f16) -> Self = Self(
            _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
            _mm256_cvtph_ps(_mm_loadu_si128(from.add(8).cast())),
        );
        fn load_bf16(from: *const bf16) -> Self = {
            let pairs = _mm256_loadu_si256(from.cast());
            let odd = _mm256_and_si256(pairs, _mm256_set1_epi32(-1 << 16));
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)), _mm256_castsi256_ps(odd))
        };
        fn bf16_in_order(self) -> Self = {
            let low = _mm256_unpacklo_ps(self.0, self.1);
            let high = _mm256_unpackhi_ps(self.0, self.1);
            Self(
                _mm256_permute2f128_ps::<0x20>(low, high),
                _mm256_permute2f128_ps::<0x31>(low, high),
            )
        };
        fn load_codes(from: *const u32, shift: usize, mask: i32) -> Self =
            Self(widen_codes(from, shift, mask), widen_codes(from.add(8), shift, mask));
        fn load_bits(from: &[u8; LANES], shift: usize, mask: i32) -> Self = {
            let first = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.as_ptr().cast()));
            let second = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.as_ptr().add(8).cast()));
            Self::load_codes([first, second].as_ptr().cast(), shift, mask)
        };
        fn look_up(from: *const u32, shift: usize, table: &[f32; 16]) -> Self =
            Self(look_up_eight(from, shift, table), look_up_eight(from.add(8), shift, table));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(
            _mm256_fmadd_ps(self.0, factor.0, addend.0),
            _mm256_fmadd_ps(self.1, factor.1, addend.1),
        );
        fn to_array(self) -> [f32; LANES] =
            transmute::<[__m256; 2], [f32; LANES]>([self.0, self.1]);
    }

    #[inline(always)]
    unsafe fn widen_codes(from: *const u32, shift: usize, mask: i32) -> __m256 {
        // SAFETY: the caller has AVX2 and eight words.
        unsafe {
            let words = _mm256_loadu_si256(from.cast());
            let shifted = _mm256_srl_epi32(words, _mm_cvtsi32_si128(shift as i32));
            _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(mask)))
        }
    }

    /// A code's low three bits pick an entry from each half of the table, and its highest bit picks
    /// the half.
    #[inline(always)]
    unsafe fn look_up_eight(from: *const u32, shift: usize, table: &[f32; 16]) -> __m256 {
        // SAFETY: the caller has AVX2 and eight words.
        unsafe {
            let words = _mm256_loadu_si256(from.cast());
            let codes = _mm256_srl_epi32(words, _mm_cvtsi32_si128(shift as i32));
            let first = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr()), codes);
            let second = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr().add(8)), codes);
            let is_second = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
            _mm256_blendv_ps(first, second, is_second)
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub unsafe fn run_avx2(kernel: impl Kernel) {
        // SAFETY: the caller vouches for the instructions and for the kernel.
        unsafe { kernel.run::<Avx2>() }
    }
}
