//! Loads a checkpoint into a candle `VarBuilder`, as one job. Its argument is a safetensors file,
//! an index or a model's folder.
#![forbid(unsafe_code)]

use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::{CudaStorage, DType, Device, Storage, Tensor};
use candle_nn::VarBuilder;
use cuda_pinned::safetensors::Checkpoint;
use cuda_pinned::{Stager, Stream};

/// Each of candle's dtypes has the same name in `DType` and in its storage.
macro_rules! for_each_dtype {
    ($rule:ident) => {
        $rule!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
}

pub fn load(checkpoint: &Checkpoint, device: &Device) -> Result<HashMap<String, Tensor>> {
    let cuda = device.as_cuda_device()?;
    let stream = Stream::from_cudarc(&cuda.cuda_stream())?;
    let stager = Stager::new(stream.device())?;

    let mut slices = Vec::new();
    for tensor in checkpoint.tensors() {
        let dtype = DType::try_from(tensor.dtype()).with_context(|| tensor.name().to_owned())?;
        // Elements of less than a byte are kept as bytes.
        let len = tensor.bytes() / dtype.size_in_bytes().max(1);
        macro_rules! allocate {
            ($($kind:ident)*) => {
                match dtype {
                    $(DType::$kind => Slice::$kind(cuda.alloc_zeros(len)?),)*
                    other => anyhow::bail!("{other:?} is new in candle"),
                }
            };
        }
        slices.push(for_each_dtype!(allocate));
    }

    let mut job = stager.uploads(&stream);
    for (tensor, slice) in checkpoint.tensors().iter().zip(&mut slices) {
        macro_rules! add {
            ($($kind:ident)*) => {
                match slice {
                    $(Slice::$kind(slice) => job.tensor(tensor, slice),)*
                }
            };
        }
        for_each_dtype!(add);
    }
    job.run()?;
    drop(job);

    let mut tensors = HashMap::new();
    for (tensor, slice) in checkpoint.tensors().iter().zip(slices) {
        let device = cuda.clone();
        let parts = (Storage::Cuda(CudaStorage { slice, device }), tensor.shape());
        tensors.insert(tensor.name().to_owned(), Tensor::from(parts));
    }
    Ok(tensors)
}

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).context("name a checkpoint")?;
    let (checkpoint, device) = (Checkpoint::open(path)?, Device::new_cuda(0)?);
    // A model's constructor takes this, and it converts each tensor to the dtype given here.
    let weights = VarBuilder::from_tensors(load(&checkpoint, &device)?, DType::BF16, &device);
    let names = checkpoint.tensors().iter().map(|tensor| tensor.name());
    let count = names.filter(|name| weights.contains_tensor(name)).count();
    println!("loaded {count} tensors");
    Ok(())
}
