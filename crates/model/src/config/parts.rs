//! The norms, matrices and activations that layers are built from, and the tensors of each.

use super::Encoding;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    /// `silu(first half) × second half`
    GatedSilu,
    /// `gelu(first half) × second half`, with [`GeluTanh`](Self::GeluTanh).
    GatedGeluTanh,
    /// `gate × sigmoid(alpha × gate) × (up + 1)`, where gates and ups alternate. A gate is at most
    /// `limit`, and an up is within `±limit`.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
    Gelu,
    /// GELU by its approximation with tanh.
    GeluTanh,
    /// `x × sigmoid(1.702 x)`
    QuickGelu,
}

impl Activation {
    /// Whether two inputs make each result.
    pub fn is_gated(self) -> bool {
        !matches!(self, Self::Gelu | Self::GeluTanh | Self::QuickGelu)
    }

    /// Finds an activation without a gate by its name in `transformers`.
    pub(super) fn named(key: &str, name: &str) -> Result<Self, String> {
        match name {
            "gelu" => Ok(Self::Gelu),
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Self::GeluTanh),
            "quick_gelu" => Ok(Self::QuickGelu),
            _ => Err(format!(
                "`{key}` {name:?} is not supported; only the kinds of GELU are"
            )),
        }
    }
}

/// A small tensor, which is held in f32.
#[derive(Debug, Clone, PartialEq)]
pub struct Vector {
    pub name: String,
    pub shape: Vec<usize>,
}

/// The normalised input is multiplied by `(weight + weight_offset) × multiplier`.
#[derive(Debug, Clone, PartialEq)]
pub struct Norm {
    pub size: usize,
    pub eps: f64,
    /// Without a stored weight, the weight is 1.
    pub weight: Option<Vector>,
    pub weight_offset: f32,
    pub multiplier: f32,
    /// A layer norm has a bias, and subtracts the mean. An RMS norm does neither.
    pub bias: Option<Vector>,
    /// The result is not only the input of a part of a layer, but also the new residual stream.
    pub replaces_stream: bool,
}

/// Modules that share an input, and run as one matmul. A table of embeddings is a `Linear` too.
#[derive(Debug, Clone, PartialEq)]
pub struct Linear {
    pub modules: Vec<Module>,
    pub inputs: usize,
    pub bias: bool,
    pub stored: Stored,
}

/// The shape in which a checkpoint has a weight of floats.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    /// `[outputs, inputs]`
    Rows,
    /// `[inputs, outputs]`
    Transposed,
    /// `[outputs, 3, side, side]`: a convolution over patches that do not overlap.
    Patches(usize),
}

/// One weight matrix of the checkpoint, such as `model.layers.0.self_attn.q_proj`.
#[derive(Debug, Clone, PartialEq)]
pub struct Module {
    pub name: String,
    pub outputs: usize,
    pub rows: Rows,
    pub encoding: Encoding,
    /// The module is small, and its errors cost much, so `--quantize` leaves it as it is.
    pub prefers_floats: bool,
    /// The rank of each LoRA adapter that changes the module.
    pub lora_ranks: Vec<usize>,
}

/// Which rows of the checkpoint's matrix a module takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    All,
    /// The matrix is blocks of this many rows, of which the module takes every other.
    EvenBlocks(usize),
    OddBlocks(usize),
    /// The module takes all but this many first rows.
    After(usize),
}

impl Vector {
    pub(super) fn new(name: String, length: usize) -> Self {
        Self {
            name,
            shape: vec![length],
        }
    }

    pub fn length(&self) -> usize {
        self.shape.iter().product()
    }
}

impl Norm {
    pub(super) fn unweighted(size: usize, eps: f64) -> Self {
        Self {
            size,
            eps,
            weight: None,
            weight_offset: 0.0,
            multiplier: 1.0,
            bias: None,
            replaces_stream: false,
        }
    }

    pub(super) fn rms(module: &str, size: usize, eps: f64) -> Self {
        Self {
            weight: Some(Vector::new(format!("{module}.weight"), size)),
            ..Self::unweighted(size, eps)
        }
    }

    pub(super) fn layer(module: &str, size: usize, eps: f64) -> Self {
        Self {
            bias: Some(Vector::new(format!("{module}.bias"), size)),
            ..Self::rms(module, size, eps)
        }
    }

    pub(super) fn replacing_stream(self) -> Self {
        Self {
            replaces_stream: true,
            ..self
        }
    }

    /// Another RMS norm with this one's epsilon and offset.
    pub(super) fn renamed(&self, module: &str, size: usize) -> Self {
        Self {
            weight_offset: self.weight_offset,
            ..Self::rms(module, size, self.eps)
        }
    }

    pub fn vectors(&self) -> impl Iterator<Item = &Vector> {
        self.weight.iter().chain(&self.bias)
    }
}

impl Module {
    pub(super) fn new(name: String, outputs: usize) -> Self {
        Self {
            name,
            outputs,
            rows: Rows::All,
            encoding: Encoding::Floats,
            prefers_floats: false,
            lora_ranks: Vec::new(),
        }
    }

    /// The rows of the checkpoint's matrix.
    pub fn stored_rows(&self) -> usize {
        match self.rows {
            Rows::All => self.outputs,
            Rows::EvenBlocks(_) | Rows::OddBlocks(_) => 2 * self.outputs,
            Rows::After(skipped) => skipped + self.outputs,
        }
    }

    /// The row of the checkpoint's matrix that gives one of the module's outputs.
    pub fn stored_row(&self, output: usize) -> usize {
        match self.rows {
            Rows::All => output,
            Rows::EvenBlocks(block) => output + output / block * block,
            Rows::OddBlocks(block) => output + output / block * block + block,
            Rows::After(skipped) => skipped + output,
        }
    }
}

impl Linear {
    /// `modules` are (name, outputs), and their names follow `prefix`.
    pub(super) fn new(prefix: &str, modules: &[(&str, usize)], inputs: usize, bias: bool) -> Self {
        let module = |&(name, outputs)| Module::new(format!("{prefix}{name}"), outputs);
        Self {
            modules: modules.iter().map(module).collect(),
            inputs,
            bias,
            stored: Stored::Rows,
        }
    }

    pub(super) fn table(name: &str, rows: usize, columns: usize) -> Self {
        Self::new("", &[(name, rows)], columns, false)
    }

    pub fn outputs(&self) -> usize {
        self.modules.iter().map(|module| module.outputs).sum()
    }

    pub fn parameters(&self) -> usize {
        let per_output = if self.bias {
            self.inputs + 1
        } else {
            self.inputs
        };
        let rows: usize = self.stored_modules().map(Module::stored_rows).sum();
        rows.saturating_mul(per_output)
    }

    /// One module for each of the checkpoint's matrices, since two modules may read the same.
    pub(crate) fn stored_modules(&self) -> impl Iterator<Item = &Module> {
        let is_first = |&(index, module): &(usize, &Module)| {
            let earlier = &self.modules[..index];
            earlier.iter().all(|other| other.name != module.name)
        };
        let modules = self.modules.iter().enumerate();
        modules.filter(is_first).map(|(_, module)| module)
    }

    /// Whether any of its modules is packed.
    pub fn is_packed(&self) -> bool {
        self.modules
            .iter()
            .any(|module| module.encoding.is_packed())
    }

    /// The name and shape of a module's weight, when it is floats.
    pub fn weight(&self, module: &Module) -> (String, Vec<usize>) {
        let shape = match self.stored {
            Stored::Rows => vec![module.stored_rows(), self.inputs],
            Stored::Transposed => vec![self.inputs, module.outputs],
            Stored::Patches(side) => vec![module.outputs, 3, side, side],
        };
        (format!("{}.weight", module.name), shape)
    }
}
