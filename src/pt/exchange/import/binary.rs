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

#[derive(Default)]
pub(super) struct Binaries {
    known: FxHashMap<PathBuf, Result<Binary>>,
    size: u64,
    /// Every file that the import has read.
    pub inputs: Vec<PathBuf>,
    pub notes: Vec<String>,
}

impl Binary {
    /// Maps it with its lowest address at `start`, or where it was linked for.
    pub fn map(&self, space: Space, start: Option<VirtAddr>, log: &mut SidebandLog) {
        for &Executable { addr, size, code, .. } in &self.segments {
            let start = start.unwrap_or(self.base) + (addr - self.base);
            log.push(0, SidebandEvent::Map { space, start, size, code, offset: 0 });
        }
    }
}

impl Binaries {
    pub fn elf(&mut self, path: &Path, log: &mut SidebandLog) -> Result<Binary> {
        let path = path.canonicalize().context(format_args!("cannot read {}", path.display()))?;
        if !self.known.contains_key(&path) {
            let binary = self.read_elf(&path, log);
            self.known.insert(path.clone(), binary);
        }
        self.known[&path].clone()
    }

    fn read_elf(&mut self, path: &Path, log: &mut SidebandLog) -> Result<Binary> {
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
        Ok(Binary { build_id: elf.build_id, ..self.add(path, &elf.segments, program.as_ref(), log)? })
    }

    fn add(
        &mut self,
        path: &Path,
        all: &[Segment],
        program: Option<&Program>,
        log: &mut SidebandLog,
    ) -> Result<Binary> {
        let mut binary =
            Binary { base: all.iter().map(|segment| segment.virt).min().unwrap_or_default(), ..Binary::default() };
        for segment in all.iter().filter(|segment| segment.executable) {
            let (bytes, size) = (segment.bytes.clone(), segment.bytes.len() as u64);
            self.size += size;
            if self.size > MAX_CODE {
                bail!("{} is past the limit of {} of code in one recording", path.display(), units::size(MAX_CODE));
            }
            let code = match program {
                Some(program) => log.add_section(describe(program, segment.virt, bytes)),
                None => log.add_code(path.display().to_string(), bytes),
            };
            binary.segments.push(Executable { addr: segment.virt, file_offset: segment.file_offset, size, code });
        }
        Ok(binary)
    }

    /// Maps a guest, a program or a flat binary for every process.
    /// `anchor` is a symbol and the address that it had in the trace, which gives the offset of KASLR.
    pub fn load_image(
        &mut self,
        path: &Path,
        start: Option<VirtAddr>,
        anchor: Option<(String, VirtAddr)>,
        log: &mut SidebandLog,
    ) -> Result<()> {
        self.inputs.push(path.into());
        let bytes = files::read(path, image::MAX_FILE)?;
        match (Program::load(&Guest::new(path)), start) {
            (Ok(program), _) => {
                let binary = self.add(path, &program.image.segments, Some(&program), log)?;
                let moved =
                    anchor.and_then(|(name, addr)| Some(binary.base + (addr - program.named(&name).first()?.addr)));
                binary.map(Space::Shared, start.or(moved), log);
            }
            _ if Elf::is_elf(&bytes) => self.elf(path, log)?.map(Space::Shared, start, log),
            (_, Some(start)) => {
                let (size, code) = (bytes.len() as u64, log.add_code(path.display().to_string(), bytes));
                log.push(0, SidebandEvent::Map { space: Space::Shared, start, size, code, offset: 0 });
            }
            (_, None) => bail!("{} is no ELF file or kernel; for a flat binary, add --load-address", path.display()),
        }
        Ok(())
    }
}
