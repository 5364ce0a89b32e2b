//! The pieces of a job that has yet to run.
#![forbid(unsafe_code)]

use std::{fmt, mem};

use super::chunk::{Arrangement, Outline};
use super::pipeline::BoundJob;
use super::resources::Resources;
use super::tally::ProgressFn;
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

    pub fn outline(&self, arrangement: Arrangement) -> Outline {
        Outline {
            bytes: self.bytes,
            device: self.device,
            arrangement,
        }
    }
}

/// What a message calls a piece.
#[derive(Clone, Copy)]
pub(super) enum Label<'a> {
    /// As the user counts the pieces, which includes the empty ones.
    Number(usize),
    #[cfg_attr(not(feature = "safetensors"), expect(dead_code))]
    Tensor(&'a str),
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "piece {number}"),
            Self::Tensor(name) => write!(f, "tensor {name:?}"),
        }
    }
}

type Binder<'a> = Box<dyn FnOnce(&mut Submission<'a>) -> Result<usize> + 'a>;

pub(super) struct List<'a, H> {
    pub stager: &'a Resources,
    stream: &'a Stream,
    pub watcher: Option<Box<ProgressFn<'a>>>,
    pieces: Vec<(H, Binder<'a>, usize)>,
    labels: Vec<Label<'a>>,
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
            labels: Vec::new(),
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
        self.add_as(Label::Number(self.len()), host, device, check);
    }

    pub fn add_as<T>(
        &mut self,
        label: Label<'a>,
        host: H,
        device: impl Bind<T> + 'a,
        check: impl FnOnce(usize) -> Result<()>,
    ) {
        let len = device.elements(Token(()));
        let bytes = len * size_of::<T>();
        self.added += 1;
        if let Err(error) = check(len) {
            self.refusal
                .get_or_insert_with(|| error.at(label.to_string()));
        } else if bytes > 0 {
            let bind = Box::new(|submission: &mut Submission<'a>| device.bind(submission));
            self.pieces.push((host, bind, bytes));
            self.labels.push(label);
        }
    }

    /// Empties the list, binds its device memory, and has `run` move the pieces.
    pub fn run(
        &mut self,
        run: impl FnOnce(BoundJob<'_, 'a>, &[BoundPiece<H>]) -> Result<()>,
    ) -> Result<()> {
        let (pieces, labels) = (mem::take(&mut self.pieces), mem::take(&mut self.labels));
        let added = mem::take(&mut self.added);
        if mem::replace(&mut self.spoilt, true) && added == 0 {
            let message = "the job's last run failed and emptied it; add the pieces to try again";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        self.refusal.take().map_or(Ok(()), Err)?;
        let mut submission = self.stager.submission(self.stream)?;
        let bind = |((host, bind, bytes), label): ((H, Binder<'a>, usize), &Label<'_>)| {
            Ok(BoundPiece {
                host,
                device: bind(&mut submission).map_err(|error| error.at(label.to_string()))?,
                bytes,
            })
        };
        let pieces = pieces
            .into_iter()
            .zip(&labels)
            .map(bind)
            .collect::<Result<Vec<_>>>()?;
        let job = BoundJob {
            stager: self.stager,
            bound: submission,
            watcher: self.watcher.as_deref_mut(),
            labels: &labels,
        };
        run(job, &pieces)?;
        self.spoilt = false;
        Ok(())
    }
}
