//! The cases that cover a model's kernels, or all of them.

use plimsoll_model::config::{
    Activation, Bits, BlockType, DeltaHeads, Experts, Heads, Linear, ModelSpec, QuantScheme,
    WHOLE_ROW, distinct,
};
use serde::{Deserialize, Serialize};

use super::{
    ActivateCase, AttentionCase, Case, Columns, DeltaNetCase, DequantizeCase, EmbedCase,
    ExpertsCase, GraphCase, MatmulCase, MatrixShape, NormCase, NormKind, SampleCase, compare,
};
use crate::{
    Encoding, Gpu, KernelGroup, Result,
    ops::{Formula, Matmul},
    routing::RoutingShape,
};

/// One for each way in which the matmul kernel tiles its tokens, and one that takes two blocks of
/// them.
const MATMUL_TOKENS: [usize; 5] = [1, 7, 13, 27, 70];

/// What decides which programs are compiled.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Suite {
    head_kinds: Vec<HeadKind>,
    /// The key sizes of gated delta nets.
    delta_key_dims: Vec<usize>,
    matrices: Vec<MatrixKind>,
    expert_encodings: Vec<Encoding>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct HeadKind {
    dim: usize,
    cache_bits: Option<Bits>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct MatrixKind {
    encoding: Encoding,
    is_aligned: bool,
    is_tall: bool,
}

impl Suite {
    /// Makes a suite that runs every program that serving the model would. The two tests say which
    /// matrices and which experts our kernels read.
    pub fn for_model(
        config: &ModelSpec,
        on_kernels: impl Fn(&Linear) -> bool,
        experts_on_kernels: impl Fn(&Experts) -> bool,
    ) -> Self {
        let linears = config
            .dense_linears()
            .chain(config.tables())
            .chain(config.added_tables());
        let mut matrices = Vec::new();
        for linear in linears.filter(|linear| on_kernels(linear)) {
            for module in &linear.modules {
                let kind = MatrixKind {
                    encoding: Encoding::of(module.encoding, linear.inputs),
                    is_aligned: linear.inputs.is_multiple_of(8),
                    is_tall: linear.outputs() >= Matmul::TALL_ROWS as usize,
                };
                if !matrices.contains(&kind) {
                    matrices.push(kind);
                }
            }
        }
        let head_kinds = config.attentions().map(|attention| HeadKind {
            dim: attention.heads.dim,
            cache_bits: attention.heads.cache_bits,
        });
        let mixtures = config
            .experts()
            .filter(|experts| experts_on_kernels(experts));
        let expert_encodings = mixtures
            .flat_map(|experts| experts.first().linears())
            .map(|linear| Encoding::of(linear.modules[0].encoding, linear.inputs));
        Self {
            head_kinds: distinct(head_kinds),
            delta_key_dims: Vec::from_iter(config.delta_heads().map(|heads| heads.key_dim)),
            matrices,
            expert_encodings: distinct(expert_encodings),
        }
    }

    /// Makes a suite that takes each path through each kernel, in the shapes of common models.
    pub fn general() -> Self {
        let affine = |bits, group| Encoding::Affine(QuantScheme { bits, group });
        let kind = |encoding, is_aligned, is_tall| MatrixKind {
            encoding,
            is_aligned,
            is_tall,
        };
        // Between them, these types take every branch of the decoder of blocks.
        let blocks = |block_type, is_tall| kind(Encoding::Blocks(block_type), true, is_tall);
        let head = |dim, cache_bits| HeadKind { dim, cache_bits };
        let of_floats = [64, 80, 128, 256, 512].map(|dim| head(dim, None));
        let quantized = [head(96, Some(Bits::Eight)), head(128, Some(Bits::Four))];
        Self {
            head_kinds: of_floats.into_iter().chain(quantized).collect(),
            delta_key_dims: vec![128],
            expert_encodings: vec![
                Encoding::Numbers,
                affine(Bits::Four, 64),
                Encoding::Blocks(BlockType::Mxfp4),
            ],
            matrices: vec![
                kind(Encoding::Numbers, true, true),
                kind(Encoding::Numbers, false, false),
                kind(affine(Bits::Four, 32), true, false),
                kind(affine(Bits::Four, 128), true, true),
                kind(affine(Bits::Eight, 64), true, true),
                kind(affine(Bits::Eight, WHOLE_ROW), false, false),
                blocks(BlockType::Q5K, true),
                blocks(BlockType::Q6K, false),
                blocks(BlockType::Iq4Xs, false),
                blocks(BlockType::Fp8 { block: 128 }, true),
            ],
        }
    }

    /// Each formula of the activation kernel but the identity.
    pub fn formulas() -> Vec<Formula> {
        let activations = [
            Activation::GatedSilu,
            Activation::GatedGeluTanh,
            Activation::ClampedSwiglu {
                alpha: 1.7,
                limit: 3.0,
            },
            Activation::Gelu,
            Activation::GeluTanh,
            Activation::QuickGelu,
        ];
        let formulas = activations.into_iter().map(Formula::from);
        formulas.chain([Formula::soft_cap(2.0)]).collect()
    }

    /// Returns the largest difference from the CPU.
    pub fn check(&self, gpu: &dyn Gpu, group: KernelGroup) -> Result<f32> {
        let mut worst = 0_f32;
        for case in self.cases(group) {
            worst = worst.max(compare(gpu, &*case)?);
        }
        Ok(worst)
    }

    pub fn cases(&self, group: KernelGroup) -> Vec<Box<dyn Case>> {
        let matrices = self.matrices.iter();
        match group {
            KernelGroup::Embed => boxed(matrices.map(|kind| EmbedCase {
                table: kind.shape(),
                tokens: 5,
                is_mixed: true,
            })),
            KernelGroup::Norm => boxed(norm_cases()),
            KernelGroup::Activation => boxed(Self::formulas().into_iter().flat_map(activate_cases)),
            KernelGroup::Attention => {
                let mut cases = boxed(self.head_kinds.iter().copied().flat_map(attention_cases));
                cases.extend(boxed(
                    self.delta_key_dims.iter().copied().map(delta_net_case),
                ));
                cases
            }
            KernelGroup::Matmul => boxed(matrices.flat_map(MatrixKind::matmul_cases)),
            KernelGroup::Dequantize => {
                let packed = matrices.filter(|kind| kind.encoding != Encoding::Numbers);
                let mut cases = boxed(packed.map(|kind| DequantizeCase(kind.shape())));
                cases.extend(boxed(activate_cases(Formula::IDENTITY)));
                cases
            }
            KernelGroup::Experts => boxed(
                self.expert_encodings
                    .iter()
                    .copied()
                    .flat_map(experts_cases),
            ),
            KernelGroup::Sample => boxed([SampleCase {
                rows: 14,
                vocabulary: 2500,
                first_kind: 0,
            }]),
            KernelGroup::Graphs => boxed([GraphCase]),
        }
    }
}

fn boxed<C: Case + 'static>(cases: impl IntoIterator<Item = C>) -> Vec<Box<dyn Case>> {
    cases
        .into_iter()
        .map(|case| Box::new(case) as Box<dyn Case>)
        .collect()
}

impl MatrixKind {
    /// The matrix's rows fill no whole tile, and its columns reach every warp of a block.
    fn shape(&self) -> MatrixShape {
        MatrixShape {
            encoding: self.encoding,
            rows: 41,
            columns: self.columns(576),
        }
    }

    /// Returns at least `least` columns, where `least` is a multiple of 8. A row of one group
    /// compiles to another program, so a grouped row gets at least two groups.
    fn columns(&self, least: usize) -> usize {
        let columns = match self.encoding {
            Encoding::Affine(QuantScheme { group, .. }) if group < WHOLE_ROW => {
                least.max(group + 8)
            }
            _ => least.next_multiple_of(self.encoding.column_multiple()),
        };
        if self.is_aligned {
            columns
        } else {
            columns + 5
        }
    }

    fn matmul_cases(&self) -> Vec<MatmulCase> {
        let case = |matrix, tokens| MatmulCase {
            matrix,
            tokens,
            has_bias: tokens > 10,
        };
        let mut cases = MATMUL_TOKENS
            .map(|tokens| case(self.shape(), tokens))
            .to_vec();
        if self.is_tall {
            let columns = self.columns(72);
            let matrix = MatrixShape {
                rows: Matmul::TALL_ROWS as usize + 5,
                columns,
                ..self.shape()
            };
            cases.extend([17, 33].map(|tokens| case(matrix, tokens)));
        }
        cases
    }
}

fn norm_cases() -> [NormCase; 6] {
    let rms = NormCase {
        rows: 3,
        width: 1152,
        kind: NormKind::Rms,
        adds: true,
        scales_update: false,
        gathers: false,
        columns: Columns::Mixed,
    };
    [
        rms,
        NormCase {
            width: 1027,
            kind: NormKind::Layer,
            gathers: true,
            columns: Columns::Reordered,
            ..rms
        },
        NormCase {
            kind: NormKind::PostLayer,
            columns: Columns::Reordered,
            ..rms
        },
        NormCase {
            width: 42,
            adds: false,
            columns: Columns::Plain,
            ..rms
        },
        NormCase {
            kind: NormKind::Identity,
            scales_update: true,
            ..rms
        },
        NormCase {
            kind: NormKind::None,
            scales_update: true,
            ..rms
        },
    ]
}

fn activate_cases(formula: Formula) -> [ActivateCase; 2] {
    [(320, Columns::Mixed), (301, Columns::Reordered)].map(|(width, columns)| ActivateCase {
        rows: 2,
        width,
        formula,
        has_multipliers: columns == Columns::Reordered,
        columns,
    })
}

fn attention_cases(HeadKind { dim, cache_bits }: HeadKind) -> [AttentionCase; 3] {
    let heads = |query, kv| Heads {
        cache_bits,
        ..Heads::new(query, kv, dim)
    };
    let plain = AttentionCase {
        heads: heads(6, 2),
        // Prompts, a decode that is split, a decode that opens a page, a mixed batch, and a chunk
        // that is split.
        steps: vec![vec![95, 3], vec![1, 1], vec![1, 1], vec![1, 20], vec![3]],
        split_capacity: 8,
        pairs: dim / 2,
        has_head_norms: false,
        has_sinks: false,
        columns: Columns::Mixed,
    };
    let with_every_setting = AttentionCase {
        heads: Heads {
            window: Some(70),
            soft_cap: Some(2.0),
            has_gates: true,
            ..heads(1, 1)
        },
        pairs: dim / 8,
        has_head_norms: true,
        has_sinks: true,
        columns: Columns::Reordered,
        ..plain.clone()
    };
    let of_encoder = AttentionCase {
        heads: Heads {
            is_bidirectional: true,
            ..heads(1, 1)
        },
        steps: vec![vec![37, 3]],
        pairs: 0,
        ..plain.clone()
    };
    [plain, with_every_setting, of_encoder]
}

fn delta_net_case(key_dim: usize) -> DeltaNetCase {
    DeltaNetCase {
        heads: DeltaHeads {
            key: 2,
            value: 4,
            key_dim,
            value_dim: 32,
            taps: 4,
            is_tiled: false,
        },
        // Prompts of both forms, decodes, and each form after the other.
        steps: vec![vec![37, 2], vec![1, 1], vec![4, 19], vec![5, 1]],
        columns: Columns::Mixed,
    }
}

/// One for each size of tile: these tokens give an expert 2, 12, 24 and 40 rows on average.
fn experts_cases(encoding: Encoding) -> [ExpertsCase; 4] {
    // A row of one group compiles to another program.
    let width = match encoding {
        Encoding::Affine(QuantScheme { group, .. }) if group < WHOLE_ROW => group + 64,
        _ => 96_usize.next_multiple_of(encoding.column_multiple()),
    };
    [5, 30, 60, 100].map(|tokens| ExpertsCase {
        routing: RoutingShape {
            tokens,
            top_k: 2,
            experts: 5,
        },
        encoding,
        hidden: width,
        inner: width,
        columns: if tokens < 50 {
            Columns::Mixed
        } else {
            Columns::Reordered
        },
        is_lopsided: tokens == 60,
        has_every_setting: tokens % 20 != 0,
    })
}
