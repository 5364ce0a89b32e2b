//! Pinned and device memory: one map of ranges, and who is using each.

use std::alloc::{self, Layout};
use std::collections::{BTreeMap, HashMap};
use std::ptr;
use std::sync::Arc;

use super::machine::{Locked, State, new_handle};
use super::mapping;
use super::queue::{self, Marker};
use super::report::ViolationKind;
use crate::error::CudaError;
use crate::os::SMALL_PAGE;
use crate::runtime::{Direction, RawContext, RawStream, Status};

// `cudaHostAlloc` and `cudaHostRegister` agree on these two.
const PORTABLE: u32 = 1;
const MAPPED: u32 = 2;
const WRITE_COMBINED: u32 = 4;
const READ_ONLY: u32 = 8;

/// How far apart the driver puts small blocks.
const ALIGNMENT: usize = 512;
/// The driver refuses one registration of this size.
const TOO_LARGE: u64 = 512 << 30;
const GARBAGE: u8 = 0xa5;
/// A large block is dirtied this far from each end, so that its middle costs nothing until used.
const GARBAGE_BYTES: usize = 4 << 20;

/// Heap memory that stands in for the driver's.
struct HeapMemory {
    base: usize,
    layout: Layout,
}

impl HeapMemory {
    fn new(bytes: usize) -> Status<Self> {
        // Aligning by hand lets the allocator hand out zero pages without touching them.
        let layout = Layout::array::<u8>(bytes.saturating_add(ALIGNMENT))
            .map_err(|_| CudaError::MemoryAllocation)?;
        // SAFETY: the layout has at least `ALIGNMENT` bytes.
        let base = unsafe { alloc::alloc_zeroed(layout) };
        if base.is_null() {
            return Err(CudaError::MemoryAllocation);
        }
        let dirty = layout.size().min(GARBAGE_BYTES);
        // SAFETY: both runs lie within the allocation, since `dirty` is at most its size.
        unsafe {
            base.write_bytes(GARBAGE, dirty);
            base.add(layout.size() - dirty).write_bytes(GARBAGE, dirty);
        }
        let base = base.expose_provenance();
        Ok(Self { base, layout })
    }

    fn address(&self) -> usize {
        self.base.next_multiple_of(ALIGNMENT)
    }

    fn bytes(&self) -> usize {
        self.layout.size() - ALIGNMENT
    }
}

impl Drop for HeapMemory {
    fn drop(&mut self) {
        // SAFETY: `new` allocated `base` with this layout.
        unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(self.base), self.layout) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Allocated,
    Registered,
    Device { ordinal: usize },
}

pub(super) struct Region {
    pub start: usize,
    pub bytes: usize,
    pub kind: Kind,
    pub context: RawContext,
    /// A free was called, though its turn may not have come.
    pub free_called: bool,
    id: usize,
    flags: u32,
    block: Option<HeapMemory>,
    /// Passed when a stream-ordered allocation's turn comes.
    born: Option<Arc<Marker>>,
    /// No more work may start on it.
    released: bool,
    /// Work that is queued or running.
    claims: usize,
    running: usize,
}

impl Region {
    pub fn is_device(&self) -> bool {
        matches!(self.kind, Kind::Device { .. })
    }

    pub fn is_read_only(&self) -> bool {
        self.flags & READ_ONLY != 0
    }

    /// As `cudaHostGetFlags` gives them.
    pub fn host_flags(&self) -> u32 {
        self.flags | MAPPED
    }

    /// Names the region for work on `bytes` at `address`, which must not run past its end.
    pub fn claim(&self, address: usize, bytes: usize) -> Status<Claim> {
        if bytes > self.start + self.bytes - address {
            return Err(CudaError::InvalidValue);
        }
        Ok(self.whole())
    }

    fn whole(&self) -> Claim {
        Claim {
            start: self.start,
            id: self.id,
        }
    }
}

/// Names a region, and no later one at the same address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    start: usize,
    id: usize,
}

#[derive(Default)]
pub(super) struct Memory {
    regions: BTreeMap<usize, Region>,
    /// Bytes in use on each device, and under `None` those pinned.
    used: HashMap<Option<usize>, usize>,
    /// The pinned block freed last, which comes back as it was left.
    spare: Option<HeapMemory>,
}

fn account(kind: Kind) -> Option<usize> {
    match kind {
        Kind::Device { ordinal } => Some(ordinal),
        _ => None,
    }
}

impl Memory {
    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.values()
    }

    /// The region that holds `address`, if `context` knows of it.
    pub fn find(&self, context: RawContext, address: usize) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        let known = region.is_device() || region.context == context || region.flags & PORTABLE != 0;
        (known && !region.released && address - region.start < region.bytes).then_some(region)
    }

    pub fn claim_device(&self, context: RawContext, address: usize, bytes: usize) -> Status<Claim> {
        let region = self.find(context, address).filter(|r| r.is_device());
        region.ok_or(CudaError::InvalidValue)?.claim(address, bytes)
    }

    fn get(&self, claim: Claim) -> Option<&Region> {
        self.regions.get(&claim.start).filter(|r| r.id == claim.id)
    }

    /// Where the region was, if it has been released.
    pub fn gone(&self, claim: Claim) -> Option<usize> {
        let is_gone = self.get(claim).is_none_or(|region| region.released);
        is_gone.then_some(claim.start)
    }

    fn update(&mut self, claims: &[Claim], change: impl Fn(&mut Region)) {
        for claim in claims {
            let region = self.regions.get_mut(&claim.start);
            region.filter(|r| r.id == claim.id).map(&change);
        }
    }

    pub fn queued(&mut self, claims: &[Claim]) {
        self.update(claims, |region| region.claims += 1);
    }

    pub fn started(&mut self, claims: &[Claim]) {
        self.update(claims, |region| region.running += 1);
    }

    pub fn ended(&mut self, claims: &[Claim], ran: bool) {
        self.update(claims, |region| {
            region.claims -= 1;
            region.running -= usize::from(ran);
        });
    }
}

impl State {
    fn check_room(&self, kind: Kind, bytes: usize) -> Status {
        let limit = match kind {
            Kind::Device { .. } => self.options.device_memory,
            _ => self.options.pinned_limit,
        };
        let used = self.memory.used.get(&account(kind)).copied().unwrap_or(0);
        if bytes > limit - used {
            return Err(CudaError::MemoryAllocation);
        }
        Ok(())
    }

    fn insert(
        &mut self,
        context: RawContext,
        kind: Kind,
        start: usize,
        bytes: usize,
    ) -> &mut Region {
        *self.memory.used.entry(account(kind)).or_default() += bytes;
        let region = Region {
            start,
            bytes,
            kind,
            context,
            free_called: false,
            id: new_handle(),
            flags: 0,
            block: None,
            born: None,
            released: false,
            claims: 0,
            running: 0,
        };
        self.memory.regions.entry(start).or_insert(region)
    }

    /// Whether a live context knows the region. Pinned memory that is portable outlives its own.
    pub fn is_reachable(&self, region: &Region) -> bool {
        let any_alive = || self.contexts.values().any(|other| other.fault.is_none());
        self.alive(region.context).is_ok() || (region.flags & PORTABLE != 0 && any_alive())
    }

    /// The heap can only hand out registered addresses if their owner freed them unregistered.
    fn evict_stale(&mut self, start: usize, bytes: usize) {
        while let Some((_, stale)) = self.memory.regions.range(..start + bytes).next_back()
            && stale.start + stale.bytes > start
        {
            let claim = stale.whole();
            if self.is_reachable(stale) {
                self.violate(ViolationKind::UnmappedWhileRegistered, claim.start);
            }
            self.remove(claim);
        }
    }

    fn remove(&mut self, claim: Claim) {
        if self.memory.get(claim).is_some()
            && let Some(region) = self.memory.regions.remove(&claim.start)
        {
            *self.memory.used.entry(account(region.kind)).or_default() -= region.bytes;
            if region.kind == Kind::Allocated {
                self.memory.spare = region.block;
            }
        }
    }

    fn allocate(&mut self, context: RawContext, kind: Kind, bytes: usize) -> Status<&mut Region> {
        self.check_room(kind, bytes)?;
        let fits = |spare: &mut HeapMemory| kind == Kind::Allocated && spare.bytes() == bytes;
        let block = match self.memory.spare.take_if(fits) {
            Some(spare) => spare,
            None => HeapMemory::new(bytes)?,
        };
        self.evict_stale(block.address(), bytes);
        let region = self.insert(context, kind, block.address(), bytes);
        region.block = Some(block);
        Ok(region)
    }

    pub fn host_alloc(&mut self, context: RawContext, bytes: usize, flags: u32) -> Status<usize> {
        if flags & !(PORTABLE | MAPPED | WRITE_COMBINED) != 0 {
            return Err(CudaError::InvalidValue);
        }
        if bytes == 0 {
            return Ok(0);
        }
        let region = self.allocate(context, Kind::Allocated, bytes)?;
        region.flags = flags;
        Ok(region.start)
    }

    pub fn device_alloc(
        &mut self,
        context: RawContext,
        bytes: usize,
        born: Option<Arc<Marker>>,
    ) -> Status<usize> {
        if bytes == 0 {
            return Ok(0);
        }
        let ordinal = self.contexts[&context].ordinal;
        let region = self.allocate(context, Kind::Device { ordinal }, bytes)?;
        region.born = born;
        Ok(region.start)
    }

    /// Claims both sides of a copy, the device's first, and says whether the call has to wait.
    pub fn claim_copy(
        &self,
        stream: RawStream,
        direction: Direction,
        (host, host_bytes): (usize, usize),
        (device, device_bytes): (usize, usize),
    ) -> Status<(Vec<Claim>, bool)> {
        let context = self.streams[&stream].context;
        let device = self.memory.claim_device(context, device, device_bytes)?;
        match self.memory.find(context, host) {
            Some(r) if r.is_device() || (r.is_read_only() && direction == Direction::Down) => {
                Err(CudaError::InvalidValue)
            }
            Some(region) => Ok((vec![device, region.claim(host, host_bytes)?], false)),
            None => Ok((vec![device], !self.options.pageable_access)),
        }
    }

    /// Accepts a free of the block that starts at `address`, of pinned or of device memory.
    pub fn accept_free(&mut self, address: usize, device: bool) -> Status<Claim> {
        let region = self.memory.regions.get_mut(&address);
        let region = region
            .filter(|r| r.block.is_some() && r.is_device() == device && !r.free_called)
            .ok_or(CudaError::InvalidValue)?;
        region.free_called = true;
        Ok(region.whole())
    }

    pub fn accept_unregister(&mut self, context: RawContext, address: usize) -> Status<Claim> {
        let claim = match self.memory.find(context, address) {
            Some(r) if r.kind != Kind::Registered || r.start != address => {
                return Err(CudaError::InvalidValue);
            }
            Some(region) if !region.free_called => region.whole(),
            None if address == 0 => return Err(CudaError::InvalidValue),
            _ => return Err(CudaError::HostMemoryNotRegistered),
        };
        self.check_mapped(claim);
        self.memory.update(&[claim], |r| r.free_called = true);
        Ok(claim)
    }

    fn check_mapped(&mut self, claim: Claim) -> bool {
        let gone = |r: &Region| r.kind == Kind::Registered && !mapping::is_mapped(r.start, r.bytes);
        let gone = self.memory.get(claim).is_some_and(gone);
        if gone {
            self.violate(ViolationKind::UnmappedWhileRegistered, claim.start);
        }
        !gone
    }

    /// Whether work whose turn has come may touch the region.
    pub fn may_touch(&mut self, claim: Claim) -> bool {
        // A release in flight was reported when it happened.
        let Some(region) = self.memory.get(claim).filter(|region| !region.released) else {
            return false;
        };
        if region.born.as_ref().is_some_and(|born| !born.has_passed()) {
            self.violate(ViolationKind::UsedBeforeAllocation, claim.start);
            return false;
        }
        self.check_mapped(claim)
    }
}

impl Locked<'_> {
    pub fn host_register(
        &mut self,
        context: RawContext,
        address: usize,
        bytes: usize,
        flags: u32,
    ) -> Status {
        let read_only = flags & READ_ONLY != 0;
        if !self.options.host_register || (read_only && !self.options.read_only_register) {
            return Err(CudaError::NotSupported);
        }
        let end = address.checked_add(bytes).ok_or(CudaError::InvalidValue)?;
        let has_unknown_flags = flags & !(PORTABLE | MAPPED | READ_ONLY) != 0;
        if address == 0 || bytes == 0 || bytes as u64 >= TOO_LARGE || has_unknown_flags {
            return Err(CudaError::InvalidValue);
        }
        let can_pin = self.unlocked(|| mapping::can_pin(address, bytes, !read_only));
        let last = self.memory.regions.range(..end).next_back();
        match last.filter(|(start, region)| *start + region.bytes > address) {
            Some((_, region)) if region.kind == Kind::Registered => {
                return Err(CudaError::HostMemoryAlreadyRegistered);
            }
            None if can_pin => {}
            _ => return Err(CudaError::InvalidValue),
        }
        // One page cannot be pinned both read-only and writable.
        let pages = address / SMALL_PAGE * SMALL_PAGE..end.next_multiple_of(SMALL_PAGE);
        let below = self.memory.regions.range(..pages.end).rev();
        if below
            .take_while(|(start, region)| *start + region.bytes > pages.start)
            .any(|(_, region)| {
                region.kind == Kind::Registered && (region.flags ^ flags) & READ_ONLY != 0
            })
        {
            return Err(CudaError::InvalidValue);
        }
        self.check_room(Kind::Registered, bytes)?;
        self.insert(context, Kind::Registered, address, bytes).flags = flags;
        Ok(())
    }

    pub fn free_now(&mut self, context: RawContext, address: usize, device: bool) -> Status {
        if address == 0 {
            return Ok(());
        }
        let claim = self.accept_free(address, device)?;
        self.release_now(context, claim)
    }

    /// Carries out a synchronous free or unregister, after the stall if the machine has one.
    pub fn release_now(&mut self, context: RawContext, claim: Claim) -> Status {
        if self.options.stalling_releases && !queue::in_kernel() {
            self.stalls += 1;
            self.wait_until(|state| {
                let mut streams = state.streams.values();
                streams.all(|stream| stream.context != context || stream.is_idle())
            });
            self.stalls -= 1;
            self.machine.wake();
            self.alive(context)?;
        }
        self.release(claim);
        Ok(())
    }

    /// Forgets a region. Work that is touching it ends first; work that has not begun never will.
    pub fn release(&mut self, claim: Claim) {
        if self.memory.get(claim).is_some_and(|r| r.claims > 0) {
            self.violate(ViolationKind::ReleasedInFlight, claim.start);
        }
        self.memory.update(&[claim], |r| r.released = true);
        if !queue::in_kernel() {
            self.wait_until(|state| state.memory.get(claim).is_none_or(|r| r.running == 0));
        }
        self.remove(claim);
    }
}
