//! Each kernel's own source, run on the CPU against its reference.
#![cfg(test)]
#![allow(unsafe_code)]

use plimsoll_kernels::{
    Capability, Encoding, Kernel, KernelGroup, KernelVariant, NumberType, Result,
    check::{
        ActivateCase, AttentionCase, Case, Columns, DeltaNetCase, DequantizeCase, EmbedCase,
        ExpertsCase, MatmulCase, MatrixShape, NormCase, NormKind, SampleCase, Suite, compare,
    },
    host::{Executor, FibreKernel, HostGpu, Reference, Source},
    ops::Formula,
    routing::RoutingShape,
};
use plimsoll_model::config::{self, Bits, BlockType, DeltaHeads, Heads, QuantScheme, WHOLE_ROW};
use plimsoll_testing::quick_or_full;
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};

const BF16: KernelVariant = KernelVariant {
    numbers: NumberType::Bf16,
    is_turing: false,
};

fn variants() -> impl Strategy<Value = KernelVariant> {
    select(KernelVariant::all(Capability::AMPERE))
}

fn columns() -> impl Strategy<Value = Columns> {
    select(&[Columns::Plain, Columns::Reordered, Columns::Mixed][..])
}

/// Multiples of 64 are rotated, and those of 8 are loaded as vectors.
fn widths() -> impl Strategy<Value = usize> {
    prop_oneof![
        1..1300_usize,
        (1..160_usize).prop_map(|n| 8 * n),
        (1..40_usize).prop_map(|n| 64 * n)
    ]
}

fn block_types() -> Vec<BlockType> {
    let fp8 = [64, 128, WHOLE_ROW].map(|block| BlockType::Fp8 { block });
    let ggml = BlockType::GGML.map(|(block_type, ..)| block_type);
    [&ggml[..], &fp8].concat()
}

fn encodings() -> impl Strategy<Value = config::Encoding> {
    let bits = select(&[Bits::Four, Bits::Eight][..]);
    let group = select(&[32, 96, 128, 10_000][..]);
    let affine = |(bits, group)| config::Encoding::Affine(QuantScheme { bits, group });
    prop_oneof![
        2 => Just(config::Encoding::Floats),
        3 => select(block_types()).prop_map(config::Encoding::Blocks),
        4 => (bits, group).prop_map(affine),
    ]
}

fn matrices() -> impl Strategy<Value = MatrixShape> {
    (encodings(), 1..70_usize, widths()).prop_map(|(encoding, rows, columns)| {
        let encoding = Encoding::of(encoding, columns);
        MatrixShape {
            encoding,
            rows,
            columns: columns.next_multiple_of(encoding.column_multiple()),
        }
    })
}

fn formulas() -> impl Strategy<Value = Formula> {
    select([Suite::formulas(), vec![Formula::IDENTITY]].concat())
}

fn norm_kinds() -> impl Strategy<Value = NormKind> {
    select(
        &[
            NormKind::Rms,
            NormKind::Layer,
            NormKind::PostLayer,
            NormKind::Identity,
            NormKind::None,
        ][..],
    )
}

fn routings() -> impl Strategy<Value = RoutingShape> {
    let tokens = prop_oneof![2..9_usize, 9..90_usize];
    let experts = prop_oneof![1..9_usize, 30..70_usize];
    (tokens, 1..9_usize, experts).prop_map(|(tokens, top_k, experts)| RoutingShape {
        tokens,
        top_k: top_k.min(experts),
        experts,
    })
}

fn delta_heads() -> impl Strategy<Value = DeltaHeads> {
    let key_dim = select(&[16, 48, 128][..]);
    let value_dim = select(&[16, 48][..]);
    let sizes = (1..3_usize, 1..4_usize, key_dim, value_dim, 1..6_usize);
    (sizes, any::<bool>()).prop_map(|((key, group, key_dim, value_dim, taps), is_tiled)| {
        DeltaHeads {
            key,
            value: key * group,
            key_dim,
            value_dim,
            taps,
            is_tiled,
        }
    })
}

/// Steps that mix decodes with short and long chunks.
fn steps() -> impl Strategy<Value = Vec<Vec<usize>>> {
    let chunk_length = prop_oneof![
        3 => Just(1),
        2 => 2..12_usize,
        1 => 12..40_usize,
        2 => 60..200_usize,
    ];
    vec(vec(chunk_length, 1..4), 2..5)
}

fn heads() -> impl Strategy<Value = Heads> {
    let group = prop_oneof![4 => 1..6_usize, 1 => Just(19)];
    let bits = select(&[Bits::Four, Bits::Eight][..]);
    let dim_and_bits = prop_oneof![
        2 => (select(&[8, 24, 64, 128, 136][..]), Just(None)),
        1 => (select(&[32, 64, 192][..]), bits.prop_map(Some)),
    ];
    let window = option::of(1..150_usize);
    let soft_cap = option::of(1.0..30.0_f32);
    let settings = (
        1..3_usize,
        group,
        dim_and_bits,
        window,
        soft_cap,
        any::<(bool, bool)>(),
    );
    settings.prop_map(
        |(kv, group, (dim, cache_bits), window, soft_cap, (has_gates, looks_ahead))| Heads {
            window,
            soft_cap,
            has_gates,
            cache_bits,
            is_bidirectional: looks_ahead && window.is_none(),
            ..Heads::new(kv * group, kv, dim)
        },
    )
}

fn assert_matches(variant: KernelVariant, case: impl Case) {
    if let Err(error) = compare(&HostGpu::new(variant, Source), &case) {
        panic!("{variant:?}: {error}");
    }
}

fn config() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        cases: quick_or_full(12, 40),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn products_match_for_ragged_shapes(
        variant in variants(),
        matrix in matrices(),
        tokens in prop_oneof![1..20_usize, 20..140_usize],
        has_bias: bool,
    ) {
        assert_matches(variant, MatmulCase { matrix, tokens, has_bias });
    }

    #[test]
    fn unpacking_and_lookups_match_for_ragged_shapes(
        variant in variants(),
        table in matrices(),
        tokens in 1..9_usize,
        is_mixed: bool,
    ) {
        assert_matches(variant, DequantizeCase(table));
        assert_matches(variant, EmbedCase { table, tokens, is_mixed });
    }

    #[test]
    fn norms_match_for_ragged_shapes(
        variant in variants(),
        rows in 1..5_usize,
        width in widths(),
        kind in norm_kinds(),
        adds: bool,
        scales_update: bool,
        gathers: bool,
        columns in columns(),
    ) {
        let case = NormCase { rows, width, kind, adds, scales_update, gathers, columns };
        assert_matches(variant, case);
    }

    #[test]
    fn activations_match_for_ragged_shapes(
        variant in variants(),
        rows in 1..5_usize,
        width in widths(),
        columns in columns(),
        formula in formulas(),
        has_multipliers: bool,
    ) {
        assert_matches(variant, ActivateCase { rows, width, formula, has_multipliers, columns });
    }

    #[test]
    fn attention_matches_for_ragged_shapes(
        variant in variants(),
        heads in heads(),
        split_capacity in 1..60_usize,
        columns in columns(),
        steps in steps(),
        rotated_quarters in 0..=4_usize,
        has_head_norms: bool,
        has_sinks: bool,
    ) {
        let case = AttentionCase {
            heads,
            steps,
            split_capacity,
            pairs: heads.dim / 8 * rotated_quarters,
            has_head_norms,
            has_sinks,
            columns,
        };
        assert_matches(variant, case);
    }

    #[test]
    fn experts_match_however_tokens_are_routed(
        variant in variants(),
        routing in routings(),
        encoding in encodings(),
        hidden in (1..6_usize).prop_map(|blocks| 32 * blocks),
        inner in (1..4_usize).prop_map(|blocks| 32 * blocks),
        columns in columns(),
        is_lopsided: bool,
        has_every_setting: bool,
    ) {
        let encoding = Encoding::of(encoding, hidden.max(inner));
        let case = ExpertsCase {
            routing,
            encoding,
            hidden: hidden.next_multiple_of(encoding.column_multiple()),
            inner: inner.next_multiple_of(encoding.column_multiple()),
            columns,
            is_lopsided,
            has_every_setting,
        };
        assert_matches(variant, case);
    }

    #[test]
    fn the_gated_delta_net_matches_for_ragged_shapes(
        variant in variants(),
        heads in delta_heads(),
        steps in steps(),
        columns in columns(),
    ) {
        assert_matches(variant, DeltaNetCase { heads, steps, columns });
    }

    #[test]
    fn sampling_matches_for_ragged_shapes(
        variant in variants(),
        rows in 1..15_usize,
        vocabulary in prop_oneof![1..40_usize, 40..5000_usize],
        first_kind in 0..3000_usize,
    ) {
        assert_matches(variant, SampleCase { rows, vocabulary, first_kind });
    }
}

#[test]
fn sampling_matches_for_a_real_vocabulary_and_for_more_rows_than_blocks() {
    for (rows, vocabulary) in [(7, 151_936), (140, 100)] {
        let case = SampleCase {
            rows,
            vocabulary,
            first_kind: 0,
        };
        assert_matches(BF16, case);
    }
}

#[test]
fn every_kernel_passes_the_self_check_in_every_form() {
    for variant in KernelVariant::all(Capability::AMPERE) {
        for group in KernelGroup::all() {
            let gpu = HostGpu::new(variant, Source);
            let error = Suite::general().check(&gpu, group).unwrap();
            println!("{group} in {variant:?}: within {error}");
        }
    }
}

struct WritesNothing;

impl Executor for WritesNothing {
    unsafe fn execute(&self, _: &dyn Kernel, _: KernelVariant) -> Result<()> {
        Ok(())
    }
}

#[test]
fn every_case_of_the_self_check_fails_when_its_kernel_does_nothing() {
    let gpu = HostGpu::new(BF16, WritesNothing);
    for case in KernelGroup::all().flat_map(|group| Suite::general().cases(group)) {
        assert!(compare(&gpu, &*case).is_err(), "{case:?}");
    }
}

const BARRIER: &str = "__syncthreads();";

/// Runs one kernel without one of the barriers in its own file, or in `block_sum.cuh`.
struct WithoutBarrier {
    name: &'static str,
    index: usize,
}

impl Executor for WithoutBarrier {
    unsafe fn execute(&self, kernel: &dyn Kernel, variant: KernelVariant) -> Result<()> {
        if kernel.program().name != self.name {
            // SAFETY: as the caller promises.
            return unsafe { Reference.execute(kernel, variant) };
        }
        let block_sum = include_str!("../cuda/block_sum.cuh").replace("#pragma once", "");
        let source = kernel.program().source(variant);
        let mut source = source.replace("#include \"block_sum.cuh\"", &block_sum);
        let (start, _) = source.match_indices(BARRIER).nth(self.index).unwrap();
        source.replace_range(start..start + BARRIER.len(), ";");
        // SAFETY: as the caller promises. A missing barrier leaves wrong numbers, and these
        // barriers guard no index.
        unsafe { FibreKernel::compile(&source).unwrap().launch(kernel) }
    }
}

#[test]
fn removing_a_barrier_fails_the_check() {
    let gpu = |name, index| HostGpu::new(BF16, WithoutBarrier { name, index });
    for (name, group, barriers) in [
        ("add_norm", KernelGroup::Norm, 0..1),
        ("matmul", KernelGroup::Matmul, 0..2),
        ("sum_experts", KernelGroup::Experts, 0..1),
        ("delta_norm", KernelGroup::Attention, 0..1),
        // An `mma` follows its first barrier. On the CPU, unlike on a GPU, that orders memory too.
        ("delta_chunked", KernelGroup::Attention, 1..3),
    ] {
        for index in barriers {
            assert!(
                Suite::general().check(&gpu(name, index), group).is_err(),
                "{name} passes without barrier {index}"
            );
        }
    }
    for index in 0..5 {
        let case = SampleCase {
            rows: 60,
            vocabulary: 1500,
            first_kind: 0,
        };
        assert!(
            compare(&gpu("sample", index), &case).is_err(),
            "sample passes without barrier {index}"
        );
    }
}

#[test]
fn every_type_of_block_is_decoded_as_the_reference_decodes_it() {
    for block_type in block_types() {
        let encoding = Encoding::Blocks(block_type);
        let shape = MatrixShape {
            encoding,
            rows: 41,
            columns: 288_usize.next_multiple_of(encoding.column_multiple()),
        };
        assert_matches(BF16, DequantizeCase(shape));
    }
}
