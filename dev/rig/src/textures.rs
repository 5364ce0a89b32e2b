//! Kernels that sample textures. On a simulator, [`texels`] stands in for the texture unit.

use std::{ptr, slice};

use cuda_pinned::image::{Layout, ReadMode, Sampling};
use cuda_pinned::sim::Sim;
use cuda_pinned::{Loan, Stream};

use crate::driver::{self, Handle, output};
use crate::texels::{self, Pixel};
use crate::{Backend, Error, Grid, Kernel, Result, Rig};

const PTX: &str = include_str!("../kernels/textures.ptx");

/// A texture object, and what it was made with.
#[derive(Clone, Copy, Debug)]
pub struct Source<P> {
    /// The `cudaTextureObject_t`.
    pub handle: u64,
    /// Its plane. A linear texture is one row.
    pub layout: Layout<P>,
    /// Its modes.
    pub sampling: Sampling,
    /// Whether it is read with `tex1Dfetch`.
    pub linear: bool,
}

/// Output pixel (x, y) is the sample at `origin + x * right + y * down`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Warp {
    pub origin: [f32; 2],
    pub right: [f32; 2],
    pub down: [f32; 2],
}

impl Warp {
    /// What [`Samplers::resample`] writes at (x, y), by the CPU. `bytes` starts at the first pixel.
    pub fn pixel(
        &self,
        bytes: &[u8],
        layout: Layout<[u8; 4]>,
        sampling: Sampling,
        [x, y]: [usize; 2],
    ) -> [u8; 4] {
        let point =
            [0, 1].map(|i| self.origin[i] + x as f32 * self.right[i] + y as f32 * self.down[i]);
        texels::sample(bytes, layout, sampling, point).map(|value| (value * 255.0).round() as u8)
    }
}

#[derive(Debug)]
enum Engine {
    Gpu { sample: Kernel, resample: Kernel },
    Sim(Sim),
}

/// The loaded kernels, from [`Rig::samplers`].
#[derive(Debug)]
pub struct Samplers(Engine);

/// A texture object over device memory, from [`Rig::device_twin`].
#[derive(Debug)]
pub struct Twin {
    context: Handle,
    /// The `cudaTextureObject_t`.
    pub handle: u64,
}

impl Rig {
    /// Loads the kernels, which waits for running ones.
    ///
    /// # Errors
    ///
    /// The driver refuses the PTX.
    pub fn samplers(&self) -> Result<Samplers> {
        if let Some(sim) = self.as_sim() {
            return Ok(Samplers(Engine::Sim(sim.clone())));
        }
        let [sample, resample] = self.kernels(PTX, ["sample", "resample"])?;
        Ok(Samplers(Engine::Gpu { sample, resample }))
    }

    /// A texture object like `handle`, but over the memory at `address`.
    ///
    /// # Errors
    ///
    /// The rig is a simulator, or the driver refuses.
    ///
    /// # Safety
    ///
    /// `handle` is live. The memory has room for its layout, and outlives the twin and its uses.
    pub unsafe fn device_twin(&self, handle: u64, address: u64) -> Result<Twin> {
        let Backend::Gpu(gpu) = &self.backend else {
            return Err(Error::Refused(
                "the simulator has no textures over device memory",
            ));
        };
        // A `CUDA_RESOURCE_DESC`, whose second word is the address, and a `CUDA_TEXTURE_DESC`.
        let (mut resource, mut sampler) = ([0u64; 18], [0u32; 26]);
        // SAFETY: the arrays have the sizes of the two structs; the rest is the caller's promise.
        let handle = driver::within(gpu.context, || unsafe {
            driver::texture_resource(resource.as_mut_ptr(), handle)?;
            driver::texture_sampler(sampler.as_mut_ptr(), handle)?;
            resource[1] = address;
            output(|out| {
                driver::texture_create(out, resource.as_ptr(), sampler.as_ptr(), ptr::null())
            })
        })?;
        Ok(Twin {
            context: gpu.context,
            handle,
        })
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and its uses have ended.
        _ = driver::within(self.context, || unsafe {
            driver::texture_destroy(self.handle)
        });
    }
}

impl Samplers {
    /// Queues a kernel that writes a `[f64; 4]` to `out` for each `[f32; 2]` in `points`.
    ///
    /// # Errors
    ///
    /// The launch failed.
    ///
    /// # Safety
    ///
    /// `source` is true to its texture. That and both loans, which have those elements and equal
    /// lengths, are lent to `stream`.
    pub unsafe fn sample<P: Pixel>(
        &self,
        stream: &Stream,
        source: Source<P>,
        points: Loan,
        out: Loan,
    ) -> Result {
        match &self.0 {
            Engine::Gpu { sample, .. } => {
                let read: u32 = match P::INTEGERS {
                    Some([least, _]) if source.sampling.read == ReadMode::Element => {
                        1 + u32::from(least < 0.0)
                    }
                    _ => 0,
                };
                let (len, linear) = (points.len as u32, u32::from(source.linear));
                let (from, to) = (points.device_address, out.device_address);
                let grid = Grid::linear(len.div_ceil(128), 128);
                // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
                unsafe {
                    sample.launch(
                        stream,
                        grid,
                        &[&source.handle, &read, &linear, &from, &to, &len],
                    )
                }
            }
            Engine::Sim(sim) => {
                let each = move |bytes: &[u8], index: usize| {
                    let first =
                        ptr::with_exposed_provenance::<[f32; 2]>(points.device_address as usize);
                    // SAFETY: the caller lends as many points as there are results.
                    let point = unsafe { first.add(index).read() };
                    texels::sample(bytes, source.layout, source.sampling, point)
                };
                // SAFETY: the caller lends the texture, and `out` with these elements.
                unsafe { simulate(sim, stream, source.handle, out, each) }
            }
        }
    }

    /// Queues a kernel that fills `out` with rows of `width` pixels of `[u8; 4]`.
    ///
    /// # Errors
    ///
    /// The launch failed.
    ///
    /// # Safety
    ///
    /// `source` is true to its texture, which is 2D and has normalised reads. That and `out`, which
    /// holds whole rows and is aligned to 4 bytes, are lent to `stream`.
    pub unsafe fn resample(
        &self,
        stream: &Stream,
        source: Source<[u8; 4]>,
        warp: Warp,
        out: Loan,
        width: usize,
    ) -> Result {
        match &self.0 {
            Engine::Gpu { resample, .. } => {
                let (width, height) = (width as u32, (out.len / width) as u32);
                let grid = Grid {
                    blocks: [width.div_ceil(32), height.div_ceil(8), 1],
                    threads: [32, 8, 1],
                };
                let to = out.device_address;
                // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
                unsafe {
                    resample.launch(stream, grid, &[&source.handle, &warp, &to, &width, &height])
                }
            }
            Engine::Sim(sim) => {
                let each = move |bytes: &[u8], index: usize| {
                    warp.pixel(
                        bytes,
                        source.layout,
                        source.sampling,
                        [index % width, index / width],
                    )
                };
                // SAFETY: the caller lends the texture, and `out` with these elements.
                unsafe { simulate(sim, stream, source.handle, out, each) }
            }
        }
    }
}

/// Queues a closure that fills `out`. It faults if the texture object is gone by its turn.
///
/// # Safety
///
/// The texture and `out`, whose elements are `T`, are lent to `stream`.
unsafe fn simulate<T>(
    sim: &Sim,
    stream: &Stream,
    handle: u64,
    out: Loan,
    each: impl Fn(&[u8], usize) -> T + Send + 'static,
) -> Result {
    let memory = sim
        .texture_memory(handle)
        .ok_or(Error::Refused("no such texture object"))?;
    let (machine, start) = (sim.clone(), out.device_address as usize);
    Ok(
        sim.launch_over(stream, &[memory, start..start + out.bytes], move || {
            let memory = machine
                .texture_memory(handle)
                .expect("the texture object outlives its use");
            // SAFETY: a lent texture's memory is initialised, and nothing writes it.
            let bytes = unsafe {
                slice::from_raw_parts(ptr::with_exposed_provenance(memory.start), memory.len())
            };
            for index in 0..out.len {
                let value = each(bytes, index);
                // SAFETY: the caller lends `out.len` elements.
                unsafe {
                    ptr::with_exposed_provenance_mut::<T>(start)
                        .add(index)
                        .write(value)
                };
            }
        })?,
    )
}
