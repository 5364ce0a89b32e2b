//! The loaded program and libraries, read from their own tables.
//!
//! `dl_iterate_phdr` has a lock of its own, which is never held while a constructor runs, and it
//! leaves `dlerror` alone. So any thread may come here, unlike [`crate::loader`].

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::{ptr, slice};

use elf::abi::{DT_GNU_HASH, DT_HASH, DT_NEEDED, DT_SONAME, DT_STRTAB, DT_SYMTAB, STT_FUNC};
use elf::abi::{DT_VERDEF, DT_VERDEFNUM};
use elf::dynamic::DynamicTable;
use elf::endian::NativeEndian;
use elf::file::Class::ELF64;
use elf::gnu_symver::VerDefIterator;
use elf::hash::{GnuHashTable, SysVHashTable};
use elf::string_table::StringTable;
use elf::symbol::SymbolTable;

pub struct Object<'a> {
    /// Empty for the program.
    pub file: &'a CStr,
    base: usize,
    headers: &'a [libc::Elf64_Phdr],
}

/// Gives `read` the objects in the order of loading. None is unloaded until it returns.
pub fn with_all<T>(read: impl FnOnce(&[Object<'_>]) -> Option<T>) -> Option<T> {
    let (mut read, mut found) = (Some(read), None);
    // The outer walk is there to hold the lock, which is recursive.
    each(&mut |_| {
        if let Some(read) = read.take() {
            let mut all = Vec::new();
            each(&mut |info| {
                // SAFETY: the loader's name and headers, which last as long as the object.
                all.push(unsafe {
                    Object {
                        file: CStr::from_ptr(info.dlpi_name),
                        base: info.dlpi_addr as usize,
                        headers: slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
                    }
                });
            });
            found = read(&all);
        }
    });
    found
}

type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info);

fn each(mut visit: Visit<'_>) {
    unsafe extern "C" fn one(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes an object, and the closure from below.
        unsafe { (*visit.cast::<Visit<'_>>())(&*info) };
        0
    }
    // SAFETY: `one` is given the closure that it expects.
    unsafe { libc::dl_iterate_phdr(Some(one), (&raw mut visit).cast()) };
}

/// The object that the loader would take for a library of this name.
pub fn named<'a>(all: &'a [Object<'a>], name: &[u8]) -> Option<&'a Object<'a>> {
    all.iter().find(|one| {
        one.file.to_bytes() == name
            || one.file_name() == name
            || one.strings(DT_SONAME).any(|soname| soname == name)
    })
}

pub fn is_loaded(name: &CStr) -> bool {
    with_all(|all| named(all, name.to_bytes()).map(drop)).is_some()
}

impl<'a> Object<'a> {
    pub fn file_name(&self) -> &[u8] {
        let mut parts = self.file.to_bytes().rsplit(|&byte| byte == b'/');
        parts.next().unwrap_or_default()
    }

    pub fn segment_at(&self, address: usize) -> Option<Range<usize>> {
        self.segments(libc::PT_LOAD)
            .find(|range| range.contains(&address))
    }

    /// The address of a function that this object itself exports.
    pub fn function(&self, name: &CStr) -> Option<usize> {
        let name = name.to_bytes();
        let symbols = SymbolTable::new(NativeEndian, ELF64, self.table(DT_SYMTAB)?);
        let strings = StringTable::new(self.table(DT_STRTAB)?);
        let found = match self.table(DT_GNU_HASH) {
            Some(hashes) => GnuHashTable::new(NativeEndian, ELF64, hashes)
                .and_then(|hashes| hashes.find(name, &symbols, &strings)),
            None => SysVHashTable::new(NativeEndian, ELF64, self.table(DT_HASH)?)
                .and_then(|hashes| hashes.find(name, &symbols, &strings)),
        };
        let (_, symbol) = found.ok()??;
        (!symbol.is_undefined() && symbol.st_symtype() == STT_FUNC)
            .then(|| self.base.wrapping_add(symbol.st_value as usize))
    }

    /// The last symbol version that it defines. A libcudart has one, which outlasts a renaming.
    pub fn version(&self) -> Option<&[u8]> {
        let count = self.values(DT_VERDEFNUM).next()? as u64;
        let versions = VerDefIterator::new(NativeEndian, ELF64, count, 0, self.table(DT_VERDEF)?);
        let name = versions.last()?.1.next()?.vda_name as usize;
        StringTable::new(self.table(DT_STRTAB)?).get_raw(name).ok()
    }

    /// The first to export `name`, of this object and those that it needs, in `dlsym`'s order.
    pub fn provider(&'a self, all: &'a [Self], name: &CStr) -> Option<&'a Self> {
        let (mut scope, mut searched) = (vec![self], 0);
        while let Some(&object) = scope.get(searched) {
            if object.function(name).is_some() {
                return Some(object);
            }
            for needed in object.strings(DT_NEEDED).filter_map(|one| named(all, one)) {
                if !scope.iter().any(|&known| ptr::eq(known, needed)) {
                    scope.push(needed);
                }
            }
            searched += 1;
        }
        None
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        let wanted = self.headers.iter().filter(move |one| one.p_type == kind);
        wanted.map(|one| {
            let start = self.base.wrapping_add(one.p_vaddr as usize);
            start..start + one.p_memsz as usize
        })
    }

    /// The values that the dynamic section has for `tag`.
    fn values(&self, tag: i64) -> impl Iterator<Item = usize> {
        let sections = self.segments(libc::PT_DYNAMIC);
        sections
            .filter_map(|range| self.bytes_from(range.start)?.get(..range.len()))
            .flat_map(|bytes| DynamicTable::new(NativeEndian, ELF64, bytes))
            .take_while(|entry| entry.d_tag != elf::abi::DT_NULL)
            .filter(move |entry| entry.d_tag == tag)
            .map(|entry| entry.d_val() as usize)
    }

    fn strings(&self, tag: i64) -> impl Iterator<Item = &[u8]> {
        let strings = StringTable::new(self.table(DT_STRTAB).unwrap_or_default());
        self.values(tag)
            .filter_map(move |offset| strings.get_raw(offset).ok())
    }

    fn table(&self, tag: i64) -> Option<&[u8]> {
        // glibc has added the base already, unless the dynamic section is read-only.
        let address = self.values(tag).next()?;
        self.bytes_from(address)
            .or_else(|| self.bytes_from(self.base.wrapping_add(address)))
    }

    /// To the end of the segment, since most tables have no stated size.
    fn bytes_from(&self, address: usize) -> Option<&[u8]> {
        let bytes = self.segment_at(address)?.end - address;
        // SAFETY: the segment is mapped while the object is listed, and its tables do not change.
        Some(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), bytes) })
    }
}
