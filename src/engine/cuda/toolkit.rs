//! Compiles a model's kernels, and holds each to libtorch's answer before it is used.

use std::{
    cell::RefCell,
    collections::HashSet,
    ffi::CStr,
    fmt::{Debug, Display, Write},
    marker::PhantomData,
    sync::Arc,
};

use berth_core::device::GpuKernels;
use tch::{Kind, Tensor};

use super::{
    emulator::Emulator,
    gpu::Gpu,
    launcher::{Function, Launcher},
};
use crate::{
    Fault,
    options::{Result, TensorOptions},
};

/// Where a tensor starts on its device, or zero for none.
pub type Address = usize;

pub fn address(tensor: &Tensor) -> Address {
    tensor.data_ptr() as Address
}

pub fn optional_address(tensor: Option<&Tensor>) -> Address {
    tensor.map_or(0, address)
}

/// Something that kernels do, compiled for one shape.
pub trait Operation: Sized {
    type Shape: Copy + Debug;

    const NAME: &str;

    fn compile(toolkit: &Toolkit, shape: Self::Shape) -> Result<Self>;

    /// How far it is from libtorch on random values, as [`difference`] measures that.
    fn error(&self, options: TensorOptions) -> Result<f64>;
}

pub struct Source<'a> {
    pub name: &'static CStr,
    pub files: &'a [&'static str],
    pub threads: usize,
    /// How many neighbouring values a thread moves at once.
    pub vector: usize,
    pub constants: &'a [(&'static str, &'a dyn Display)],
}

/// `A` mirrors the `Arguments` of its source.
pub struct Kernel<A> {
    launcher: Arc<dyn Launcher>,
    function: Function,
    pub threads: usize,
    pub vector: usize,
    arguments: PhantomData<A>,
}

impl<A> Kernel<A> {
    /// # Safety
    /// All that it reaches through its arguments is there whenever it runs.
    pub unsafe fn launch(&self, grid: [usize; 3], arguments: &A) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        let grid = grid.map(|count| count as u32);
        // SAFETY: the slice covers the arguments, whose size the source has asserted.
        unsafe {
            let bytes = std::slice::from_raw_parts((&raw const *arguments).cast(), size_of::<A>());
            self.launcher.launch(self.function, grid, self.threads as u32, bytes)
        }
    }
}

pub struct Toolkit {
    pub launcher: Arc<dyn Launcher>,
    pub options: TensorOptions,
    checked: RefCell<HashSet<String>>,
}

impl Toolkit {
    /// `None` if no kernel is to be used.
    pub fn new(setting: Option<GpuKernels>, options: TensorOptions) -> Result<Option<Self>> {
        let launcher: Option<Arc<dyn Launcher>> = match (setting, options.device) {
            // The kernels are not the default until they have run on a GPU.
            (None | Some(GpuKernels::Off | GpuKernels::Auto), _) => None,
            (_, tch::Device::Cuda(index)) => {
                optional("the GPU kernels", Gpu::new(index))?.map(|gpu| Arc::new(gpu) as _)
            }
            _ => Some(Arc::new(Emulator::default())),
        };
        Ok(launcher.map(|launcher| Self::on(launcher, options)))
    }

    pub fn on(launcher: Arc<dyn Launcher>, options: TensorOptions) -> Self {
        Self { launcher, options, checked: RefCell::default() }
    }

    pub fn get<O: Operation>(&self, shape: O::Shape) -> Result<O> {
        let operation = O::compile(self, shape)?;
        if self.checked.borrow_mut().insert(format!("{} {shape:?}", O::NAME)) {
            // A few times what rounding the result alone would give.
            let tolerance = match self.options.kind {
                Kind::BFloat16 => 1.5e-2,
                Kind::Half => 2e-3,
                _ => 1e-4,
            };
            require_close(O::NAME, operation.error(self.options)?, tolerance)?;
        }
        Ok(operation)
    }

    pub fn compile<A>(&self, source: Source<'_>) -> Result<Kernel<A>> {
        let Source { name, files, threads, vector, constants } = source;
        let number = match self.options.kind {
            Kind::BFloat16 => "BF16",
            Kind::Half => "FP16",
            _ => "FP32",
        };
        let size = size_of::<A>();
        let usual: [(_, &dyn Display); 4] =
            [(number, &1), ("THREADS", &threads), ("VECTOR", &vector), ("ARGUMENTS_SIZE", &size)];
        let mut text = format!("// {name:?}\n");
        for (constant, value) in usual.iter().chain(constants) {
            _ = writeln!(text, "#define {constant} {value}");
        }
        text.extend([include_str!("kernels/common.cuh")].iter().chain(files).copied());
        let function = self.launcher.compile(&text, name)?;
        Ok(Kernel {
            launcher: self.launcher.clone(),
            function,
            threads,
            vector,
            arguments: PhantomData,
        })
    }

    /// The most values, in up to 16 bytes, that divide each of these widths.
    pub fn vector(&self, widths: impl IntoIterator<Item = usize>) -> usize {
        let most = 16 / self.options.kind.elt_size_in_bytes();
        1 << widths.into_iter().fold(most, |all, width| all | width).trailing_zeros()
    }
}

/// A part that cannot be used is left out, with a warning.
pub fn optional<T>(part: &str, outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(made) => Ok(Some(made)),
        Err(Fault::OutOfMemory) => Err(Fault::OutOfMemory),
        Err(fault) => {
            tracing::warn!("serving without {part}: {fault}");
            Ok(None)
        }
    }
}

pub fn require_close(name: &str, error: f64, tolerance: f64) -> Result<()> {
    if error <= tolerance {
        return Ok(());
    }
    Err(Fault::Rejected(format!("{name} differs from libtorch by {error:.1e}")))
}

/// The largest difference, as a share of the largest value that is wanted. A NaN is infinitely far.
pub fn difference(actual: &Tensor, wanted: &Tensor) -> Result<f64> {
    let largest = |values: &Tensor| values.f_abs()?.f_max()?.f_double_value(&[]);
    let actual = actual.f_to_kind(Kind::Float)?.f_reshape(wanted.size())?;
    let share = largest(&actual.f_sub(wanted)?)? / largest(wanted)?;
    Ok(if share.is_nan() { f64::INFINITY } else { share })
}

/// Random values in the model's type, and the same in FP32.
pub fn random(shape: &[usize], options: TensorOptions) -> Result<(Tensor, Tensor)> {
    let shape = Vec::from_iter(shape.iter().map(|&size| size as i64));
    let values = Tensor::f_randn(shape, (options.kind, options.device))?;
    let exact = values.f_to_device_(options.device, Kind::Float, false, true)?;
    Ok((values, exact))
}
