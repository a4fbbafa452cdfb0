//! Matrix products by cuBLASLt. Unlike libtorch's, they allocate nothing and go to any stream, so a
//! graph can hold them.

use std::ffi::{c_int, c_void};

use tch::{Kind, Tensor};

use super::driver::{Context, Handle};
use crate::{Fault, library::library, options::Result};

/// What NVIDIA advises for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

const ALLOC_FAILED: c_int = 3;
const COMPUTE_32F: c_int = 68;
const REAL_32F: c_int = 0;
const REAL_16F: c_int = 2;
const REAL_16BF: c_int = 14;
const TRANSPOSE_A: c_int = 3;
const EPILOGUE: c_int = 7;
const BIAS_POINTER: c_int = 8;
const ADD_BIAS: c_int = 4;
const MAX_WORKSPACE_BYTES: c_int = 1;

#[repr(C)]
#[derive(Default)]
struct Heuristic {
    algorithm: [u64; 8],
    unused: [u64; 4],
}

library! {
    "libcublasLt.so.13", check,
    fn cublasLtCreate(handle: &mut Handle);
    fn cublasLtDestroy(handle: Handle);
    fn cublasLtMatmulDescCreate(product: &mut Handle, compute: c_int, scale: c_int);
    fn cublasLtMatmulDescDestroy(product: Handle);
    fn cublasLtMatmulDescSetAttribute(product: Handle, attribute: c_int, value: *const c_void, size: usize);
    fn cublasLtMatrixLayoutCreate(layout: &mut Handle, kind: c_int, rows: i64, columns: i64, stride: i64);
    fn cublasLtMatrixLayoutDestroy(layout: Handle);
    fn cublasLtMatmulPreferenceCreate(preference: &mut Handle);
    fn cublasLtMatmulPreferenceDestroy(preference: Handle);
    fn cublasLtMatmulPreferenceSetAttribute(preference: Handle, attribute: c_int, value: &usize, size: usize);
    fn cublasLtMatmulAlgoGetHeuristic(handle: Handle, product: Handle, a: Handle, b: Handle, c: Handle, d: Handle, preference: Handle, wanted: c_int, best: &mut Heuristic, found: &mut c_int);
    fn cublasLtMatmul(handle: Handle, product: Handle, alpha: &f32, a: *const c_void, a_layout: Handle, b: *const c_void, b_layout: Handle, beta: &f32, c: *const c_void, c_layout: Handle, d: *mut c_void, d_layout: Handle, algorithm: &Heuristic, workspace: *mut c_void, size: usize, stream: Handle);
}

fn check(function: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        ALLOC_FAILED => Err(Fault::OutOfMemory),
        _ => Err(Fault::Rejected(format!("{function} gave status {status}"))),
    }
}

/// One of the library's objects, with the function that destroys it.
struct Object(Handle, unsafe fn(Handle) -> Result<()>);

impl Object {
    fn new(
        create: impl FnOnce(&mut Handle) -> Result<()>,
        destroy: unsafe fn(Handle) -> Result<()>,
    ) -> Result<Self> {
        let mut handle = 0;
        create(&mut handle).map(|()| Self(handle, destroy))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: it was made by the matching function, and is destroyed only here.
        _ = unsafe { self.1(self.0) };
    }
}

pub struct Cublas {
    context: Context,
    handle: Object,
    preference: Object,
    workspace: Tensor,
}

impl Cublas {
    pub fn new(context: Context, device: tch::Device) -> Result<Self> {
        let workspace = Tensor::f_empty([WORKSPACE_BYTES as i64], (Kind::Uint8, device))?;
        // SAFETY: each is called as its header says.
        context.enter(|| unsafe {
            let handle = Object::new(|new| cublasLtCreate(new), cublasLtDestroy)?;
            let preference = Object::new(
                |new| cublasLtMatmulPreferenceCreate(new),
                cublasLtMatmulPreferenceDestroy,
            )?;
            cublasLtMatmulPreferenceSetAttribute(
                preference.0,
                MAX_WORKSPACE_BYTES,
                &WORKSPACE_BYTES,
                size_of::<usize>(),
            )?;
            Ok(Self { context, handle, preference, workspace })
        })
    }

    /// `y = x · weightᵀ + bias`.
    ///
    /// # Safety
    /// All are contiguous, of one type, on this GPU and of sizes that fit, and each starts where an
    /// allocation does.
    pub unsafe fn multiply(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        y: &Tensor,
        stream: Handle,
    ) -> Result<()> {
        let kind = match x.f_kind()? {
            Kind::Half => REAL_16F,
            Kind::BFloat16 => REAL_16BF,
            _ => REAL_32F,
        };
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe {
            // cuBLAS keeps columns together, so it sees each matrix transposed.
            let layout = |matrix: &Tensor| {
                let (rows, width) = matrix.size2()?;
                Object::new(
                    |new| cublasLtMatrixLayoutCreate(new, kind, width, rows, width),
                    cublasLtMatrixLayoutDestroy,
                )
            };
            let a = layout(weight)?;
            let b = layout(x)?;
            let c = layout(y)?;
            let product = Object::new(
                |new| cublasLtMatmulDescCreate(new, COMPUTE_32F, REAL_32F),
                cublasLtMatmulDescDestroy,
            )?;
            set(&product, TRANSPOSE_A, 1 as c_int)?;
            if let Some(bias) = bias {
                set(&product, EPILOGUE, ADD_BIAS)?;
                set(&product, BIAS_POINTER, bias.data_ptr())?;
            }
            let handle = self.handle.0;
            let mut best = Heuristic::default();
            let mut found = 0;
            cublasLtMatmulAlgoGetHeuristic(
                handle,
                product.0,
                a.0,
                b.0,
                c.0,
                c.0,
                self.preference.0,
                1,
                &mut best,
                &mut found,
            )?;
            if found == 0 {
                return Err(Fault::Rejected("cuBLASLt has no such product on this GPU".into()));
            }
            let workspace = self.workspace.data_ptr();
            let y = y.data_ptr();
            cublasLtMatmul(
                handle,
                product.0,
                &1.0,
                weight.data_ptr(),
                a.0,
                x.data_ptr(),
                b.0,
                &0.0,
                y,
                c.0,
                y,
                c.0,
                &best,
                workspace,
                WORKSPACE_BYTES,
                stream,
            )
        })
    }
}

fn set<T>(product: &Object, attribute: c_int, value: T) -> Result<()> {
    // SAFETY: it copies the value, and refuses one of the wrong size.
    unsafe {
        cublasLtMatmulDescSetAttribute(
            product.0,
            attribute,
            (&raw const value).cast(),
            size_of::<T>(),
        )
    }
}
