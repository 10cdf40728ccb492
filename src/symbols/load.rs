//! Putting a [`Program`] together from the image and the symbol file.

use std::ops::Range;
use std::path::Path;

use super::cache::Cache;
use super::code::merge_if_overlapping;
use super::debug_file::DebugFile;
use super::elf::ElfFile;
use super::linux::Linux;
use super::table::{Symbol, SymbolKind, Table};
use super::{Program, nm};
use crate::addr::VirtAddr;
use crate::config::Guest;
use crate::error::{Context, Result, bail};
use crate::files;
use crate::image::{self, Elf, Image, Protocol, Segment};
use crate::x86::Bitness;

/// What the files say, before it is indexed.
#[derive(Default)]
pub(super) struct Contents {
    pub symbols: Vec<Symbol>,
    /// The segments of the symbol file, if it is ELF.
    pub described: Vec<Segment>,
    pub files: Vec<ElfFile>,
    pub linux: Option<Linux>,
}

impl Program {
    /// Reads the guest's image and symbol file.
    pub fn load(guest: &Guest) -> Result<Self> {
        let (image, bytes) = Image::open(guest)?;
        let mut contents = Contents::default();
        if let Some(path) = &guest.symbols {
            // Unless told otherwise, the symbols move with a position-independent image.
            let offset = Some(guest.symbols_offset).filter(|offset| *offset != 0);
            contents =
                read_symbols(path, files::read(path, image::MAX_FILE)?, offset, &image).context(path.display())?;
            contents.symbols.iter_mut().for_each(|symbol| symbol.is_from_symbol_file = true);
        }
        if guest.flat.is_none()
            && let Some((files, symbols)) = ElfFile::with_debug_file(&guest.image, bytes, image.shift)
        {
            contents.symbols.extend(symbols);
            if image.protocol == Protocol::Linux {
                contents.linux = Some(Linux::of_kernel(&image, &files[0], &mut contents.symbols));
            }
            contents.files.extend(files);
        }
        Ok(Self::assemble(image, contents))
    }

    /// Reads a program or library that runs in the guest's user space, at the addresses that it was linked for.
    pub fn load_user(path: &Path) -> Result<Self> {
        let bytes = files::read(path, image::MAX_FILE)?;
        if !Elf::is_elf(&bytes) {
            bail!("{}: this is not an ELF file; give the program as it is in the guest", path.display());
        }
        let elf = Elf::parse(&bytes).context(path.display())?;
        if !elf.is_64 {
            bail!("{}: this is a 32-bit program; build it for x86-64", path.display());
        }
        let image = Image::new(Protocol::Elf64, elf.entry, elf.segments);
        let (files, symbols) = ElfFile::with_debug_file(path, bytes, 0).unwrap_or_default();
        let image = Image { path: path.into(), build_id: elf.build_id, ..image };
        Ok(Self { is_user: true, ..Self::assemble(image, Contents { symbols, files, ..Contents::default() }) })
    }

    pub(super) fn assemble(image: Image, Contents { symbols, described, files, linux }: Contents) -> Self {
        let mut program = Self {
            text: text_ranges(&image, &files, &symbols),
            bitness: image.protocol.bitness(),
            table: Table::new(symbols),
            is_user: false,
            image,
            described,
            files: files.into_iter().zip(0..).map(|(elf, number)| DebugFile::new(elf, number)).collect(),
            linux,
            kernel: None,
            cache: Cache::default(),
        };
        program.bitness = program.main_bitness();
        program
    }

    /// The header may not tell: 64-bit kernels are often wrapped in ELF32, and 16-bit code has no ELF class.
    fn main_bitness(&self) -> Bitness {
        let sample: Vec<u8> = self.text.iter().flat_map(|range| self.bytes_in(range)).take(1 << 16).copied().collect();
        let count = |prefix| {
            sample.windows(2).filter(|pair| pair[0] == prefix && matches!(pair[1], 0x83 | 0x89 | 0x8b | 0x8d)).count()
        };
        let is_common = |prefix| count(prefix) >= 4 && count(prefix) * 100 > sample.len();
        let (wide_operand, other_operand_size) = (0x48, 0x66);
        let has_functions = self.symbols().iter().any(|symbol| symbol.kind == SymbolKind::Function && symbol.is_sized);
        match (self.bitness, self.files.first()) {
            (Bitness::Bits64, _) => Bitness::Bits64,
            _ if is_common(wide_operand) => Bitness::Bits64,
            (Bitness::Bits16, _) if !has_functions || is_common(other_operand_size) => Bitness::Bits16,
            (_, Some(file)) => file.elf.bitness,
            (start, None) => start,
        }
    }
}

fn read_symbols(path: &Path, bytes: Vec<u8>, offset: Option<u64>, image: &Image) -> Result<Contents> {
    if !Elf::is_elf(&bytes) {
        let symbols = nm::parse(&bytes, offset.unwrap_or(image.shift), &image.segments)?;
        return Ok(Contents { symbols, ..Contents::default() });
    }
    let mut elf = Elf::parse(&bytes)?;
    elf.move_by(offset.unwrap_or(if elf.is_position_independent { image.shift } else { 0 }))?;
    let parsed = ElfFile::with_debug_file(path, bytes, elf.shift);
    let Some((files, symbols)) = parsed.filter(|(_, symbols)| !symbols.is_empty()) else {
        bail!("it has no symbols; give the file from before it was stripped");
    };
    if !matches(&elf, &files[0], image) {
        bail!("these symbols do not match {}; give the ones from the same build", image.path.display());
    }
    Ok(Contents { symbols, described: elf.segments, files, linux: None })
}

/// Whether the symbol file agrees with the image wherever both have code.
fn matches(elf: &Elf, file: &ElfFile, image: &Image) -> bool {
    let shared = image
        .executable_ranges()
        .flat_map(|code| file.text.iter().map(move |text| text.start.max(code.start)..text.end.min(code.end)));
    shared.filter(|range| !range.is_empty()).all(|range| match (&elf.build_id, &image.build_id) {
        (Some(ours), Some(theirs)) => ours == theirs,
        _ => {
            let bytes = |segments| image::bytes_at(segments, range.start).unwrap_or_default().iter();
            let pairs = bytes(&elf.segments).zip(bytes(&image.segments));
            pairs.take((range.end - range.start) as usize).all(|(a, b)| a == b)
        }
    })
}

/// Sections tell code from data more finely than segments, so those count only where no file has sections.
fn text_ranges(image: &Image, files: &[ElfFile], symbols: &[Symbol]) -> Vec<Range<VirtAddr>> {
    let mut ranges: Vec<_> = files.iter().flat_map(|file| file.text.clone()).collect();
    let is_undivided =
        |whole: &Range<VirtAddr>| !ranges.iter().any(|text| text.start < whole.end && whole.start < text.end);
    let undivided: Vec<_> = image.executable_ranges().filter(is_undivided).collect();
    ranges.extend(undivided);
    let functions = symbols.iter().filter(|symbol| symbol.kind == SymbolKind::Function && symbol.is_sized);
    // Code that the image does not hold is known by its symbols alone.
    let arrives_later =
        |symbol: &&Symbol| symbol.kind != SymbolKind::Data && image::bytes_at(&image.segments, symbol.addr).is_none();
    let later = symbols.iter().filter(|symbol| symbol.is_from_symbol_file).filter(arrives_later);
    ranges.extend(functions.chain(later).map(Symbol::range));
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| merge_if_overlapping(kept, next));
    ranges
}
