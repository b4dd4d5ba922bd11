//! The buffers that a step's kernels write into. [`Buffers`] says what each is for.

use plimsoll_kernels::Ptr;
use plimsoll_plan::Buffers;
use plimsoll_units::Bytes;
use tch::{Kind, Tensor};

use super::address_of;
use crate::{Error, Result, backend::Layout};

pub struct Workspace {
    pub residual: Buffer,
    pub input: Buffer,
    pub arranged: Buffer,
    pub output: Buffer,
    pub attended: Buffer,
    pub partials: Buffer,
    pub log_sums: Buffer,
    pub unpacked: Buffer,
    pub router_logits: Buffer,
    pub routing: Buffer,
    pub routed_input: Buffer,
    pub routed_output: Buffer,
    pub per_layer_inputs: Buffer,
    pub packet: Buffer,
    pub results: Buffer,
    pub slab_table: Buffer,
    /// What that table holds.
    slab_addresses: Vec<i64>,
}

impl Workspace {
    pub fn allocate(sizes: &Buffers, layout: Layout) -> Result<Self> {
        let buffer = |name, bytes: Bytes, kind: Kind| {
            let length = bytes.0 / kind.elt_size_in_bytes() as u64;
            Result::Ok(Buffer {
                name,
                tensor: Tensor::f_empty([length as i64], (kind, layout.device))?,
                bytes,
            })
        };
        let numbers = layout.activations;
        Ok(Self {
            residual: buffer("residual", sizes.residual, Kind::Float)?,
            input: buffer("input", sizes.input, numbers)?,
            arranged: buffer("arranged", sizes.arranged, numbers)?,
            output: buffer("output", sizes.output, numbers)?,
            attended: buffer("attended", sizes.attended, numbers)?,
            partials: buffer("partials", sizes.partials, Kind::Float)?,
            log_sums: buffer("log_sums", sizes.log_sums, Kind::Float)?,
            unpacked: buffer("unpacked", sizes.unpacked, numbers)?,
            router_logits: buffer("router_logits", sizes.router_logits, numbers)?,
            routing: buffer("routing", sizes.routing, Kind::Int)?,
            routed_input: buffer("routed_input", sizes.routed_input, numbers)?,
            routed_output: buffer("routed_output", sizes.routed_output, numbers)?,
            per_layer_inputs: buffer("per_layer_inputs", sizes.per_layer_inputs, Kind::Float)?,
            packet: buffer("packet", sizes.packet, Kind::Int)?,
            results: buffer("results", sizes.results, Kind::Int)?,
            slab_table: buffer("slab_table", sizes.slab_table, Kind::Int64)?,
            slab_addresses: Vec::new(),
        })
    }

    pub fn update_slab_table(&mut self, addresses: &[i64]) -> Result<()> {
        if addresses != self.slab_addresses {
            let mut table = self.slab_table.matrix(1, addresses.len())?;
            table.f_copy_(&Tensor::f_from_slice(addresses)?)?;
            self.slab_addresses = addresses.to_vec();
        }
        Ok(())
    }
}

/// One buffer of the workspace. Each accessor takes the extent that the caller wants, and fails if
/// the buffer is smaller.
pub struct Buffer {
    name: &'static str,
    tensor: Tensor,
    bytes: Bytes,
}

impl Buffer {
    /// How many elements of this type the buffer holds.
    pub fn capacity<T>(&self) -> usize {
        self.bytes.0 as usize / size_of::<T>()
    }

    pub fn array<T>(&self, length: usize) -> Result<Ptr<T>> {
        self.check(length <= self.capacity::<T>())?;
        Ok(address_of(&self.tensor))
    }

    /// Views the start of the buffer as a `[rows, columns]` tensor.
    pub fn matrix(&self, rows: usize, columns: usize) -> Result<Tensor> {
        self.check(rows * columns <= self.tensor.numel())?;
        let shape = [rows as i64, columns as i64];
        let strides = [columns as i64, 1];
        Ok(self.tensor.f_as_strided(shape, strides, 0)?)
    }

    /// Copies a matrix to the start of the buffer, unless it is there already or has no rows.
    pub fn fill(&self, source: &Tensor) -> Result<()> {
        let (rows, columns) = source.size2()?;
        if rows > 0 && source.data_ptr() != self.tensor.data_ptr() {
            self.matrix(rows as usize, columns as usize)?
                .f_copy_(source)?;
        }
        Ok(())
    }

    fn check(&self, fits: bool) -> Result<()> {
        if fits {
            return Ok(());
        }
        Err(Error::Torch(format!(
            "a step needs more than the {} of the buffer `{}`",
            self.bytes, self.name
        )))
    }
}
