//! The BPF Type Format, in which a kernel carries its own types.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::int;

const MAGIC_AND_VERSION: &[u8] = &[0x9f, 0xeb, 1];
const MAX_NAME: usize = 512;
const FORWARD: u32 = 7;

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
    Variable,
    Other,
}

/// The types of a kernel, or those that a module adds.
pub(in crate::symbols) struct Btf {
    /// For split BTF, the kernel's, whose type ids and string offsets come first.
    base: Option<Arc<Btf>>,
    words: Vec<u32>,
    strings: Vec<u8>,
    /// Where each entry starts in `words`.
    starts: Vec<u32>,
    /// Functions, variables and types.
    by_name: OnceLock<FxHashMap<Box<[u8]>, Vec<u32>>>,
}

/// A `struct btf_type`, and the words that follow it.
#[derive(Clone, Copy)]
pub(super) struct Entry<'b> {
    pub kind: Kind,
    pub name: u32,
    /// `kind_flag`: a struct has bit fields, an enum is signed, or a forward declaration is of a union.
    pub flag: bool,
    /// A size or the id of another entry, by kind.
    pub operand: u32,
    pub rest: &'b [u32],
}

impl<'b> Entry<'b> {
    const HEAD: usize = 3;

    fn parse(words: &'b [u32]) -> Option<Self> {
        let (&[name, info, operand], rest) = words.split_first_chunk()?;
        let count = (info & 0xff_ffff) as usize;
        let (kind, length) = match info >> 24 & 0x7f {
            1 => (Kind::Int, 1),
            2 => (Kind::Pointer, 0),
            3 => (Kind::Array, 3),
            4 => (Kind::Struct, 3 * count),
            5 => (Kind::Union, 3 * count),
            6 => (Kind::Enum, 2 * count),
            FORWARD => (Kind::Forward, 0),
            8 => (Kind::Typedef, 0),
            9 => (Kind::Qualifier("volatile"), 0),
            10 => (Kind::Qualifier("const"), 0),
            11 => (Kind::Qualifier("restrict"), 0),
            12 => (Kind::Function, 0),
            13 => (Kind::Prototype, 2 * count),
            14 => (Kind::Variable, 1),
            17 => (Kind::Other, 1),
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
    pub fn parse(section: &[u8]) -> Option<Self> {
        let field = |at| int::<4>(section, at).map(|number| number as usize);
        let body = section.get(field(4)?..).filter(|_| section.starts_with(MAGIC_AND_VERSION))?;
        let part = |at| body.get(field(at)?..)?.get(..field(at + 4)?);
        let words: Vec<_> = part(8)?.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
        let (mut starts, mut at) = (Vec::new(), 0);
        while at < words.len() {
            starts.push(at as u32);
            at += Entry::HEAD + Entry::parse(&words[at..])?.rest.len();
        }
        Some(Self { base: None, words, strings: part(16)?.into(), starts, by_name: OnceLock::new() })
    }

    /// A module's types: split BTF on top of its `kernel`'s or of a `distilled` base (`.BTF.base`), or complete BTF.
    pub(super) fn of_module(section: &[u8], distilled: Option<&[u8]>, kernel: Option<Arc<Self>>) -> Option<Self> {
        let own = Self::parse(section)?;
        let (mut whole, base_count) = match distilled {
            Some(distilled) => {
                let mut whole = Self::parse(distilled)?;
                let base_count = whole.starts.len();
                whole.starts.extend(own.starts.iter().map(|start| start + whole.words.len() as u32));
                whole.words.extend(own.words);
                whole.strings.extend(own.strings);
                (whole, base_count)
            }
            // Split BTF leaves the empty string to its base.
            None if own.strings.first() == Some(&0) => (own, 0),
            None => return Some(Self { base: Some(kernel?), ..own }),
        };
        if let Some(kernel) = kernel {
            whole.append_to(kernel, base_count);
        }
        Some(whole)
    }

    /// Turns complete BTF into split BTF on top of `kernel`. The first `base_count` types are a distilled base, whose
    /// structs have no members: each becomes a forward declaration of the kernel's.
    fn append_to(&mut self, kernel: Arc<Self>, base_count: usize) {
        let (ids, strings) = (kernel.starts.len() as u32, kernel.strings.len() as u32);
        let add = |word: &mut u32, shift: u32| *word = if *word == 0 { 0 } else { word.wrapping_add(shift) };
        for (index, start) in self.starts.iter().map(|start| *start as usize).enumerate() {
            let Some(Entry { kind, name, rest, .. }) = Entry::parse(&self.words[start..]) else { continue };
            let is_distilled = index < base_count && rest.is_empty() && matches!(kind, Kind::Struct | Kind::Union);
            let is_kernels = is_distilled && kernel.named(&self.string(name), &[Kind::Struct, Kind::Union]).len() == 1;
            let (operand, item): (u32, &[u32]) = match kind {
                Kind::Pointer | Kind::Typedef | Kind::Qualifier(_) | Kind::Tag | Kind::Function => (ids, &[]),
                Kind::Variable => (ids, &[0]),
                Kind::Prototype => (ids, &[strings, ids]),
                Kind::Array => (0, &[ids, ids, 0]),
                Kind::Struct | Kind::Union => (0, &[strings, ids, 0]),
                Kind::Enum => (0, &[strings, 0]),
                Kind::Enum64 => (0, &[strings, 0, 0]),
                Kind::Int | Kind::Forward | Kind::Float | Kind::Other => (0, &[]),
            };
            let end = start + Entry::HEAD + rest.len();
            let shifts = [strings, 0, operand].into_iter().chain(item.iter().copied().cycle());
            self.words[start..end].iter_mut().zip(shifts).for_each(|(word, shift)| add(word, shift));
            if is_kernels {
                self.words[start + 1] = FORWARD << 24 | u32::from(kind == Kind::Union) << 31;
            }
        }
        self.base = Some(kernel);
    }

    /// Whether `structure` may have `size` bytes and `member` at `offset`. It may, if it is not described.
    pub(super) fn allows(&self, structure: &str, size: usize, member: &str, offset: usize) -> bool {
        let is_member =
            |&[name, _, place]: &[u32; 3]| self.bytes(name) == member.as_bytes() && place as usize == offset * 8;
        let agrees = |entry: Entry| entry.operand as usize == size && entry.rest.as_chunks().0.iter().any(is_member);
        let described = self.named(structure, &[Kind::Struct]);
        described.is_empty() || described.into_iter().filter_map(|id| self.entry(id)).any(agrees)
    }

    /// Id 0 is `void`.
    fn first_id(&self) -> u32 {
        self.base.as_ref().map_or(1, |base| base.first_id() + base.starts.len() as u32)
    }

    /// Every entry, with those of the base.
    pub(super) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        (1..self.first_id() + self.starts.len() as u32).filter_map(|id| self.entry(id))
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

    /// The ids of the entries of these kinds that are called `name`. A module's own hide the kernel's.
    pub(super) fn named(&self, name: &str, kinds: &[Kind]) -> Vec<u32> {
        let by_name = self.by_name.get_or_init(|| {
            let mut by_name = FxHashMap::<_, Vec<_>>::default();
            for id in (self.first_id()..).take(self.starts.len()) {
                if let Some(Entry { name: name @ 1.., .. }) = self.entry(id) {
                    by_name.entry(self.bytes(name).into()).or_default().push(id);
                }
            }
            by_name
        });
        let is_wanted = |id: &u32| self.entry(*id).is_some_and(|entry| kinds.contains(&entry.kind));
        let own: Vec<_> = by_name.get(name.as_bytes()).into_iter().flatten().copied().filter(is_wanted).collect();
        match &self.base {
            // A kernel's function or variable says nothing about a module's of the same name.
            Some(base) if own.is_empty() && !matches!(kinds, [Kind::Function | Kind::Variable]) => {
                base.named(name, kinds)
            }
            _ => own,
        }
    }
}
