//! Systems on which files are read and written by the plain calls alone.

use std::fs::File;
use std::io;

use crate::runtime::Runtime;

/// There is no asking, so reads cover whole pages in case they must.
pub fn is_direct(_: &File) -> bool {
    true
}

pub struct FileSystem;

impl FileSystem {
    pub fn of(_: &File) -> Self {
        Self
    }

    pub fn gains_by_mapping(&self, _: &File) -> bool {
        false
    }

    pub fn is_local(&self) -> bool {
        false
    }
}

pub fn identify(_: &File) -> Option<(u64, u64)> {
    None
}

pub fn length(file: &File) -> Option<u64> {
    Some(file.metadata().ok()?.len())
}

pub fn lengthen(_: &dyn Runtime, _: &File, _offset: u64, _bytes: usize) -> bool {
    false
}

pub fn is_erased(_: &File, _offset: u64) -> bool {
    false
}

pub fn at_any_alignment(_: &File, call: impl Fn() -> io::Result<usize>) -> io::Result<usize> {
    call()
}

pub enum Reopened {}

impl Reopened {
    pub fn new(_: &File) -> Option<Self> {
        None
    }

    pub fn file(&self) -> &File {
        match *self {}
    }
}

pub enum Mapping {}

impl Mapping {
    pub fn to_read(_: &dyn Runtime, _: &File) -> Option<Self> {
        None
    }

    pub fn to_write(_: &dyn Runtime, _: &File, _end: u64) -> Option<Self> {
        None
    }

    pub unsafe fn read(&self, _: &File, _ranges: &[(u64, usize)], _to: usize) -> bool {
        match *self {}
    }

    pub fn write(&self, _: &dyn Runtime, _offset: u64, _bytes: &[u8]) -> bool {
        match *self {}
    }
}
