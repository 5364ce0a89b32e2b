//! Where the round trip's data comes from.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use cuda_pinned_rig::data;

pub struct Source {
    reader: Box<dyn Read>,
    name: String,
    total_bytes: Option<u64>,
}

impl Source {
    /// A file of any kind, or standard input for `-`.
    pub fn open(path: &Path) -> Result<Self> {
        if path.as_os_str() == "-" {
            return Ok(Self {
                reader: Box::new(io::stdin()),
                name: "standard input".into(),
                total_bytes: None,
            });
        }
        let name = format!("{path:?}");
        let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        let metadata = file.metadata().ok();
        anyhow::ensure!(
            !metadata.as_ref().is_some_and(|facts| facts.is_dir()),
            "cannot read {name}: it is a directory"
        );
        Ok(Self {
            reader: Box::new(file),
            name,
            // Pipes and devices say that they are empty.
            total_bytes: metadata.map(|facts| facts.len()).filter(|&len| len > 0),
        })
    }

    pub fn generated(bytes: u64) -> Self {
        Self {
            reader: Box::new(Noise { seed: 0 }.take(bytes)),
            name: "generated data".into(),
            total_bytes: Some(bytes),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The length, where it is known ahead. Reading does not rely on it.
    pub fn total_bytes(&self) -> Option<u64> {
        self.total_bytes
    }

    /// Replaces `chunk` with the next `bytes`. Fewer come only at the end.
    pub fn read(&mut self, chunk: &mut Vec<u8>, bytes: usize) -> Result<()> {
        chunk.clear();
        let read = self.reader.by_ref().take(bytes as u64).read_to_end(chunk);
        read.map(drop)
            .with_context(|| format!("cannot read {}", self.name))
    }
}

/// Endless random bytes.
struct Noise {
    seed: u64,
}

impl Read for Noise {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.seed += 1;
        data::fill(buffer, self.seed);
        Ok(buffer.len())
    }
}
