//! Copies between host tensors and libtorch's, and views of libtorch's as slices.

use std::ptr::NonNull;

use berth_core::{
    device::Device,
    tensor::{Datatype, HostTensor},
};
use tch::{Device::Cpu, Kind, Tensor};

use crate::{Fault, meter, shim, shim_gpu};

/// `c10::ScalarType`. tch's own `Kind` lacks the wider unsigned types.
fn scalar_type(datatype: Datatype) -> i32 {
    match datatype {
        Datatype::Uint8 => 0,
        Datatype::Int8 => 1,
        Datatype::Int16 => 2,
        Datatype::Int32 => 3,
        Datatype::Int64 => 4,
        Datatype::Fp16 => 5,
        Datatype::Fp32 => 6,
        Datatype::Fp64 => 7,
        Datatype::Bool => 11,
        Datatype::Bf16 => 15,
        Datatype::Uint16 => 27,
        Datatype::Uint32 => 28,
        Datatype::Uint64 => 29,
    }
}

pub fn datatype_of(code: i64) -> Option<Datatype> {
    Datatype::ALL.into_iter().find(|&datatype| i64::from(scalar_type(datatype)) == code)
}

pub fn shape_of(tensor: &Tensor) -> Vec<usize> {
    tensor.size().into_iter().map(|size| size as usize).collect()
}

/// Joins `parts` along axis 0 in new memory, so that a model may change its input in place.
pub fn to_torch(parts: &[&HostTensor]) -> Result<Tensor, Fault> {
    join(parts, false)
}

/// As [`to_torch`], on a device.
pub fn send(parts: &[&HostTensor], device: Device) -> Result<Tensor, Fault> {
    let Some(gpu) = device.gpu() else { return to_torch(parts) };
    shim_gpu::upload_beside(&join(parts, true)?, gpu)
}

fn join(parts: &[&HostTensor], is_for_gpu: bool) -> Result<Tensor, Fault> {
    let shape = HostTensor::joined_shape(parts)
        .ok_or_else(|| Fault::Rejected("the rows of a batch differ in shape".into()))?;
    let shape: Vec<i64> = shape.into_iter().map(|size| size as i64).collect();
    let tensor = shim::empty_tensor(scalar_type(parts[0].datatype()), &shape, is_for_gpu)?;
    // SAFETY: the tensor is new, and has their joined shape.
    unsafe { copy_parts(parts, tensor.data_ptr().cast()) };
    Ok(tensor)
}

/// Writes their bytes one after another.
///
/// # Safety
/// `target` starts host memory of their datatype and [`HostTensor::joined_shape`], which nothing
/// else is using.
pub unsafe fn copy_parts(parts: &[&HostTensor], mut target: *mut u8) {
    for data in parts.iter().map(|part| part.data()).filter(|data| !data.is_empty()) {
        // SAFETY: each part's bytes match its shape, and the target's shape is their sum.
        unsafe {
            target.copy_from_nonoverlapping(data.as_ptr(), data.len());
            target = target.add(data.len());
        }
    }
}

/// Copies out the tensor of a `Tag::Tensor` event.
pub fn to_host(event: &shim::Event) -> Result<HostTensor, Fault> {
    let (shim::Tag::Tensor, Some(tensor), Some(datatype)) =
        (event.tag, &event.tensor, datatype_of(event.number))
    else {
        let cause = format!("the model returned a {} tensor, which cannot be sent", event.text);
        return Err(Fault::Unfit(cause));
    };
    let shape = shape_of(tensor);
    let length = shape.iter().product::<usize>() * datatype.size();
    if !meter::count(length as isize) {
        return Err(Fault::OutOfMemory);
    }
    let mut data = Vec::new();
    data.try_reserve_exact(length).map_err(|_| Fault::OutOfMemory)?;
    if length > 0 {
        // SAFETY: under this tag the shim sends only dense, contiguous CPU tensors of this type.
        let bytes = unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast::<u8>(), length) };
        data.extend_from_slice(bytes);
    }
    HostTensor::new(datatype, shape, data).map_err(|error| Fault::Rejected(error.to_string()))
}

/// The memory of a contiguous FP32 tensor on the CPU.
fn memory_of(tensor: &Tensor) -> Result<*mut [f32], Fault> {
    if tensor.f_kind()? != Kind::Float || tensor.device() != Cpu || !tensor.is_contiguous() {
        return Err(Fault::Rejected("a kernel was given a tensor that is not plain memory".into()));
    }
    let start = NonNull::new(tensor.data_ptr().cast()).unwrap_or(NonNull::dangling());
    Ok(std::ptr::slice_from_raw_parts_mut(start.as_ptr(), tensor.numel()))
}

pub fn floats(tensor: &Tensor) -> Result<&[f32], Fault> {
    // SAFETY: it covers the tensor, which is borrowed. Only this thread writes to a model's tensors.
    memory_of(tensor).map(|all| unsafe { &*all })
}

/// For a tensor of which no view is in use meanwhile, such as a result that was just made.
pub fn floats_mut(tensor: &mut Tensor) -> Result<&mut [f32], Fault> {
    // SAFETY: it covers the tensor, which is borrowed mutably.
    memory_of(tensor).map(|all| unsafe { &mut *all })
}
