//! What weights take: at rest, while they are loaded, and in a matmul.

use plimsoll_kernels::routing::Expert;
use plimsoll_kernels::sizes::{
    CPU_ROUNDED_BYTES, CPU_STRETCH_COLUMNS, KERNEL_TILE_COLUMNS, KERNEL_TILE_ROWS, ROTATED_COLUMNS,
    unpacked_block_rows,
};
use plimsoll_model::{
    ResolvedModel,
    config::{
        BlockScheme, Encoding, Experts, Linear, Mlp, Module, Pooler, QuantScheme, Stored, Values,
        Vector, Vision,
    },
    format::{ColumnTransform, Format},
};
use plimsoll_units::Bytes;

use crate::{
    BackendKind, F32, MatrixKernel, MatrixUse, Placement, StageDevice, Target, experts_kernel,
    matrix_kernel,
};

/// Floats are read from a checkpoint about this many at a time.
pub const PIECE_WEIGHTS: usize = 1 << 20;

/// What a model's weights take on one device, in the layout of that device's kernels.
#[derive(Clone, Copy)]
pub(crate) struct WeightSizes<'a> {
    pub model: &'a ResolvedModel,
    /// This is the device's own target.
    pub target: &'a Target,
    pub device: StageDevice,
}

impl<'a> WeightSizes<'a> {
    /// The weights that a placement puts on the device.
    pub fn held(self, placement: &Placement) -> Bytes {
        let of_experts = self
            .routed_experts(placement)
            .map(|(experts, count)| self.of_experts(experts, count) + self.of_index(experts));
        self.dense_parts(placement) + of_experts.sum() + self.beside_layers(placement)
    }

    /// The part of those weights that belongs to no layer.
    pub fn beside_layers(self, placement: &Placement) -> Bytes {
        let model = self.model;
        let mut parts = Vec::new();
        if self.device == placement.embedding_device(model) {
            let tables = [&model.embed_tokens]
                .into_iter()
                .chain(model.added_tables());
            parts.extend(tables.map(|table| self.matrix(table, MatrixUse::Lookup)));
            if let Some(embeddings) = &model.per_layer_embeddings {
                parts.push(self.matrix(&embeddings.projection, MatrixUse::Matmul));
                parts.push(self.vectors(embeddings.norm.vectors()));
            }
        }
        if self.device == StageDevice::MAIN {
            parts.push(self.vectors(model.norm.vectors()));
            if !self.target.on_gpu() {
                parts.push(per_layer_table(model, self.target));
            }
            if !model.tied_embeddings {
                parts.push(self.matrix(&model.lm_head, MatrixUse::Matmul));
            }
            let of_pooler = model.pooler.iter().flat_map(Pooler::linears);
            let of_vision = model.vision.iter().flat_map(Vision::linears);
            let on_backend = |linear| self.for_kernel(linear, MatrixKernel::Backend);
            parts.extend(of_pooler.chain(of_vision).map(on_backend));
            if let Some(vision) = &model.vision {
                parts.push(self.vectors(vision.vectors()));
                parts.push(F32 * vision.tower.rows() * vision.tower.width());
            }
        }
        parts.into_iter().sum()
    }

    /// The part of the device's weights that decoding one token reads, if all experts are as likely
    /// as each other.
    pub fn read_per_token(self, placement: &Placement) -> Bytes {
        let of_experts = self.routed_experts(placement).map(|(experts, count)| {
            self.of_experts(experts, count) * experts.router.top_k / experts.routed.len()
        });
        let of_layers = self.dense_parts(placement) + of_experts.sum();
        match self.model.output_matrix() {
            Some(head) if self.device == StageDevice::MAIN => {
                of_layers + self.matrix(head, MatrixUse::Matmul)
            }
            _ => of_layers,
        }
    }

    /// All that the device has of the layers, but for their routed experts.
    fn dense_parts(self, placement: &Placement) -> Bytes {
        let mut parts = Vec::new();
        for (index, layer) in self.model.layers.iter().enumerate() {
            let mlp = self.matrices(layer.mlp().into_iter().flat_map(Mlp::linears).collect());
            if placement.layer_device(index) == self.device {
                let all = self.matrices(layer.dense_linears()) + self.vectors(layer.vectors());
                parts.push(all.saturating_sub(mlp));
            }
            if placement.mlp_device(index) == self.device {
                parts.push(mlp);
            }
        }
        parts.into_iter().sum()
    }

    /// Each mixture of which the device has any routed experts, with their number.
    fn routed_experts(self, placement: &Placement) -> impl Iterator<Item = (&'a Experts, usize)> {
        let layers = self.model.layers.iter().enumerate();
        layers.filter_map(move |(index, layer)| {
            let on_host = placement.experts_on_host(index);
            let count = match self.device {
                StageDevice::Host => on_host,
                own if own == placement.layer_device(index) => layer.num_experts() - on_host,
                StageDevice::Own(_) => 0,
            };
            layer.experts().filter(|_| count > 0).zip(Some(count))
        })
    }

    /// Any of a layer's experts may be the ones that are here, so each counts as the largest.
    pub fn of_experts(self, experts: &Experts, count: usize) -> Bytes {
        let kernel = experts_kernel(experts, self.target);
        let size = |expert: &Mlp| -> Bytes {
            let linears = expert.linears().into_iter();
            linears.map(|linear| self.for_kernel(linear, kernel)).sum()
        };
        let sizes = experts.routed.iter().map(size);
        if count == experts.routed.len() {
            sizes.sum()
        } else {
            sizes.max().unwrap_or_default() * count
        }
    }

    /// The CUDA kernels find each projection of an expert through a table.
    fn of_index(self, experts: &Experts) -> Bytes {
        match experts_kernel(experts, self.target) {
            MatrixKernel::Cuda => Bytes(size_of::<Expert>() as u64) * 2 * experts.routed.len(),
            MatrixKernel::Backend => Bytes(0),
        }
    }

    fn for_kernel(self, linear: &Linear, kernel: MatrixKernel) -> Bytes {
        at_rest(linear, self.model.format, self.target, kernel)
    }

    fn matrix(self, linear: &Linear, usage: MatrixUse) -> Bytes {
        self.for_kernel(linear, matrix_kernel(linear, usage, self.target))
    }

    fn matrices(self, linears: Vec<&Linear>) -> Bytes {
        let linears = linears.into_iter();
        linears
            .map(|linear| self.matrix(linear, MatrixUse::Matmul))
            .sum()
    }

    fn vectors<'v>(self, vectors: impl IntoIterator<Item = &'v Vector>) -> Bytes {
        let numbers: usize = vectors.into_iter().map(Vector::length).sum();
        self.target.dtype.size() * numbers
    }
}

/// The table of per-layer embeddings, which is in host memory whatever the device.
pub fn per_layer_table(model: &ResolvedModel, target: &Target) -> Bytes {
    let tables = model
        .per_layer_embeddings
        .iter()
        .map(|embeddings| &embeddings.table);
    let size = |table| at_rest(table, model.format, target, MatrixKernel::Backend);
    tables.map(size).sum()
}

/// What a matrix takes in the layout of its kernel, with its bias and its transform of columns.
pub(crate) fn at_rest(
    linear: &Linear,
    format: Format,
    target: &Target,
    kernel: MatrixKernel,
) -> Bytes {
    let dtype = target.dtype;
    let module_size = |module: &Module| match (module.encoding, kernel) {
        (Encoding::Affine(scheme), MatrixKernel::Cuda) => {
            in_panels(scheme, module.outputs, linear.inputs)
        }
        (encoding @ Encoding::Blocks(_), _) => {
            encoding.row_size(linear.inputs, dtype)
                * module.outputs.next_multiple_of(KERNEL_TILE_ROWS)
        }
        (encoding, _) => encoding.row_size(linear.inputs, dtype) * module.outputs,
    };
    let modules: Bytes = linear.modules.iter().map(module_size).sum();

    // An order of columns belongs to one module, and their factors to the whole matrix.
    let packed_modules = schemes(linear).count();
    let column_vectors = match format.column_transform() {
        ColumnTransform::None => 0,
        ColumnTransform::Mix => packed_modules.min(1),
        ColumnTransform::Reorder => packed_modules,
    };
    // Only the portable backend rotates with a matrix.
    let is_portable = kernel == MatrixKernel::Backend && target.backend != BackendKind::Cpu;
    let rotation = if is_portable && is_rotated(linear, format) {
        dtype.size() * ROTATED_COLUMNS.pow(2)
    } else {
        Bytes(0)
    };
    let bias = if linear.bias {
        dtype.size() * linear.outputs()
    } else {
        Bytes(0)
    };
    modules + F32 * linear.inputs * column_vectors + rotation + bias + of_adapters(linear, target)
}

/// The two matrices of each LoRA adapter. The CPU pads them to whole panels, and to pages of memory.
fn of_adapters(linear: &Linear, target: &Target) -> Bytes {
    let (panel, page) = match target.backend {
        BackendKind::Cpu => (KERNEL_TILE_ROWS, 4096),
        BackendKind::Cuda | BackendKind::Portable => (1, 512),
    };
    let matrix = |rows: usize, columns: usize| {
        let numbers = target.dtype.size() * rows.next_multiple_of(panel) * columns;
        Bytes(numbers.0.next_multiple_of(page))
    };
    let mut total = Bytes(0);
    for module in &linear.modules {
        for &rank in &module.lora_ranks {
            total = total + matrix(rank, linear.inputs) + matrix(module.outputs, rank);
        }
    }
    total
}

/// The CUDA kernels pad a packed matrix to whole panels.
fn in_panels(scheme: QuantScheme, rows: usize, columns: usize) -> Bytes {
    let padded_columns = columns.next_multiple_of(KERNEL_TILE_COLUMNS);
    let groups = if scheme.groups(columns) == 1 {
        1
    } else {
        scheme.groups(padded_columns)
    };
    let codes = Bytes((padded_columns * scheme.bits as usize / 8) as u64);
    let row = codes + QuantScheme::ZERO_AND_SCALE * groups;
    row * rows.next_multiple_of(KERNEL_TILE_ROWS)
}

fn is_rotated(linear: &Linear, format: Format) -> bool {
    format.column_transform() == ColumnTransform::Mix
        && linear.is_packed()
        && linear.inputs.is_multiple_of(ROTATED_COLUMNS)
}

fn schemes(linear: &Linear) -> impl Iterator<Item = QuantScheme> {
    linear
        .modules
        .iter()
        .filter_map(|module| module.encoding.scheme())
}

/// What loading takes on the target's device beyond the finished weights.
pub fn staging(model: &ResolvedModel, target: &Target) -> Bytes {
    if target.on_gpu() {
        // Weights get their final layout on the host, and are copied straight into place.
        return Bytes(0);
    }
    // A piece of floats is read, made a tensor, converted and reordered. A checkpoint's affine
    // weights go through the same, whole. Blocks are read straight into place.
    let copies_of_codes = if model.format.is_stored_packed() {
        3
    } else {
        1
    };
    let staging_of = |linear: &Linear| {
        let codes = if schemes(linear).next().is_some() {
            at_rest(linear, model.format, target, MatrixKernel::Backend)
        } else {
            Bytes(0)
        };
        let whole = linear.inputs * linear.outputs();
        let piece = if linear.stored == Stored::Transposed {
            whole
        } else {
            whole.min(PIECE_WEIGHTS.max(16 * linear.inputs))
        };
        F32 * 4 * piece + codes * copies_of_codes
    };
    model.linears().map(staging_of).max().unwrap_or_default()
}

/// What a matmul on a backend takes beyond its input and its output.
pub fn matmul_scratch(
    linear: &Linear,
    model: &ResolvedModel,
    target: &Target,
    tokens: usize,
) -> Bytes {
    let number = target.activation_size();
    let cublas = target.cublas_workspace();
    let module_scratch = |module: &Module| match module.encoding {
        Encoding::Floats => cublas,
        _ if target.backend == BackendKind::Cpu => {
            Bytes(CPU_ROUNDED_BYTES as u64) * linear.inputs.div_ceil(CPU_STRETCH_COLUMNS) * tokens
        }
        Encoding::Blocks(block_type) => {
            let rows = unpacked_block_rows(linear.inputs).min(linear.outputs());
            decoded_row(block_type.scheme(), linear.inputs, number) * rows + cublas
        }
        Encoding::Affine(scheme) => {
            let rows = unpacked_block_rows(scheme.padded_columns(linear.inputs));
            unpacked_row(scheme, linear.inputs, number) * rows.min(linear.outputs()) + cublas
        }
    };
    let mut scratch = linear
        .modules
        .iter()
        .map(module_scratch)
        .max()
        .unwrap_or_default();
    if !linear.is_packed() {
        return scratch;
    }

    let arranged_input = match model.format.column_transform() {
        ColumnTransform::None => Bytes(0),
        ColumnTransform::Reorder | ColumnTransform::Mix => number * linear.inputs * tokens,
    };
    if is_rotated(linear, model.format) {
        scratch = scratch.max(arranged_input + cublas);
    }
    // A checkpoint's modules may be packed too differently to be stacked. Their results are then
    // joined.
    let may_be_apart = linear.modules.len() > 1 && model.format.is_stored_packed();
    let joined = if may_be_apart {
        number * linear.outputs() * tokens
    } else {
        Bytes(0)
    };
    (scratch + arranged_input).max(joined)
}

/// What looking tokens up in a packed table takes.
pub fn lookup_scratch(table: &Linear, target: &Target, tokens: usize) -> Bytes {
    let number = target.activation_size();
    let scratch = |module: &Module| match module.encoding {
        Encoding::Floats => Bytes(0),
        Encoding::Blocks(block_type) => {
            let packed = module.encoding.row_size(table.inputs, target.dtype);
            (decoded_row(block_type.scheme(), table.inputs, number) + packed) * tokens
        }
        Encoding::Affine(scheme) => {
            let codes = Bytes(scheme.row_bytes(table.inputs) as u64);
            let unpacking = (unpacked_row(scheme, table.inputs, number) + codes) * tokens;
            let rotation = number * 2 * table.inputs * tokens + target.cublas_workspace();
            unpacking.max(rotation)
        }
    };
    table.modules.iter().map(scratch).sum()
}

/// Decoding a row of blocks makes its weights in f32, beside either their indices in a table or
/// their copy in the activations' type. Each group's scale, min and two factors are in f32.
fn decoded_row(scheme: BlockScheme, columns: usize, number: Bytes) -> Bytes {
    let beside = match scheme.values {
        Values::Integers => number,
        Values::Table(_) | Values::Fp8 => F32,
    };
    (F32 + beside) * columns + F32 * 4 * columns.div_ceil(scheme.group)
}

/// Unpacking a row makes its weights in f32 and in the activations' type, and its zeros and scales
/// in f32.
fn unpacked_row(scheme: QuantScheme, columns: usize, number: Bytes) -> Bytes {
    ((F32 + number) * scheme.padded_group() + F32 * 2) * scheme.groups(columns)
}
