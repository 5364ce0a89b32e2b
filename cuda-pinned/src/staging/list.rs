//! The pieces of a job that has yet to run.
#![forbid(unsafe_code)]

use std::mem;

use super::Stager;
use super::download::FLUSH;
use super::pipeline::{Piece, Watcher};
use crate::error::{Error, ErrorKind, Result};
use crate::transfer::sealed::{Bind, Token};
use crate::transfer::{Stream, Submission};

type Binder<'a> = Box<dyn FnOnce(&mut Submission<'a>) -> Result<usize> + 'a>;

pub(super) struct List<'a, H> {
    pub stager: &'a Stager,
    pub stream: &'a Stream,
    pub watcher: Option<Box<Watcher<'a>>>,
    pieces: Vec<(H, Binder<'a>, usize)>,
    /// The size of each piece as the user counts them, the empty ones included.
    sizes: Vec<usize>,
    /// The earliest piece that was refused.
    refusal: Option<Error>,
    /// Whether the last run did not succeed. A retry must not pass for one that moved the pieces.
    spoilt: bool,
}

impl<'a, H> List<'a, H> {
    pub fn new(stager: &'a Stager, stream: &'a Stream) -> Self {
        Self {
            stager,
            stream,
            watcher: None,
            pieces: Vec::new(),
            sizes: Vec::new(),
            refusal: None,
            spoilt: false,
        }
    }

    pub fn len(&self) -> usize {
        self.sizes.len()
    }

    /// `check` gets the number of elements on the device.
    pub fn add<T>(
        &mut self,
        host: H,
        device: impl Bind<T> + 'a,
        check: impl FnOnce(usize) -> Result<()>,
    ) {
        let (len, index) = (device.elements(Token(())), self.len());
        let bytes = len * size_of::<T>();
        self.sizes.push(bytes);
        if let Err(error) = check(len) {
            self.refusal
                .get_or_insert_with(|| error.at(format!("piece {index}")));
        } else if bytes > 0 {
            let bind = Box::new(|submission: &mut Submission<'a>| device.bind(submission));
            self.pieces.push((host, bind, bytes));
        }
    }

    /// Empties the list, binds its device memory, and has `run` move the pieces.
    pub fn run(
        &mut self,
        run: impl FnOnce(&mut Self, Submission<'a>, Vec<Piece<H>>) -> Result<()>,
    ) -> Result<()> {
        let (pieces, sizes) = (mem::take(&mut self.pieces), mem::take(&mut self.sizes));
        if mem::replace(&mut self.spoilt, true) && sizes.is_empty() {
            let message = "the job's last run failed and emptied it; add the pieces to try again";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        self.refusal.take().map_or(Ok(()), Err)?;
        let mut submission = self.stager.submission(self.stream)?;
        let bind = |(host, bind, bytes): (H, Binder<'a>, usize)| {
            Ok(Piece {
                host,
                device: bind(&mut submission)?,
                bytes,
            })
        };
        let pieces = pieces.into_iter().map(bind).collect::<Result<_>>()?;
        run(self, submission, pieces).map_err(|error| name_the_piece(error, &sizes))?;
        self.spoilt = false;
        Ok(())
    }
}

/// Says where a file, reader or writer failed.
fn name_the_piece(error: Error, sizes: &[usize]) -> Error {
    let Some(mut left) = error.io().and(error.transferred()) else {
        return error;
    };
    let flushing = error.call() == Some(FLUSH);
    for (index, &bytes) in sizes.iter().enumerate() {
        if left < bytes as u64 + u64::from(flushing) {
            return error.at(format!("piece {index}, after {left} of its {bytes} bytes"));
        }
        left -= bytes as u64;
    }
    error
}
