//! A tokio server that uploads each request's body to the GPU, within a time limit.
//!
//! A request is a length and that many bytes, and the answer is one byte. The server has one thread,
//! and neither a stalled client nor a busy GPU takes it or adds another. The program is its own
//! client. With `--sim` it uses the simulator.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["sim"] }
//! tokio = { version = "1", features = ["io-util", "macros", "net", "rt", "sync", "time"] }
//! ```

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;
use std::{env, io};

use cuda_pinned::{Device, DeviceBuf, Stager, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

const LONGEST_BODY: u32 = 64 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(2);

const UPLOADED: u8 = 0;
const FAILED: u8 = 1;
const TOO_SLOW: u8 = 2;

#[derive(Clone)]
struct Server {
    stager: Stager,
    stream: Stream,
    /// To whatever computes on the bodies.
    model: mpsc::Sender<DeviceBuf<u8>>,
}

impl Server {
    async fn run(self, listener: TcpListener) -> io::Result<()> {
        loop {
            let ((mut socket, _), server) = (listener.accept().await?, self.clone());
            tokio::spawn(async move {
                // Running out of time drops the upload, which stops it and frees both sides.
                let answer = match timeout(TIME_LIMIT, server.receive(&mut socket)).await {
                    Ok(Ok(())) => UPLOADED,
                    Ok(Err(_)) => FAILED,
                    Err(_) => TOO_SLOW,
                };
                socket.write_u8(answer).await
            });
        }
    }

    async fn receive(&self, socket: &mut TcpStream) -> io::Result<()> {
        let len = socket.read_u32().await?;
        if len > LONGEST_BODY {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut body = vec![0; len as usize];
        socket.read_exact(&mut body).await?;
        // Allocated and freed in stream order, so neither waits for the GPU.
        let dev = DeviceBuf::zeroed_on(&self.stream, body.len())?;
        self.stager.upload_async(&self.stream, body, &dev).await?;
        self.model.send(dev).await.map_err(io::Error::other)
    }
}

/// Promises `len` bytes, and sends `body`.
async fn request(address: SocketAddr, len: u32, body: &[u8]) -> io::Result<u8> {
    let mut socket = TcpStream::connect(address).await?;
    socket.write_u32(len).await?;
    socket.write_all(body).await?;
    socket.read_u8().await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let gpu = match env::args().any(|argument| argument == "--sim") {
        true => cuda_pinned::sim::Sim::new().device(0)?,
        false => Device::open(0)?,
    };
    let (stager, stream) = (Stager::new(&gpu)?, Stream::new(&gpu)?);
    let (model, mut bodies) = mpsc::channel(16);
    let server = Server {
        stager: stager.clone(),
        stream: stream.clone(),
        model,
    };
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(server.run(listener));

    let stalled = tokio::spawn(request(address, 100, b"and no more"));
    for number in 1..=8 {
        let body = vec![number; usize::from(number) << 18];
        assert_eq!(request(address, body.len() as u32, &body).await?, UPLOADED);
        let dev = bodies.recv().await.ok_or("the server has stopped")?;
        let back = stager.download_async(&stream, &dev, vec![0; dev.len()]);
        assert!(back.await? == body, "the GPU has other bytes");
    }
    assert_eq!(request(address, u32::MAX, &[]).await?, FAILED);
    assert_eq!(stalled.await??, TOO_SLOW);
    println!("8 bodies arrived whole, 1 was refused and 1 ran out of time");
    Ok(())
}
