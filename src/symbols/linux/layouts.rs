//! The layouts of the tables that list places in the kernel's code. They differ between versions and configurations.
//!
//! A layout is taken only if every entry makes sense in it, and BTF has nothing against it. A module's are its kernel's.

use super::btf::Btf;
use super::{Section, int, relative};
use crate::addr::VirtAddr;

/// Of an entry. Each starts with the distance to a place in code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Layout {
    /// In bytes.
    pub size: usize,
    /// The offset of the member that [`Table`] names.
    pub member: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::symbols) enum Table {
    /// Static keys: `target` is where the nop may come to jump.
    Jumps,
    /// `fixup` is where a fault leads.
    Exceptions,
    /// `flags` tells a warning from a crash.
    Bugs,
    /// `instrlen` is the length of the place, and the next byte that of its replacement.
    Alternatives,
}

struct Description {
    section: &'static str,
    structure: &'static str,
    member: &'static str,
    /// The size and the member's offset, in each layout that Linux has had.
    layouts: &'static [(usize, usize)],
}

impl Table {
    const ALL: [Self; 4] = [Self::Jumps, Self::Exceptions, Self::Bugs, Self::Alternatives];

    fn describe(self) -> Description {
        let (section, structure, member, layouts): (_, _, _, &[_]) = match self {
            Self::Jumps => ("__jump_table", "jump_entry", "target", &[(16, 4)]),
            Self::Exceptions => ("__ex_table", "exception_table_entry", "fixup", &[(12, 4)]),
            // With and without a file and line, and since 6.19 with a format.
            Self::Bugs => ("__bug_table", "bug_entry", "flags", &[(12, 10), (16, 14), (8, 4), (12, 8)]),
            // Up to 5.12 an entry ends with the length of the padding, and since 6.3 it has flags.
            Self::Alternatives => (".altinstructions", "alt_instr", "instrlen", &[(12, 10), (13, 10), (14, 12)]),
        };
        Description { section, structure, member, layouts }
    }

    fn fits(self, layout: Layout, table: Section, is_code: impl Fn(VirtAddr) -> bool) -> bool {
        let leads_to_code = |at| entries(table, layout).all(|entry| relative(entry, at).is_some_and(&is_code));
        let has_member = || match self {
            Self::Jumps | Self::Exceptions => leads_to_code(layout.member),
            // Padding is zero throughout.
            Self::Bugs | Self::Alternatives => {
                entries(table, layout).any(|entry| int::<2>(entry.1, layout.member) != Some(0))
            }
        };
        table.1.len().is_multiple_of(layout.size) && leads_to_code(0) && has_member()
    }
}

fn entries((start, bytes): Section<'_>, layout: Layout) -> impl Iterator<Item = Section<'_>> {
    bytes.chunks_exact(layout.size).enumerate().map(move |(index, entry)| (start + (index * layout.size) as u64, entry))
}

/// The tables that a kernel has, each with its layout if that is known.
#[derive(Clone, Default)]
pub(in crate::symbols) struct Layouts(Vec<(Table, Option<Layout>)>);

impl Layouts {
    pub fn recognise<'s>(
        section: impl Fn(&str) -> Section<'s>,
        is_code: impl Fn(VirtAddr) -> bool,
        btf: Option<&Btf>,
    ) -> Self {
        let recognise = |table: Table| {
            let Description { section: name, structure, member, layouts } = table.describe();
            let found = Some(section(name)).filter(|(_, bytes)| !bytes.is_empty())?;
            let layouts = layouts.iter().map(|&(size, member)| Layout { size, member });
            let mut possible = layouts
                .filter(|layout| btf.is_none_or(|btf| btf.allows(structure, layout.size, member, layout.member)));
            Some((table, possible.find(|layout| table.fits(*layout, found, &is_code))))
        };
        Self(Table::ALL.into_iter().filter_map(recognise).collect())
    }

    pub fn of(&self, table: Table) -> Option<Layout> {
        self.0.iter().find(|(known, _)| *known == table)?.1
    }

    /// The sections whose layout is none of those known.
    pub fn unknown(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().filter(|(_, layout)| layout.is_none()).map(|(table, _)| table.describe().section)
    }

    /// The entries of `table`, each with the offset of its member. There are none if the layout is unknown.
    pub fn entries<'s>(
        &self,
        table: Table,
        section: impl Fn(&str) -> Section<'s>,
    ) -> impl Iterator<Item = (Section<'s>, usize)> {
        let found = section(table.describe().section);
        self.of(table).into_iter().flat_map(move |layout| entries(found, layout).map(move |it| (it, layout.member)))
    }
}
