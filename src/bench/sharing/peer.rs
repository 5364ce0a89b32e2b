//! The other processes. Each is this program again, with a socket as its standard input.
#![forbid(unsafe_code)]

use std::env;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use cuda_pinned::{SharedMemory, Stream};
use cuda_pinned_rig::data;

use super::super::frame::Context;
use crate::machine::Choice;

pub const SEED: u64 = 1;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Role {
    /// Pins each memory that it is sent, and answers with the time that this took.
    Pin,
    /// Writes the batches that it is told to. It never starts CUDA.
    Fill,
}

/// Two numbers. So short a write stays whole, and all workers can answer through one socket.
pub type Message = [usize; 2];

pub fn send(mut to: impl Write, message: Message) -> io::Result<()> {
    to.write_all(message.map(usize::to_ne_bytes).as_flattened())
}

pub fn receive(mut from: impl Read) -> io::Result<Message> {
    let mut bytes = [[0; size_of::<usize>()]; 2];
    from.read_exact(bytes.as_flattened_mut())?;
    Ok(bytes.map(usize::from_ne_bytes))
}

/// What batches are cut from. Each starts at a place of its own, so no two are alike.
pub struct Batches {
    values: Vec<u8>,
    bytes: usize,
}

impl Batches {
    const STEP: usize = 64;

    pub fn new(bytes: usize, count: usize) -> Self {
        let values = data::random(bytes + count * Self::STEP, SEED);
        Self { values, bytes }
    }

    pub fn get(&self, number: usize) -> &[u8] {
        &self.values[number * Self::STEP..][..self.bytes]
    }
}

pub struct Peer {
    process: Child,
    pub socket: UnixStream,
}

impl Peer {
    /// `setup` is the memory's size and the part size for [`Role::Pin`], and the size and number
    /// of batches for [`Role::Fill`], which writes to `answers`.
    pub fn start(
        cx: &Context,
        role: Role,
        setup: Message,
        answers: Option<OwnedFd>,
    ) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let role = role.to_possible_value().expect("no role is skipped");
        let process = Command::new(env::current_exe()?)
            .args(["bench", "--peer", role.get_name()])
            .arg(if cx.simulated() { "--sim" } else { "--gpu" })
            .stdin(OwnedFd::from(theirs))
            .stdout(answers.map_or_else(Stdio::null, Stdio::from))
            .spawn()
            .context("cannot start a child process")?;
        let peer = Self { process, socket };
        send(&peer.socket, setup)?;
        receive(&peer.socket).context("a child process ended as it started")?;
        Ok(peer)
    }

    /// How long the peer takes to receive, map and pin `memory`, whose bytes it then checks.
    pub fn attach(&mut self, memory: &SharedMemory) -> Result<Duration> {
        send(&self.socket, [0, 0])?;
        memory.send(&self.socket)?;
        let [nanos, _] = receive(&self.socket).context("the second process failed")?;
        Ok(Duration::from_nanos(nanos as u64))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// The whole life of a peer. It ends when its socket does.
pub fn serve(role: Role, choice: Choice) -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let setup = receive(&socket)?;
    match role {
        Role::Pin => pin_each(&socket, setup, choice),
        Role::Fill => fill_each(&socket, setup),
    }
}

fn pin_each(socket: &UnixStream, [bytes, part]: Message, choice: Choice) -> Result<()> {
    let rig = choice.open()?;
    let (gpu, values) = (rig.device(), data::random::<u8>(bytes, SEED));
    let (stream, scratch) = (Stream::new(gpu)?, cuda_pinned::alloc(gpu, bytes)?.into());
    send(socket, [0, 0])?;
    while receive(socket).is_ok() {
        let began = Instant::now();
        let memory = SharedMemory::receive(socket)?;
        let view = super::pin(gpu, &memory, Some(part).filter(|&part| part > 0))?;
        let nanos = began.elapsed().as_nanos() as usize;
        super::check_upload(&view, &values, &scratch, &stream)?;
        drop((view, memory));
        send(socket, [nanos, 0])?;
    }
    Ok(())
}

/// An order is a batch's number and its offset, and comes back as the answer.
fn fill_each(socket: &UnixStream, [bytes, count]: Message) -> Result<()> {
    let batches = Batches::new(bytes, count);
    let answers = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    send(socket, [0, 0])?;
    let memory = SharedMemory::receive(socket)?;
    while let Ok(order @ [number, offset]) = receive(socket) {
        memory.write(offset, batches.get(number))?;
        send(&answers, order)?;
    }
    Ok(())
}
