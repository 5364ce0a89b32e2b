//! The pieces of a job that has yet to run.
#![forbid(unsafe_code)]

use std::mem;

use super::chunk::{Outline, Packing};
use super::pipeline::{Job, ProgressFn};
use super::resources::Resources;
use crate::error::{Error, ErrorKind, Result};
use crate::transfer::sealed::{Bind, Token};
use crate::transfer::{Stream, Submission};

/// A piece whose device memory is bound. It is not empty.
pub(super) struct BoundPiece<H> {
    pub host: H,
    pub device: usize,
    pub bytes: usize,
}

impl<H> BoundPiece<H> {
    pub fn map<G>(self, host: impl FnOnce(H) -> G) -> BoundPiece<G> {
        BoundPiece {
            host: host(self.host),
            device: self.device,
            bytes: self.bytes,
        }
    }

    pub fn outline(&self, packing: Packing) -> Outline {
        Outline {
            bytes: self.bytes,
            device: self.device,
            packing,
        }
    }
}

type Binder<'a> = Box<dyn FnOnce(&mut Submission<'a>) -> Result<usize> + 'a>;

pub(super) struct List<'a, H> {
    pub stager: &'a Resources,
    stream: &'a Stream,
    pub watcher: Option<Box<ProgressFn<'a>>>,
    pieces: Vec<(H, Binder<'a>, usize)>,
    /// For each of those, its number as the user counts them, which includes the empty ones.
    numbers: Vec<usize>,
    added: usize,
    /// The earliest piece that was refused.
    refusal: Option<Error>,
    /// Whether the last run did not succeed. A retry must not pass for one that moved the pieces.
    spoilt: bool,
}

impl<'a, H> List<'a, H> {
    pub fn new(stager: &'a Resources, stream: &'a Stream) -> Self {
        Self {
            stager,
            stream,
            watcher: None,
            pieces: Vec::new(),
            numbers: Vec::new(),
            added: 0,
            refusal: None,
            spoilt: false,
        }
    }

    pub fn len(&self) -> usize {
        self.added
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
        self.added += 1;
        if let Err(error) = check(len) {
            self.refusal
                .get_or_insert_with(|| error.at(format!("piece {index}")));
        } else if bytes > 0 {
            let bind = Box::new(|submission: &mut Submission<'a>| device.bind(submission));
            self.pieces.push((host, bind, bytes));
            self.numbers.push(index);
        }
    }

    /// Empties the list, binds its device memory, and has `run` move the pieces.
    pub fn run(
        &mut self,
        run: impl FnOnce(Job<'_, 'a>, &[BoundPiece<H>]) -> Result<()>,
    ) -> Result<()> {
        let (pieces, numbers) = (mem::take(&mut self.pieces), mem::take(&mut self.numbers));
        let added = mem::take(&mut self.added);
        if mem::replace(&mut self.spoilt, true) && added == 0 {
            let message = "the job's last run failed and emptied it; add the pieces to try again";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        self.refusal.take().map_or(Ok(()), Err)?;
        let mut submission = self.stager.submission(self.stream)?;
        let bind = |(host, bind, bytes): (H, Binder<'a>, usize)| {
            Ok(BoundPiece {
                host,
                device: bind(&mut submission)?,
                bytes,
            })
        };
        let pieces = pieces.into_iter().map(bind).collect::<Result<Vec<_>>>()?;
        let job = Job {
            stager: self.stager,
            bound: submission,
            watcher: self.watcher.as_deref_mut(),
            numbers: &numbers,
        };
        run(job, &pieces)?;
        self.spoilt = false;
        Ok(())
    }
}
