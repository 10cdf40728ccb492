//! The files whose code a trace ran through. Each is read once, however often it is mapped.

use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use crate::addr::VirtAddr;
use crate::config::Guest;
use crate::error::{Context, Result, bail};
use crate::image::{self, Elf, Segment};
use crate::pt::sideband::describe;
use crate::pt::{CodeId, SidebandEvent, SidebandLog, Space};
use crate::symbols::Program;
use crate::{files, units};

/// A reader keeps all code in memory.
const MAX_CODE: u64 = 2 << 30;

/// The code of an ELF file.
#[derive(Clone, Default)]
pub(super) struct Binary {
    pub build_id: Option<String>,
    /// The lowest address of any segment.
    base: VirtAddr,
    pub segments: Vec<Executable>,
}

#[derive(Clone, Copy)]
pub(super) struct Executable {
    addr: VirtAddr,
    pub file_offset: u64,
    pub size: u64,
    pub code: CodeId,
}

/// The traced code, and the log of where and when it was mapped.
#[derive(Default)]
pub(super) struct Binaries {
    pub log: SidebandLog,
    known: FxHashMap<PathBuf, Result<Binary>>,
    size: u64,
    /// A symbol of the traced kernel and the address that it had in the trace, which gives the offset of KASLR.
    pub kernel: Option<(String, VirtAddr)>,
    /// Every file that the import has read.
    pub inputs: Vec<PathBuf>,
}

impl Binaries {
    /// Maps `binary` with its lowest address at `start`, or where it was linked for.
    pub fn map(&mut self, binary: &Binary, space: Space, start: Option<VirtAddr>) {
        for &Executable { addr, size, code, .. } in &binary.segments {
            let start = start.unwrap_or(binary.base) + (addr - binary.base);
            self.log.push(0, SidebandEvent::Map { space, start, size, code, offset: 0 });
        }
    }

    pub fn elf(&mut self, path: &Path) -> Result<Binary> {
        let path = path.canonicalize().context(format_args!("cannot read {}", path.display()))?;
        if !self.known.contains_key(&path) {
            let binary = self.read_elf(&path);
            self.known.insert(path.clone(), binary);
        }
        self.known[&path].clone()
    }

    fn read_elf(&mut self, path: &Path) -> Result<Binary> {
        // A device or a pipe could block.
        if !path.is_file() {
            bail!("{} is not a regular file", path.display());
        }
        self.inputs.push(path.into());
        let bytes = files::read(path, image::MAX_FILE)?;
        if !Elf::is_elf(&bytes) {
            bail!("{} is not an ELF file", path.display());
        }
        let elf = Elf::parse(&bytes).context(path.display())?;
        let program = elf.is_64.then(|| Program::load_user(path)).transpose()?;
        Ok(Binary { build_id: elf.build_id, ..self.add(path, &elf.segments, program.as_ref())? })
    }

    fn add(&mut self, path: &Path, all: &[Segment], program: Option<&Program>) -> Result<Binary> {
        let base = all.iter().map(|segment| segment.virt).min().unwrap_or_default();
        let mut binary = Binary { base, ..Binary::default() };
        for segment in all.iter().filter(|segment| segment.executable) {
            let (bytes, size) = (segment.bytes.clone(), segment.bytes.len() as u64);
            self.size += size;
            if self.size > MAX_CODE {
                bail!("{} is past the limit of {} of code in one recording", path.display(), units::size(MAX_CODE));
            }
            let code = match program {
                Some(program) => self.log.add_section(describe(program, segment.virt, bytes)),
                None => self.log.add_code(path.display().to_string(), bytes),
            };
            binary.segments.push(Executable { addr: segment.virt, file_offset: segment.file_offset, size, code });
        }
        Ok(binary)
    }

    /// Maps a guest, a program or a flat binary for every process.
    pub fn load_image(&mut self, path: &Path, start: Option<VirtAddr>) -> Result<()> {
        self.inputs.push(path.into());
        let bytes = files::read(path, image::MAX_FILE)?;
        match (Program::load(&Guest::new(path)), start) {
            (Ok(program), _) => {
                let binary = self.add(path, &program.image.segments, Some(&program))?;
                let linked = |name: &str| Some(program.named(name).first()?.addr);
                let moved = self.kernel.take().and_then(|(name, addr)| Some(binary.base + (addr - linked(&name)?)));
                self.map(&binary, Space::Shared, start.or(moved));
            }
            _ if Elf::is_elf(&bytes) => {
                let binary = self.elf(path)?;
                self.map(&binary, Space::Shared, start);
            }
            (_, Some(start)) => {
                let (size, code) = (bytes.len() as u64, self.log.add_code(path.display().to_string(), bytes));
                self.log.push(0, SidebandEvent::Map { space: Space::Shared, start, size, code, offset: 0 });
            }
            (_, None) => bail!("{} is no ELF file or kernel; for a flat binary, add --load-address", path.display()),
        }
        Ok(())
    }
}
