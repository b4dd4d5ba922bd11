//! The cpu backend against the portable one.

use plimsoll_kernels::{Encoding, blocks::BlockLayout};
use plimsoll_model::{
    Dtype,
    config::{Activation, Bits, BlockType, DeltaHeads, Heads, QuantScheme, WHOLE_ROW},
};
use plimsoll_plan::BackendKind;
use plimsoll_worker::{
    Error, Result,
    backend::{
        Angles, AttentionInput, Backend, DeltaInput, ExpertMatrices, Layout, Libtorch, Matrix,
        Rowwise,
        cpu::{Cpu, Isa},
        portable::Portable,
        self_check::{self, ModelShapes, cases, difference, packed_tolerance, tolerance},
    },
    batch::Batch,
    weights::HostMatrix,
};
use proptest::{collection::vec, prelude::*, sample::select};
use tch::{Device, Kind, Tensor};

use crate::rig::{Rig, seeded};

const GATED: [Activation; 3] = [
    Activation::GatedSilu,
    Activation::GatedGeluTanh,
    Activation::ClampedSwiglu {
        alpha: 1.7,
        limit: 7.0,
    },
];

fn dtypes() -> impl Strategy<Value = Dtype> {
    select(&[Dtype::F32, Dtype::F16, Dtype::Bf16][..])
}

fn heads(dim: impl Strategy<Value = usize>) -> impl Strategy<Value = Heads> {
    let window = prop_oneof![
        2 => Just(None),
        1 => (1..20_usize).prop_map(Some),
        1 => (20..400_usize).prop_map(Some),
    ];
    let group = prop_oneof![1..5_usize, Just(28)];
    let soft_cap = proptest::option::of(0.5..50_f32);
    let settings = (1..4_usize, group, dim, window, soft_cap, any::<bool>());
    settings.prop_map(|(kv, group, dim, window, soft_cap, has_gates)| Heads {
        window,
        soft_cap,
        has_gates,
        ..Heads::new(kv * group, kv, dim)
    })
}

fn delta_heads() -> impl Strategy<Value = DeltaHeads> {
    let sizes = (1..3_usize, 1..4_usize, 1..40_usize, 1..40_usize, 1..6_usize);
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

fn schemes() -> impl Strategy<Value = Option<QuantScheme>> {
    let bits = select(&[Bits::Four, Bits::Eight][..]);
    let scheme = (bits, 1..100_usize).prop_map(|(bits, group)| QuantScheme { bits, group });
    proptest::option::weighted(0.7, scheme)
}

fn block_types() -> impl Strategy<Value = BlockType> {
    let fp8 = [32, 128, WHOLE_ROW].map(|block| BlockType::Fp8 { block });
    let ggml = BlockType::GGML.map(|(block_type, ..)| block_type);
    select([&ggml[..], &fp8].concat())
}

/// Steps that mix decodes with short and long chunks.
fn steps() -> impl Strategy<Value = Vec<Vec<usize>>> {
    let chunk_length = prop_oneof![3 => Just(1), 2 => 2..40_usize, 1 => 120..300_usize];
    vec(vec(chunk_length, 1..4), 1..5)
}

fn attention(
    backend: &dyn Backend,
    heads: Heads,
    has_sinks: bool,
    steps: &[Vec<usize>],
) -> Vec<f32> {
    let steps: Vec<_> = steps.iter().map(Vec::as_slice).collect();
    cases::attention(backend, heads, has_sinks, &steps).unwrap()
}

/// A tensor of values between -1 and 1 that differ from their neighbours.
fn wave(shape: &[i64]) -> Tensor {
    let count: i64 = shape.iter().product();
    let positions = Tensor::arange(count, (Kind::Float, Device::Cpu));
    (positions * 1.7).sin().view(shape)
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn cpu_products_match_for_ragged_shapes(
        dtype in dtypes(),
        scheme in schemes(),
        tokens in 1..40_usize,
        rows in 1..300_usize,
        columns in 1..90_usize,
    ) {
        let _rig = Rig::take();
        let shape = [tokens, rows, columns];
        let portable = Portable::new(Device::Cpu, dtype);
        let expected = cases::matmuls(&portable, shape, scheme).unwrap();
        for isa in Isa::available() {
            let got = cases::matmuls(&Cpu::new(isa, dtype), shape, scheme).unwrap();
            let error = difference(&got, &expected);
            let allowed = if scheme.is_some() { packed_tolerance } else { tolerance };
            prop_assert!(error <= allowed(portable.layout().weights), "{isa}: {error}");
        }
    }

    /// In 16 bits with AVX2 or better, these are the matmuls whose inputs are rounded to bytes.
    #[test]
    fn cpu_products_of_rotated_columns_match_and_do_not_depend_on_the_batch(
        dtype in dtypes(),
        bits in select(&[Bits::Four, Bits::Eight][..]),
        group in select(&[64, 192][..]),
        tokens in 1..30_usize,
        rows in 1..300_usize,
        groups in 1..4_usize,
    ) {
        let _rig = Rig::take();
        let portable = Portable::new(Device::Cpu, dtype);
        let scheme = Some(QuantScheme { bits, group });
        let matmuls = |backend: &dyn Backend, tokens| {
            cases::matmuls(backend, [tokens, rows, group * groups], scheme).unwrap()
        };
        for isa in Isa::available() {
            let batched = matmuls(&Cpu::new(isa, dtype), tokens);
            let alone = matmuls(&Cpu::new(isa, dtype), 1);
            let error = difference(&batched, &matmuls(&portable, tokens));
            prop_assert!(error <= packed_tolerance(portable.layout().weights), "{isa}: {error}");
            prop_assert_eq!(&batched[..rows], &alone[..rows], "{}", isa);
        }
    }

    #[test]
    fn cpu_norms_rotations_and_activations_match_for_ragged_shapes(
        rows in 1..40_i64,
        heads in 1..5_i64,
        half in 1..40_i64,
        unrotated_pairs in 0..3_i64,
        activation in select(&GATED[..]),
    ) {
        let _rig = Rig::take();
        let width = heads * 2 * (half + unrotated_pairs);
        let x = wave(&[rows, width]) * 9;
        let sin = wave(&[rows, 1, 1, half]);
        let angles = Angles {
            cos: sin.cos(),
            signed_sin: Tensor::cat(&[-&sin, sin.copy()], 2),
        };
        let results = |rowwise: &dyn Rowwise| {
            let rotated = x.copy().view([rows, heads, -1]);
            rowwise.rotate(&rotated, (heads as usize).div_ceil(2), &angles).unwrap();
            let mut added = x.copy();
            rowwise.add(&mut added, &x).unwrap();
            let normed = rowwise.rms_norm(&x, &wave(&[width]), 1e-5).unwrap();
            let activated = rowwise.activate(activation, &x).unwrap();
            let flat = [rotated, added, normed, activated].map(|result| result.view(-1));
            Vec::<f32>::try_from(Tensor::cat(&flat, 0)).unwrap()
        };
        for isa in Isa::available() {
            prop_assert!(difference(&results(&isa), &results(&Libtorch)) < 1e-4, "{isa}");
        }
    }

    #[test]
    fn cpu_grouped_products_of_blocks_match_however_rows_are_shared_out(
        dtype in dtypes(),
        block_type in block_types(),
        busy in prop_oneof![4 => 1..30_usize, 1 => 90..200_usize],
        others in vec(prop_oneof![Just(0), 1..9_usize], 0..9),
        rows in 1..200_usize,
        columns in 1..700_usize,
    ) {
        let _rig = Rig::take();
        let tokens = [vec![busy], others].concat();
        let columns = columns.next_multiple_of(Encoding::Blocks(block_type).column_multiple());
        let layout = BlockLayout::new(block_type, rows, columns);
        let portable = Portable::new(Device::Cpu, dtype);
        let expected = cases::block_experts(&portable, &tokens, layout).unwrap();
        for isa in Isa::available() {
            let got = cases::block_experts(&Cpu::new(isa, dtype), &tokens, layout).unwrap();
            let error = difference(&got, &expected);
            prop_assert!(error <= packed_tolerance(portable.layout().weights), "{isa}: {error}");
        }
    }

    /// Inputs that are whole numbers up to 127 in each span are not changed by rounding.
    #[test]
    fn cpu_products_of_bytes_are_those_of_floats_and_do_not_depend_on_the_batch(
        block_type in block_types(),
        tokens in 1..20_i64,
        rows in 1..100_usize,
    ) {
        let _rig = Rig::take();
        let layout = BlockLayout::new(block_type, rows, 512);
        let x = (wave(&[tokens, 512]) * 127).round();
        let _ = x.slice(1, 0, None, 16).fill_(-127);
        let product = |isa, dtype, x: &Tensor| {
            let matrix = cases::random_blocks(&Cpu::new(isa, dtype), layout).unwrap();
            Vec::<f32>::try_from(matrix.multiply(x).unwrap().view(-1)).unwrap()
        };
        for isa in Isa::available() {
            let batched = product(isa, Dtype::F16, &x);
            let error = difference(&batched, &product(isa, Dtype::F32, &x));
            prop_assert!(error < 1e-3, "{isa}: {error}");
            prop_assert_eq!(&batched[..rows], product(isa, Dtype::F16, &x.narrow(0, 0, 1)));
        }
    }

    #[test]
    fn both_cpu_forms_of_the_gated_delta_rule_match_for_ragged_shapes(
        heads in delta_heads(),
        steps in vec(vec(prop_oneof![1..5_usize, 5..50_usize], 1..4), 1..5),
    ) {
        let _rig = Rig::take();
        let steps: Vec<_> = steps.iter().map(Vec::as_slice).collect();
        let run = |backend: &dyn Backend| cases::delta_rule(backend, heads, &steps).unwrap();
        let expected = run(&Portable::new(Device::Cpu, Dtype::F32));
        for isa in Isa::available() {
            let error = difference(&run(&Cpu::new(isa, Dtype::F32)), &expected);
            prop_assert!(error < 1e-4, "{isa}: {error}");
        }
    }

    #[test]
    fn cpu_attention_matches_for_ragged_shapes(
        dtype in dtypes(),
        heads in heads(1..70_usize),
        has_sinks: bool,
        steps in steps(),
    ) {
        let _rig = Rig::take();
        let portable = Portable::new(Device::Cpu, dtype);
        let expected = attention(&portable, heads, has_sinks, &steps);
        for isa in Isa::available() {
            let error = difference(&attention(&Cpu::new(isa, dtype), heads, has_sinks, &steps), &expected);
            prop_assert!(error <= tolerance(portable.layout().weights), "{isa}: {error}");
        }
    }
}

#[test]
fn portable_attention_joins_several_blocks_of_keys() {
    let _rig = Rig::take();
    for window in [None, Some(1500)] {
        let heads = Heads {
            window,
            ..Heads::new(4, 2, 16)
        };
        let steps = [vec![1000], vec![1100, 3], vec![1, 1]];
        let expected = attention(&Cpu::new(Isa::best(), Dtype::F32), heads, true, &steps);
        let got = attention(&Portable::new(Device::Cpu, Dtype::F32), heads, true, &steps);
        assert!(difference(&got, &expected) < 1e-4);
    }
}

#[test]
fn a_packed_matrix_of_several_tiles_and_pieces_is_joined_in_order() {
    let _rig = Rig::take();
    let scheme = Some(QuantScheme {
        bits: Bits::Four,
        group: 64,
    });
    let matmuls = |backend: &dyn Backend| cases::matmuls(backend, [3, 9000, 1000], scheme).unwrap();
    let portable = matmuls(&Portable::new(Device::Cpu, Dtype::F32));
    let cpu = matmuls(&Cpu::new(Isa::best(), Dtype::F32));
    assert!(difference(&portable, &cpu) < 1e-4);
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    None,
    LeavesDecodesUnwritten,
    ForgetsEarlierPages,
    Throws,
    SwapsCodes,
    IgnoresTheWindow,
    IgnoresTheDecay,
}

struct Faulty {
    cpu: Cpu,
    fault: Fault,
}

impl Backend for Faulty {
    fn kind(&self) -> BackendKind {
        self.cpu.kind()
    }

    fn name(&self) -> String {
        "faulty".to_owned()
    }

    fn layout(&self) -> Layout {
        self.cpu.layout()
    }

    fn matrix(&self, mut weight: HostMatrix) -> Result<Box<dyn Matrix>> {
        if let (Fault::SwapsCodes, HostMatrix::Quantized(packed)) = (self.fault, &mut weight) {
            for byte in &mut packed.codes {
                *byte = byte.rotate_left(4);
            }
        }
        self.cpu.matrix(weight)
    }

    fn expert_matrices(&self) -> Box<dyn ExpertMatrices> {
        self.cpu.expert_matrices()
    }

    fn delta_rule(&self, input: &DeltaInput, batch: &Batch) -> Result<Tensor> {
        let slower = input.a_log - 20;
        let a_log = if self.fault == Fault::IgnoresTheDecay {
            &slower
        } else {
            input.a_log
        };
        self.cpu.delta_rule(&DeltaInput { a_log, ..*input }, batch)
    }

    fn attend(&self, input: &AttentionInput, batch: &Batch, out: &Tensor) -> Result<()> {
        let decoding = batch.tokens() == batch.spans.len();
        match self.fault {
            Fault::LeavesDecodesUnwritten if decoding => {
                return self.cpu.attend(input, batch, &out.copy());
            }
            Fault::ForgetsEarlierPages if batch.spans[0].start >= 256 => {
                _ = input.cache.get(batch.spans[0].pages[0].0.into()).zero_()
            }
            Fault::Throws => return Err(Error::Torch("no kernel image".to_owned())),
            Fault::IgnoresTheWindow => {
                let heads = Heads {
                    window: None,
                    ..input.heads
                };
                return self
                    .cpu
                    .attend(&AttentionInput { heads, ..*input }, batch, out);
            }
            _ => {}
        }
        self.cpu.attend(input, batch, out)
    }
}

#[test]
fn a_backend_that_fails_its_self_check_is_replaced() {
    let _rig = Rig::take();
    for fault in [
        Fault::None,
        Fault::LeavesDecodesUnwritten,
        Fault::ForgetsEarlierPages,
        Fault::Throws,
        Fault::SwapsCodes,
        Fault::IgnoresTheWindow,
        Fault::IgnoresTheDecay,
    ] {
        let cpu = Cpu::new(Isa::best(), Dtype::Bf16);
        let fast = Box::new(Faulty { cpu, fault });
        let portable = Portable::new(Device::Cpu, Dtype::Bf16);
        let heads = Heads {
            window: Some(4096),
            ..Heads::new(9, 3, 64)
        };
        let shapes = ModelShapes {
            heads: vec![Heads::new(9, 3, 64), heads],
            delta_heads: Some(DeltaHeads {
                key: 16,
                value: 32,
                key_dim: 128,
                value_dim: 128,
                taps: 4,
                is_tiled: false,
            }),
            has_affine_weights: true,
            block_types: vec![BlockType::Q4K],
        };
        let chosen = self_check::verified(fast, portable, &shapes).unwrap();
        let expected = match fault {
            Fault::None => "faulty",
            _ => "portable",
        };
        assert_eq!(chosen.name(), expected, "{fault:?}");
    }
}
