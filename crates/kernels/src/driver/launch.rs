//! Launching kernels and graphs on a physical GPU.

use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::{CString, c_void},
    path::Path,
    ptr,
};

use super::{
    Context, Driver, Nvrtc,
    api::{Api, DEFAULT_STREAM, Handle, KernelNodeParams},
    transfer::PinnedTransfer,
};
use crate::{
    Capability, Error, Gpu, Graph, Kernel, KernelVariant, Memory, NumberType, Program, Result,
    Transfer,
};

/// A physical GPU, for use on the thread that created this value. Kernels are compiled, or read
/// from the cache, when they are first used.
pub struct CudaGpu {
    api: &'static Api,
    context: Context,
    nvrtc: Nvrtc,
    variant: KernelVariant,
    capability: Capability,
    functions: RefCell<HashMap<Program, Handle>>,
}

impl CudaGpu {
    /// `libtorch` is the folder of libtorch's libraries, near which NVRTC lies.
    pub fn new(driver: Driver, variant: KernelVariant, libtorch: &Path) -> Result<Self> {
        Ok(Self {
            api: driver.api,
            context: driver.primary_context()?,
            nvrtc: Nvrtc::open(libtorch)?,
            variant,
            capability: driver.card()?.capability,
            functions: RefCell::default(),
        })
    }

    fn function(&self, program: &Program) -> Result<Handle> {
        if let Some(&function) = self.functions.borrow().get(program) {
            return Ok(function);
        }
        let cubin = self
            .nvrtc
            .cached_cubin(program, self.variant, self.capability)?;
        let name = CString::new(program.name).map_err(|error| Error::Failed(error.to_string()))?;
        let mut module = ptr::null_mut();
        let mut function = ptr::null_mut();
        // SAFETY: the image is a whole cubin, and its module is never unloaded.
        unsafe {
            self.api.cuModuleLoadData(&mut module, cubin.as_ptr())?;
            self.api
                .cuModuleGetFunction(&mut function, module, name.as_ptr())?;
        }
        self.functions
            .borrow_mut()
            .insert(program.clone(), function);
        Ok(function)
    }

    /// Adds the kernels to a graph, each after the one before, and instantiates it.
    unsafe fn instantiate(&self, graph: Handle, kernels: &[Box<dyn Kernel>]) -> Result<Handle> {
        let mut previous: Option<Handle> = None;
        for kernel in kernels {
            let program = kernel.program();
            let params = params_of(&**kernel);
            let description = KernelNodeParams {
                function: self.function(&program)?,
                grid: kernel.grid(),
                block: [program.threads, 1, 1],
                shared_bytes: 0,
                params: params.as_ptr(),
                extra: ptr::null(),
                kernel: ptr::null_mut(),
                context: ptr::null_mut(),
            };
            let dependencies = previous.as_ref().map_or(ptr::null(), ptr::from_ref);
            let mut node = ptr::null_mut();
            // SAFETY: the graph is the caller's, and the driver copies the parameters during the
            // call.
            unsafe {
                self.api.cuGraphAddKernelNode_v2(
                    &mut node,
                    graph,
                    dependencies,
                    previous.iter().len(),
                    &description,
                )?
            };
            previous = Some(node);
        }
        let mut executable = ptr::null_mut();
        // SAFETY: the graph is the caller's.
        unsafe {
            self.api
                .cuGraphInstantiateWithFlags(&mut executable, graph, 0)?
        };
        Ok(executable)
    }
}

/// Every kernel takes one struct by value.
fn params_of(kernel: &dyn Kernel) -> [*const c_void; 1] {
    [ptr::from_ref(kernel).cast()]
}

impl Gpu for CudaGpu {
    fn numbers(&self) -> NumberType {
        self.variant.numbers
    }

    unsafe fn launch(&self, kernel: &dyn Kernel) -> Result<()> {
        self.context.enter()?;
        let program = kernel.program();
        let function = self.function(&program)?;
        let [x, y, z] = kernel.grid();
        let params = params_of(kernel);
        // SAFETY: the struct has the size of the kernel's parameter, and the caller vouches for its
        // pointers.
        unsafe {
            self.api.cuLaunchKernel(
                function,
                x,
                y,
                z,
                program.threads,
                1,
                1,
                0,
                DEFAULT_STREAM,
                params.as_ptr(),
                ptr::null(),
            )
        }
    }

    fn graph(&self, kernels: Vec<Box<dyn Kernel>>) -> Result<Box<dyn Graph>> {
        self.context.enter()?;
        let mut graph = ptr::null_mut();
        // SAFETY: an executable graph does not need the graph that it was made from.
        unsafe {
            self.api.cuGraphCreate(&mut graph, 0)?;
            let made = self
                .instantiate(graph, &kernels)
                .map(|executable| CudaGraph {
                    api: self.api,
                    context: self.context,
                    executable,
                });
            self.api.cuGraphDestroy(graph)?;
            Ok(Box::new(made?))
        }
    }

    fn transfer(&self) -> Result<Box<dyn Transfer>> {
        Ok(Box::new(PinnedTransfer::new(self.context)?))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.context.enter()?;
        let mut address = 0;
        // SAFETY: the call writes only to its first argument.
        unsafe { self.api.cuMemAlloc_v2(&mut address, bytes.max(1))? };
        Ok(Box::new(CudaMemory {
            api: self.api,
            address,
        }))
    }
}

struct CudaGraph {
    api: &'static Api,
    context: Context,
    executable: Handle,
}

impl Graph for CudaGraph {
    unsafe fn launch(&self) -> Result<()> {
        self.context.enter()?;
        // SAFETY: as the caller promises.
        unsafe { self.api.cuGraphLaunch(self.executable, DEFAULT_STREAM) }
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the driver lets a launch that is under way finish. The call fails only on a GPU
        // that has failed already.
        let _ = unsafe { self.api.cuGraphExecDestroy(self.executable) };
    }
}

struct CudaMemory {
    api: &'static Api,
    address: u64,
}

impl Memory for CudaMemory {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours. The call fails only on a GPU that has failed already.
        let _ = unsafe { self.api.cuMemFree_v2(self.address) };
    }
}
