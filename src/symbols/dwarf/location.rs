//! Where a variable is said to be, at each point in the code.

use std::ops::Range;

use gimli::{AttributeValue, DwAt, Operation, RawLocListEntry as Raw, Reader as _, constants as dw};

use super::{Computation, Die, Dwarf, Offset, Operand, Point, Reader};
use crate::expr::Storage;

pub(in crate::symbols) enum Location<'d> {
    Nowhere,
    Constant(Storage<Operand>),
    /// One place for the variable's whole life, which it reaches only in the prologue.
    Fixed(Computation<'d>),
    /// A place for each stretch of code.
    Listed(Vec<(Range<Point>, Computation<'d>)>),
}

impl<'d> Location<'d> {
    /// The entry of a list that holds at `point`.
    pub fn listed_at(&self, point: Point) -> Option<&Computation<'d>> {
        let Self::Listed(list) = self else { return None };
        list.iter().find(|(range, _)| range.contains(&point)).map(|(_, computation)| computation)
    }
}

impl Dwarf {
    pub fn location(&self, variable: Option<Offset>) -> Location<'_> {
        let stated = |die: &Die| die.entry.has_attr(dw::DW_AT_location) || die.entry.has_attr(dw::DW_AT_const_value);
        let Some(die) = variable.and_then(|die| self.die(die)?.origins().find(stated)) else {
            return Location::Nowhere;
        };
        match (die.entry.attr_value(dw::DW_AT_const_value), die.number(dw::DW_AT_const_value)) {
            (Some(AttributeValue::Block(bytes)), _) => Location::Constant(Storage::constant(&bytes)),
            (Some(AttributeValue::Data16(bits)), _) => Location::Constant(Storage::constant(&bits.to_le_bytes())),
            (_, Some(bits)) => Location::Constant(Storage::constant(&bits.to_le_bytes())),
            _ => die.location(dw::DW_AT_location),
        }
    }

    /// The address that the locations in `function` count from.
    pub fn frame_base(&self, function: Offset) -> Location<'_> {
        self.die(function).map_or(Location::Nowhere, |die| die.location(dw::DW_AT_frame_base))
    }
}

impl<'d> Die<'d> {
    pub(super) fn computation(&self, name: DwAt) -> Option<Computation<'d>> {
        Some(self.computed_by(self.entry.attr_value(name)?.exprloc_value()?.0))
    }

    fn computed_by(&self, code: Reader) -> Computation<'d> {
        Computation { code, encoding: self.unit.parsed.encoding(), unit: Some((self.dwarf, self.unit)) }
    }

    /// The address of a variable that has but one.
    pub(super) fn fixed_address(&self) -> Option<u64> {
        match self.computation(dw::DW_AT_location)?.sole_operation()? {
            Operation::Address { address } => Some(address),
            Operation::AddressIndex { index } => self.unit.reader().address(index).ok(),
            _ => None,
        }
    }

    fn location(&self, name: DwAt) -> Location<'d> {
        let listed = || self.list(name).map_or(Location::Nowhere, Location::Listed);
        self.computation(name).map_or_else(listed, Location::Fixed)
    }

    /// gimli leaves out the entries that cover no instruction, but a view may lie in one.
    fn list(&self, name: DwAt) -> Option<Vec<(Range<Point>, Computation<'d>)>> {
        let unit = self.unit.reader();
        let mut entries = unit.raw_locations(unit.attr_locations_offset(self.entry.attr_value(name)?).ok()??).ok()?;
        let (mut views, mut base, mut list) = (self.views(), unit.low_pc, Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            let indexed = |index| unit.address(index).ok();
            let (begin, end, data) = match entry {
                Raw::BaseAddress { addr } => {
                    base = addr;
                    continue;
                }
                Raw::BaseAddressx { addr } => {
                    base = indexed(addr)?;
                    continue;
                }
                Raw::AddressOrOffsetPair { begin, end, data } | Raw::OffsetPair { begin, end, data } => {
                    (base.wrapping_add(begin), base.wrapping_add(end), data)
                }
                Raw::StartxEndx { begin, end, data } => (indexed(begin)?, indexed(end)?, data),
                Raw::StartxLength { begin, length, data } => {
                    (indexed(begin)?, indexed(begin)?.wrapping_add(length), data)
                }
                Raw::StartEnd { begin, end, data } => (begin, end, data),
                Raw::StartLength { begin, length, data } => (begin, begin.wrapping_add(length), data),
                Raw::DefaultLocation { .. } => continue,
            };
            let mut next_view = || views.as_mut().and_then(|views| views.read_uleb128_u32().ok()).unwrap_or(0);
            let [begin, end] = [begin, end].map(|addr| Point { addr, view: next_view() });
            list.push((begin..end, self.computed_by(data.0)));
        }
        Some(list)
    }

    /// The two views of each entry in this variable's list.
    fn views(&self) -> Option<Reader> {
        let offset = self.entry.attr_value_raw(dw::DW_AT_GNU_locviews)?.offset_value()?;
        // gimli shows these two sections in no other way: `.debug_loc`, then `.debug_loclists`.
        let mut sections = Vec::new();
        self.unit.sections.locations.borrow(|section| sections.push(section.clone()));
        let mut views = sections.into_iter().nth(usize::from(self.unit.parsed.header.version() >= 5))?;
        views.skip(offset).ok().map(|()| views)
    }
}
