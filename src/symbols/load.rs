//! Putting a [`Program`] together from the image and the symbol files.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::cache::Cache;
use super::code::merge_if_overlapping;
use super::debug_file::DebugFile;
use super::elf::ElfFile;
use super::linux::Linux;
use super::table::{Symbol, SymbolKind, Table};
use super::{Program, nm};
use crate::addr::VirtAddr;
use crate::config::{Guest, Machine};
use crate::error::{Context, Result, bail};
use crate::files;
use crate::image::{self, Elf, Image, Protocol, Segment, Startup, Target};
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

impl Contents {
    /// Adds what a symbol file says.
    fn add(&mut self, more: Self) {
        self.symbols.extend(more.symbols.into_iter().map(|symbol| Symbol { is_from_symbol_file: true, ..symbol }));
        self.described.extend(more.described);
        self.files.extend(more.files);
    }

    /// Adds what `image`'s own file says, if that is ELF or PE.
    fn add_own_file(&mut self, path: &Path, bytes: Vec<u8>, image: &Image) {
        let Some((files, symbols)) = ElfFile::with_debug_file(path, bytes, image.shift) else { return };
        self.symbols.extend(symbols);
        if image.protocol == Protocol::Linux {
            self.linux = Some(Linux::of_kernel(image, &files[0], &mut self.symbols));
        }
        self.files.extend(files);
    }
}

enum SymbolFile {
    OfImage(Box<Contents>),
    GuestLoaded(Arc<Program>),
}

impl Program {
    /// Reads the guest's image and symbol files.
    pub fn load(guest: &Guest) -> Result<Self> {
        let (image, bytes) = Image::open(guest)?;
        let (mut contents, mut guest_loaded) = (Contents::default(), Vec::new());
        for (index, path) in guest.symbol_files().enumerate() {
            // Unless told otherwise, the symbols move with a position-independent image.
            let offset = Some(guest.symbols_offset).filter(|offset| *offset != 0 && index == 0);
            // Without firmware or drives of its own, a guest is taken to put that code where it was linked.
            let is_placed = offset.is_some() || index == 0 && image.machine(guest)? == Machine::Micro;
            let file = files::read(path, image::MAX_FILE)?;
            match read_symbol_file(path, file, offset, is_placed, &image).context(path.display())? {
                SymbolFile::OfImage(more) => contents.add(*more),
                SymbolFile::GuestLoaded(program) => guest_loaded.push(program),
            }
        }
        if let Some(Startup { target: Target::Application(file) | Target::Setup(file), .. }) = &image.startup {
            let own = Self::load_linked(&guest.image, file.clone()).ok().filter(|own| !own.symbols().is_empty());
            // A symbol file with the same code says more about it.
            let is_covered = |own: &Self| guest_loaded.iter().any(|other| other.first_code() == own.first_code());
            guest_loaded.extend(own.filter(|own| !is_covered(own)).map(Arc::new));
        }
        if guest.flat.is_none() {
            contents.add_own_file(&guest.image, bytes, &image);
        }
        Ok(Self { guest_loaded, ..Self::assemble(image, contents) })
    }

    /// Reads a program that the guest loads by itself, at the addresses that it was linked for.
    fn load_linked(path: &Path, file: Vec<u8>) -> Result<Self> {
        let (image, file) = Image::as_linked(file)?;
        Ok(Self::of_own_file(Image { path: path.into(), ..image }, file))
    }

    fn of_own_file(image: Image, file: Vec<u8>) -> Self {
        let mut contents = Contents::default();
        contents.add_own_file(&image.path, file, &image);
        Self::assemble(image, contents)
    }

    /// The bytes that its entry point starts with.
    fn first_code(&self) -> Option<&[u8; 32]> {
        self.code(self.entry()).first_chunk()
    }

    /// This program as the guest has loaded it: `slide` bytes from its addresses, and `shift` from its physical ones.
    ///
    /// `read` is given each segment as it was linked, and makes its bytes the guest's, which have their relocations.
    pub fn placed(&self, slide: u64, shift: u64, read: impl Fn(&mut Segment)) -> Result<Self> {
        let (mut image, mut file) =
            (self.image.clone(), self.files.first().map(|it| it.elf.bytes.clone()).unwrap_or_default());
        for segment in &mut image.segments {
            read(segment);
            // The kernel's tables are read from its sections.
            let in_file = file.iter_mut().skip(segment.file_offset as usize).filter(|_| self.is_linux());
            in_file.zip(&segment.bytes).for_each(|(old, new)| *old = *new);
            (segment.virt, segment.phys) = (segment.virt + slide, segment.phys + shift);
        }
        image.segments = image.segments.into_iter().map(Segment::checked).collect::<Result<_>>()?;
        image.entry = image.entry.wrapping_add(if image.protocol.has_virtual_entry() { slide } else { shift });
        Ok(Self::of_own_file(Image { shift: slide, ..image }, file))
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
            guest_loaded: Vec::new(),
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

/// `is_placed` says that code which the image lacks will lie where the file has it.
fn read_symbol_file(
    path: &Path,
    file: Vec<u8>,
    offset: Option<u64>,
    is_placed: bool,
    image: &Image,
) -> Result<SymbolFile> {
    let is_elf = Elf::is_elf(&file);
    let of_image = |file| read_symbols(path, file, offset, image).map(|contents| SymbolFile::OfImage(contents.into()));
    if is_elf && is_placed || !(is_elf || image::is_pe(&file) || image::is_bzimage(&file)) {
        return of_image(file);
    } else if is_elf {
        let elf = Elf::parse(&file)?;
        let code = || elf.segments.iter().filter(|segment| segment.executable);
        let start = code().next().map(|first| first.virt + if elf.is_position_independent { image.shift } else { 0 });
        let overlaps = start.is_some_and(|start| image.executable_ranges().any(|range| range.contains(&start)));
        let has_code = elf
            .segments
            .iter()
            .any(|segment| segment.offset_of(VirtAddr(elf.entry)).is_some() && !segment.bytes.is_empty());
        let is_firmware = image.protocol == Protocol::Firmware;
        match (has_code || code().any(|segment| segment.bytes.len() as u64 == segment.size), overlaps) {
            (false, false) if is_firmware => {
                bail!("it has debug information but no code, so it cannot be found in memory; give the program itself")
            }
            (false, _) => return of_image(file),
            // Firmware may give its place to a program.
            (true, true) => match of_image(file.clone()) {
                Err(_) if is_firmware => {}
                described => return described,
            },
            (true, false) => {}
        }
    }
    let program = Program::load_linked(path, file)?;
    if program.symbols().is_empty() {
        bail!("it has no symbols; give the file from before it was stripped");
    }
    Ok(SymbolFile::GuestLoaded(program.into()))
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
