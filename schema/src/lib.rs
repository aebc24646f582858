//! The Thrift contract as Rust types, and the signature of each method.
//! Knows nothing of I/O or policy.

#[allow(unused_imports, clippy::all)]
#[rustfmt::skip]
mod generated;
pub mod message;
pub mod methods;
mod wire;

pub use generated::*;
pub use wire::{Wire, decode, encode};

/// The versions of the link's protocol that this build speaks.
pub const PROTOCOLS: std::ops::RangeInclusive<i32> = 1..=1;

impl Captured {
    /// Up to `limit` bytes that follow one another, from `offset` or the first kept byte after it.
    pub fn slice(&self, offset: i64, limit: usize) -> OutputSlice {
        slice_output(&self.head, &self.tail, self.total, offset, limit)
    }
}

/// As [`Captured::slice`], on borrowed parts.
pub fn slice_output(head: &[u8], tail: &[u8], total: i64, offset: i64, limit: usize) -> OutputSlice {
    let tail_start = total - tail.len() as i64;
    let offset = offset.clamp(0, total);
    let (offset, bytes) = match head.get(offset as usize..) {
        Some(rest) if !rest.is_empty() => (offset, rest),
        _ => (offset.max(tail_start), &tail[(offset - tail_start).max(0) as usize..]),
    };
    OutputSlice { offset, data: bytes[..bytes.len().min(limit)].to_vec(), total }
}

impl Reinstruct {
    /// A result for the execution that `instruct` asked for, without echoing its parameters.
    pub fn answering(instruct: &Instruct, ending: Ending) -> Self {
        Self { ins: Some(instruct.without_parameters()), ending: Some(ending), ..Default::default() }
    }

    pub fn kept_bytes(&self) -> usize {
        self.stdout.iter().chain(&self.stderr).map(|kept| kept.head.len() + kept.tail.len()).sum()
    }

    pub fn execution_id(&self) -> &str {
        self.ins.as_ref().map_or("", Instruct::execution_id)
    }
}

impl Instruct {
    pub fn without_parameters(&self) -> Self {
        Self {
            instruct: self.instruct.clone(),
            id: self.id.clone(),
            job_id: self.job_id.clone(),
            slot: self.slot.clone(),
            module_version: self.module_version.clone(),
            ..Self::default()
        }
    }

    pub fn execution_id(&self) -> &str {
        self.id.as_deref().unwrap_or_default()
    }

    /// Its slot, if the host fired it by itself.
    pub fn own_slot(&self) -> Option<&Slot> {
        self.slot.as_ref().filter(|slot| slot.ticket.is_some())
    }
}

impl ReleaseKey {
    pub fn pairs(chain: &[Self]) -> Vec<(&str, &str)> {
        chain.iter().map(|link| (&*link.public_key, &*link.signature)).collect()
    }
}
