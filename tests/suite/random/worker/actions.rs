//! What a worker can do, and how often.

use std::io::{Read, Seek};
use std::iter;
use std::ops::ControlFlow;

use cuda_pinned::dlpack::{self, Export};
use cuda_pinned::gather::{Method, Piece, Plan};
use cuda_pinned::image::{Image, Layout, Sampling, Texture};
use cuda_pinned::{
    AllocFlags, AllocOptions, DeviceBuf, ErrorKind, Event, PinnedBuf, RegisterFlags, Stream,
    WaitMode, raw, register, with_registered,
};
use cuda_pinned_rig::data;

use super::{Action, BACKLOG, DEVICE_BYTES, LONG, Later, Worker, end};
use crate::fixture::{PAGE, Pages, elsewhere, refused, unwind, unwinds};
use crate::harness::Outcome;

macro_rules! weighted {
    ($($weight:literal $name:ident,)*) => { &[$(($weight, stringify!($name), Self::$name)),*] };
}

impl<'a> Worker<'a> {
    /// Those with a weight of 1 pin, release or make handles, which stalls every thread on a GPU.
    pub(super) const ACTIONS: &'a [(u32, &'a str, Action<'a>)] = weighted![
        4000 hold_a_block,
        1000 swap_mail,
        1000 upload,
        400 upload_shared,
        200 upload_in_parts,
        1200 download,
        400 scope,
        40 panic_in_a_scope,
        200 be_refused,
        200 change_streams,
        200 lend_to_a_kernel,
        500 stage,
        100 await_a_staged_copy,
        50 cancel_a_staged_copy,
        100 stage_a_job,
        100 stage_rows,
        100 stage_a_fill,
        10 stage_many_pieces,
        40 cancel_a_job,
        300 fill_a_slot,
        200 gather,
        200 enqueue_views,
        10 replay_a_graph,
        200 use_shared_blocks,
        20 pack_and_unpack,
        200 copy_a_rectangle,
        100 go_through_dlpack,
        1 stage_a_file,
        1 make_a_texture,
        1 allocate,
        1 register_a_vec,
        1 register_a_borrow,
        1 raw_calls,
        1 renew_the_device_memory,
        1 renew_a_stream,
        1 take_the_per_thread_stream,
        1 download_on_a_passing_thread,
        1 change_streams_by_a_raw_event,
        1 trim,
    ];

    fn hold_a_block(&mut self) -> Outcome {
        let block = self.any_block()?;
        let expected = block.to_vec();
        self.backlog.push(Box::new(move |_| {
            data::compare(&block, &expected)?;
            Ok(block.free()?)
        }));
        Ok(())
    }

    /// Has buffers and transfers end on other threads than they began on.
    fn swap_mail(&mut self) -> Outcome {
        let mut mailbox = self.shared.mailbox.lock().unwrap();
        mailbox.extend(self.backlog.pop());
        if mailbox.len() > BACKLOG {
            self.backlog.push(mailbox.remove(0));
        }
        Ok(())
    }

    fn upload(&mut self) -> Outcome {
        let block = self.any_block()?;
        self.send(block)
    }

    fn upload_shared(&mut self) -> Outcome {
        let (noise, start) = (self.shared.noise.clone(), self.rng.usize(..DEVICE_BYTES));
        let range = start..start + self.len();
        let target = self.target(&noise[range.clone()]);
        drop(self.stream().upload_range(noise, range, target)?);
        Ok(())
    }

    fn upload_in_parts(&mut self) -> Outcome {
        let block = self.any_block()?;
        let len = block.len() / self.rng.usize(1..4) + 1;
        (block.into_chunks(len).into_iter()).try_for_each(|part| self.send(part))
    }

    fn download(&mut self) -> Outcome {
        let block = self.any_block()?;
        let (range, source) = self.place(block.len());
        let download = self.stream().download(source, block)?;
        self.expect_later(download, self.model[range].to_vec())
    }

    fn scope(&mut self) -> Outcome {
        let (source, mut pinned) = (self.any_block()?, self.any_block()?);
        let mut pageable = pinned.to_vec();
        let back = if self.rng.bool() {
            &mut pinned[..]
        } else {
            &mut pageable[..]
        };
        let (target, (range, view)) = (self.target(&source), self.place(back.len()));
        self.stream().scope(|s| {
            s.upload(&source, target)?;
            s.download(view, &mut *back)
        })?;
        Ok(data::compare(back, &self.model[range])?)
    }

    fn panic_in_a_scope(&mut self) -> Outcome {
        let mut back = self.any_block()?;
        let ((range, view), stream) = (self.place(back.len()), self.stream());
        assert!(unwinds(|| {
            stream.scope(|s| s.download(view, &mut back).map(|()| unwind::<()>()))
        }));
        Ok(data::compare(&back, &self.model[range])?)
    }

    fn be_refused(&mut self) -> Outcome {
        let block = self.any_block()?;
        let (_, other) = self.place(block.len().abs_diff(1));
        let upload = self.stream().upload(block, other);
        self.send(refused(upload, ErrorKind::LengthMismatch))
    }

    fn change_streams(&mut self) -> Outcome {
        self.streams[1].wait_for(self.stream().record()?)?;
        self.streams.swap(0, 1);
        Ok(())
    }

    fn lend_to_a_kernel(&mut self) -> Outcome {
        let (len, a) = (self.rng.usize(1..300), f64::from(self.rng.u16(..)));
        let block = self.shared.pool.request(len).wait(LONG)?;
        let (rig, stream) = (&self.shared.rig, self.stream());
        let (transfer, launched) = stream.lend(block.fill_with(|i| i as f64), |loan| {
            // SAFETY: the loan is of `len` values, to this stream alone.
            unsafe {
                rig.axpb(
                    stream,
                    a,
                    loan.device_address,
                    1.0,
                    loan.device_address,
                    len,
                )
            }
        })?;
        let expected = Vec::from_iter((0..len).map(|i| a * i as f64 + 1.0));
        let check = move |back: PinnedBuf<f64>| Ok(data::compare(&back, &expected)?);
        self.backlog.push(Box::new(|rng| end(rng, transfer, check)));
        Ok(launched?)
    }

    fn stage(&mut self) -> Outcome {
        let (stager, len) = (&self.shared.stager, self.len());
        let mut bytes = self.noise(len).to_vec();
        if self.rng.bool() {
            let target = self.target(&bytes);
            stager.upload(self.stream(), &bytes, target)?;
            bytes.fill(0);
            std::hint::black_box(bytes);
            return Ok(());
        }
        let (range, source) = self.place(len);
        stager.download(self.stream(), source, &mut bytes)?;
        Ok(data::compare(&bytes, &self.model[range])?)
    }

    fn stage_a_job(&mut self) -> Outcome {
        let (stager, lens) = (&self.shared.stager, [self.len(), self.len(), self.len()]);
        let (slice, read) = (self.noise(lens[0]), self.noise(lens[1]));
        let (first, second) = (self.target(slice), self.target(read));
        let ((range, source), mut written) = (self.place(lens[2]), Vec::new());
        let stream = self.stream();
        (stager.uploads(stream).slice(slice, first))
            .reader(read, second)
            .run()?;
        stager
            .downloads(stream)
            .writer(source, &mut written)
            .run()?;
        Ok(data::compare(&written, &self.model[range])?)
    }

    fn stage_rows(&mut self) -> Outcome {
        let (width, height) = (self.rng.usize(1..300), self.rng.usize(1..40));
        let layout = Layout::<u8>::new(width, height, width + self.rng.usize(..99))?;
        let (stager, bytes) = (&self.shared.stager, self.noise(layout.end()));
        let packed = |bytes: &[u8]| {
            Vec::from_iter(bytes.chunks(layout.pitch()).map(|row| &row[..width])).concat()
        };
        let (target, (range, source)) = (self.target(&packed(bytes)), self.place(width * height));
        let (stream, mut back) = (self.stream(), bytes.to_vec());
        stager
            .uploads(stream)
            .slice_2d(bytes, layout, target)
            .run()?;
        stager
            .downloads(stream)
            .slice_2d(source, &mut back, layout)
            .run()?;
        Ok(data::compare(&packed(&back), &self.model[range])?)
    }

    fn stage_a_fill(&mut self) -> Outcome {
        let (stager, len) = (&self.shared.stager, self.len());
        let bytes = self.noise(len);
        let fill = |first, out: &mut [u8]| out.copy_from_slice(&bytes[first..][..out.len()]);
        let target = self.target(bytes);
        Ok(stager.uploads(self.stream()).fill(target, fill).run()?)
    }

    fn stage_many_pieces(&mut self) -> Outcome {
        let stream = self.stream().clone();
        let mut job = self.shared.stager.uploads(&stream);
        for _ in 0..self.rng.usize(100..200) {
            let len = self.rng.usize(..100);
            let bytes = self.noise(len);
            job.slice(bytes, self.target(bytes));
        }
        Ok(job.run()?)
    }

    fn cancel_a_job(&mut self) -> Outcome {
        let len = self.rng.usize(..DEVICE_BYTES / 2);
        let (bytes, (range, target)) = (self.noise(len), self.place(len));
        let result = (self.shared.stager.uploads(self.stream()))
            .reader(bytes, target)
            .on_progress(|_| ControlFlow::Break(()))
            .run();
        let moved = match result {
            Ok(()) => len,
            Err(error) if error.kind() != ErrorKind::Cancelled => return Err(error.into()),
            Err(error) => error.transferred().ok_or("no count of bytes")? as usize,
        };
        self.model[range][..moved].copy_from_slice(&bytes[..moved]);
        Ok(())
    }

    fn stage_a_file(&mut self) -> Outcome {
        let (stager, len) = (&self.shared.stager, self.rng.usize(..DEVICE_BYTES));
        let ((range, source), mut file) = (self.place(len), tempfile::tempfile()?);
        stager
            .downloads(self.stream())
            .file(source, &file, 0)
            .run()?;
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        data::compare(&bytes, &self.model[range])?;
        let target = self.target(&bytes);
        Ok(stager.uploads(self.stream()).file(&file, 0, target).run()?)
    }

    fn fill_a_slot(&mut self) -> Outcome {
        let (mut slot, len) = (self.shared.ring.acquire()?, self.rng.usize(..=PAGE));
        slot[..len].copy_from_slice(self.noise(len));
        if self.rng.u8(..10) > 0 {
            let target = self.target(&slot[..len]);
            slot.upload(&self.streams[0], target)?;
        }
        Ok(())
    }

    fn gather(&mut self) -> Outcome {
        let (count, cell) = (self.rng.usize(1..8), self.rng.usize(1..PAGE / 8));
        let bytes = self.noise(count * cell);
        let (block, (range, view)) = (self.block(bytes)?, self.place(count * cell));
        let (up, mut expected) = (self.rng.bool(), bytes.to_vec());
        let (mut cells, mut pieces) = (Vec::from_iter(0..count), Vec::new());
        self.rng.shuffle(&mut cells);
        for (host, device) in iter::zip(0.., cells).map(|(h, d)| (h * cell, d * cell)) {
            let len = self.rng.usize(..=cell);
            pieces.push(Piece::new(len).host(0, host).device(0, device));
            let host = &mut expected[host..][..len];
            let device = &mut self.model[range.start + device..][..len];
            if up {
                device.copy_from_slice(host);
            } else {
                host.copy_from_slice(device);
            }
        }
        let method = [Method::Kernel, Method::Batch, Method::Loop][self.rng.usize(..3)];
        let (plan, stream) = (Plan::new(pieces).prefer(method), self.stream());
        let check = move |back: Vec<PinnedBuf<u8>>| Ok(data::compare(&back[0], &expected)?);
        let later: Later = if up {
            let upload = stream.upload_pieces(vec![block], [view], plan)?;
            Box::new(|rng| end(rng, upload, check))
        } else {
            let download = stream.download_pieces([view], vec![block], plan)?;
            Box::new(|rng| end(rng, download, check))
        };
        self.backlog.push(later);
        Ok(())
    }

    fn copy_a_rectangle(&mut self) -> Outcome {
        let (width, height) = (self.rng.usize(1..64), self.rng.usize(1..16));
        let mut layout = || Layout::<u8>::new(width, height, width + self.rng.usize(..32));
        let (host, device) = (layout()?, layout()?);
        let bytes = self.noise(host.end());
        let (block, (range, view)) = (self.block(bytes)?, self.place(device.end()));
        let mut expected = bytes.to_vec();
        let rows = iter::zip(
            expected.chunks_mut(host.pitch()),
            self.model[range].chunks_mut(device.pitch()),
        );
        if self.rng.bool() {
            rows.for_each(|(host, device)| device[..width].copy_from_slice(&host[..width]));
            let upload = self.stream().upload_2d(block, host, view, device)?;
            self.expect_later(upload, expected)
        } else {
            rows.for_each(|(host, device)| host[..width].copy_from_slice(&device[..width]));
            let download = self.stream().download_2d(view, device, block, host)?;
            self.expect_later(download, expected)
        }
    }

    fn make_a_texture(&mut self) -> Outcome {
        let gpu = self.shared.rig.device();
        let layout = Layout::<u8>::aligned(gpu, self.rng.usize(1..64), 8)?;
        let bytes = self.noise(2 * PAGE);
        let image = Image::new_aligned(gpu, self.block(bytes)?, layout)?;
        let texture = Texture::new(gpu, image, Sampling::new())?;
        let (transfer, ()) = self.stream().lend(texture, |_| ())?;
        end(&mut self.rng, transfer, |texture| {
            Ok(data::compare(&texture.into_image()?.into_parts().0, bytes)?)
        })
    }

    fn go_through_dlpack(&mut self) -> Outcome {
        let gpu = self.shared.rig.device();
        let tensor = Export::new().buffer(gpu, self.any_block()?)?;
        // SAFETY: the export gave up the memory, so nothing else uses it.
        let imported = unsafe { dlpack::import::<u8>(gpu, tensor) }?;
        self.send(imported)
    }

    fn allocate(&mut self) -> Outcome {
        let (options, len) = (
            AllocOptions::new().driver_allocated(self.rng.bool()),
            self.len(),
        );
        let host = options.alloc_from_slice(self.shared.rig.device(), self.noise(len))?;
        self.send(host)
    }

    fn register_a_vec(&mut self) -> Outcome {
        let len = self.len();
        let registered = register(self.shared.rig.device(), self.noise(len).to_vec())?;
        self.send(registered)
    }

    fn register_a_borrow(&mut self) -> Outcome {
        // Whole pages, since a GPU cannot have one both read-only and writable.
        let (pages, flags) = (Pages::random(), RegisterFlags::default());
        let (target, stream) = (self.target(&pages.0), self.stream());
        Ok(with_registered(
            stream.device(),
            &pages.0,
            flags,
            |bytes| stream.scope(|s| s.upload(bytes, target)),
        )??)
    }

    fn raw_calls(&mut self) -> Outcome {
        let (gpu, (range, view)) = (self.shared.rig.device(), self.place(PAGE));
        // SAFETY: the block is written before it is lent, and freed once, after the scope's wait.
        unsafe {
            let ptr = raw::alloc(gpu, PAGE, AllocFlags::PORTABLE)?;
            ptr.write_bytes(0, PAGE);
            let back = std::slice::from_raw_parts_mut(ptr, PAGE);
            self.stream().scope(|s| s.download(view, &mut *back))?;
            data::compare(back, &self.model[range])?;
            Ok(raw::free(gpu, ptr)?)
        }
    }

    /// The old memory is dropped with work on it in flight.
    fn renew_the_device_memory(&mut self) -> Outcome {
        self.check_all()?;
        self.download()?;
        self.dev = match self.rng.bool() {
            true => DeviceBuf::zeroed(self.shared.rig.device(), DEVICE_BYTES)?,
            false => DeviceBuf::zeroed_on(&self.streams[1], DEVICE_BYTES)?,
        };
        self.model.fill(0);
        Ok(())
    }

    fn renew_a_stream(&mut self) -> Outcome {
        let mode = [WaitMode::Spin, WaitMode::Sleep][self.rng.usize(..2)];
        self.streams[1] = Stream::new(self.shared.rig.device())?.with_wait_mode(mode);
        self.change_streams()
    }

    fn take_the_per_thread_stream(&mut self) -> Outcome {
        self.streams[1] = Stream::per_thread(self.shared.rig.device());
        self.change_streams()
    }

    fn download_on_a_passing_thread(&mut self) -> Outcome {
        let (block, before) = (self.any_block()?, self.stream().record()?);
        let (range, source) = self.place(block.len());
        let theirs = Stream::per_thread(self.shared.rig.device());
        let download = elsewhere(|| {
            theirs.wait_for(before)?;
            cuda_pinned::Result::<_>::Ok(theirs.download(source, block)?)
        })?;
        self.stream().wait_for(&download)?;
        self.expect_later(download, self.model[range].to_vec())
    }

    fn change_streams_by_a_raw_event(&mut self) -> Outcome {
        let (rig, theirs) = (&self.shared.rig, self.shared.rig.foreign_event()?);
        theirs.record(self.stream())?;
        // SAFETY: `theirs` is live.
        self.streams[1].wait_for(unsafe { Event::from_raw(rig.device(), theirs.as_raw()) }?)?;
        self.streams.swap(0, 1);
        Ok(())
    }

    fn trim(&mut self) -> Outcome {
        Ok(self.shared.pool.trim().map(drop)?)
    }
}
