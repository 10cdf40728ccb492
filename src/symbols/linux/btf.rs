//! The BPF Type Format, in which a kernel carries its own types.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::int;

const MAGIC_AND_VERSION: &[u8] = &[0x9f, 0xeb, 1];
const MAX_NAME: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Int,
    Pointer,
    Array,
    Struct,
    Union,
    Enum,
    Forward,
    Typedef,
    Qualifier(&'static str),
    Function,
    Prototype,
    Float,
    /// An attribute on a type, which changes nothing about it.
    Tag,
    Enum64,
    Other,
}

/// The types of a kernel, or those that a module adds.
pub(in crate::symbols) struct Btf {
    /// Its ids and string offsets come before these.
    base: Option<Arc<Btf>>,
    words: Vec<u32>,
    strings: Vec<u8>,
    /// Where each entry starts in `words`.
    starts: Vec<u32>,
    /// Functions, structs and unions.
    by_name: OnceLock<FxHashMap<Box<[u8]>, Vec<u32>>>,
}

#[derive(Clone, Copy)]
pub(super) struct Entry<'b> {
    pub kind: Kind,
    pub name: u32,
    /// Means that a record has bit fields, an enum is signed, or a forward declaration is of a union.
    pub flag: bool,
    /// A size or the id of another entry, by kind.
    pub operand: u32,
    pub rest: &'b [u32],
}

impl<'b> Entry<'b> {
    const HEAD: usize = 3;

    fn parse(words: &'b [u32]) -> Option<Self> {
        let (&[name, info, operand], rest) = words.split_first_chunk()?;
        let count = info as u16 as usize;
        let (kind, length) = match info >> 24 & 0x1f {
            1 => (Kind::Int, 1),
            2 => (Kind::Pointer, 0),
            3 => (Kind::Array, 3),
            4 => (Kind::Struct, 3 * count),
            5 => (Kind::Union, 3 * count),
            6 => (Kind::Enum, 2 * count),
            7 => (Kind::Forward, 0),
            8 => (Kind::Typedef, 0),
            9 => (Kind::Qualifier("volatile"), 0),
            10 => (Kind::Qualifier("const"), 0),
            11 => (Kind::Qualifier("restrict"), 0),
            12 => (Kind::Function, 0),
            13 => (Kind::Prototype, 2 * count),
            14 | 17 => (Kind::Other, 1),
            15 => (Kind::Other, 3 * count),
            16 => (Kind::Float, 0),
            18 => (Kind::Tag, 0),
            19 => (Kind::Enum64, 3 * count),
            _ => return None,
        };
        Some(Self { kind, name, flag: info >> 31 != 0, operand, rest: rest.get(..length)? })
    }
}

impl Btf {
    pub fn parse(section: &[u8], base: Option<Arc<Self>>) -> Option<Self> {
        let field = |at| int::<4>(section, at).map(|number| number as usize);
        let body = section.get(field(4)?..).filter(|_| section.starts_with(MAGIC_AND_VERSION))?;
        let part = |at| body.get(field(at)?..)?.get(..field(at + 4)?);
        let words: Vec<_> = part(8)?.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
        let (mut starts, mut at) = (Vec::new(), 0);
        while at < words.len() {
            starts.push(at as u32);
            at += Entry::HEAD + Entry::parse(&words[at..])?.rest.len();
        }
        Some(Self { base, words, strings: part(16)?.into(), starts, by_name: OnceLock::new() })
    }

    /// Id 0 is `void`.
    fn first_id(&self) -> u32 {
        self.base.as_ref().map_or(1, |base| base.first_id() + base.starts.len() as u32)
    }

    pub(super) fn entry(&self, id: u32) -> Option<Entry<'_>> {
        match id.checked_sub(self.first_id()) {
            Some(index) => Entry::parse(&self.words[*self.starts.get(index as usize)? as usize..]),
            None => self.base.as_ref()?.entry(id),
        }
    }

    fn bytes(&self, offset: u32) -> &[u8] {
        let inherited = self.base.as_ref().map_or(&[][..], |base| &base.strings);
        let rest = match (offset as usize).checked_sub(inherited.len()) {
            Some(own) => self.strings.get(own..).unwrap_or_default(),
            None => &inherited[offset as usize..],
        };
        rest[..rest.len().min(MAX_NAME)].split(|byte| *byte == 0).next().unwrap_or_default()
    }

    pub(super) fn string(&self, offset: u32) -> String {
        String::from_utf8_lossy(self.bytes(offset)).into_owned()
    }

    /// The ids of the functions, structs or unions called `name`. A module's own hide the kernel's.
    pub(super) fn named(&self, name: &str, kinds: &[Kind]) -> Vec<u32> {
        let by_name = self.by_name.get_or_init(|| {
            let mut by_name = FxHashMap::<_, Vec<_>>::default();
            for id in (self.first_id()..).take(self.starts.len()) {
                if let Some(Entry { kind: Kind::Function | Kind::Struct | Kind::Union, name, .. }) = self.entry(id) {
                    by_name.entry(self.bytes(name).into()).or_default().push(id);
                }
            }
            by_name
        });
        let is_wanted = |id: &u32| self.entry(*id).is_some_and(|entry| kinds.contains(&entry.kind));
        let own: Vec<_> = by_name.get(name.as_bytes()).into_iter().flatten().copied().filter(is_wanted).collect();
        match &self.base {
            // A kernel's function says nothing about a module's of the same name.
            Some(base) if own.is_empty() && !kinds.contains(&Kind::Function) => base.named(name, kinds),
            _ => own,
        }
    }
}
