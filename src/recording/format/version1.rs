//! The segments of format version 1, which holds whole rows one after another.

use super::catalog::{Catalog, Site};
use super::codec::{Undecodable, take_number, take_sized, unzigzag};
use super::model::SiteId;
use super::parts::{self, Key, MAX_ROW_SIZE};
use super::row::Entry;

/// The only kind of row.
const HIT: u64 = 0;
const VALUE_SLOTS: u32 = 4096;

pub(crate) struct RowDecoder {
    body: Vec<u8>,
    position: usize,
    previous: Previous,
}

/// The last of each number that is stored as a step from the one before.
struct Previous {
    seq: u64,
    time_ns: u64,
    id: u64,
    parent: u64,
    values: Vec<u64>,
}

impl Previous {
    fn of(&mut self, key: Key, vcpu: u32) -> Option<&mut u64> {
        match key {
            Key::ID => Some(&mut self.id),
            Key::PARENT => Some(&mut self.parent),
            _ => key.sign().and(self.values.get_mut((key.field()?.0.wrapping_add(vcpu << 6) % VALUE_SLOTS) as usize)),
        }
    }
}

impl RowDecoder {
    pub fn new(body: Vec<u8>) -> Self {
        let previous = Previous { seq: 0, time_ns: 0, id: 0, parent: 0, values: vec![0; VALUE_SLOTS as usize] };
        Self { body, position: 0, previous }
    }

    /// Puts the next row of a known kind and site into `entry`, and returns that site.
    pub fn next<'a>(&mut self, catalog: &'a Catalog, entry: &mut Entry) -> Result<Option<&'a Site>, Undecodable> {
        while self.position < self.body.len() {
            if let Some(site) = self.decode(catalog, entry).ok_or(Undecodable::Malformed)? {
                return Ok(Some(site));
            }
        }
        Ok(None)
    }

    /// `None` if the row is malformed, and `Some(None)` if its kind or site is unknown.
    fn decode<'a>(&mut self, catalog: &'a Catalog, entry: &mut Entry) -> Option<Option<&'a Site>> {
        let (mut rest, previous) = (&self.body[self.position..], &mut self.previous);
        let kind = take_number(&mut rest)?;
        previous.seq = previous.seq.wrapping_add(take_number(&mut rest)?);
        previous.time_ns = previous.time_ns.wrapping_add(take_number(&mut rest)?);
        let input = &mut take_sized(&mut rest)?;
        self.position = self.body.len() - rest.len();
        if kind != HIT {
            return Some(None);
        } else if input.len() > MAX_ROW_SIZE {
            return None;
        }

        (entry.seq, entry.time_ns) = (previous.seq, previous.time_ns);
        let (vcpu, id) = (take_number(input)?.try_into().ok()?, SiteId(take_number(input)?.try_into().ok()?));
        let site = catalog.sites.get(&id);
        entry.row.reset(vcpu, id, site.map_or_else(Default::default, |site| (site.addr, site.place)));
        while !input.is_empty() {
            let key = Key(take_number(input)?);
            let (mut number, bytes) =
                if key.has_bytes() { (0, take_sized(input)?) } else { (take_number(input)?, &[][..]) };
            if let Some(last) = previous.of(key, vcpu) {
                *last = last.wrapping_add(unzigzag(number));
                number = *last;
            }
            parts::add(&mut entry.row, key, number, bytes)?;
        }
        Some(site)
    }
}
