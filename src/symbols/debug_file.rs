//! The separate file that has a stripped program's symbols and debug information.

use std::path::{Path, PathBuf};

use super::elf::ElfFile;
use super::{Program, Symbol};
use crate::text;

/// Where distributions install such files.
const SYSTEM_FOLDER: &str = "/usr/lib/debug";

impl ElfFile {
    /// A parsed file, followed by the one that its `.gnu_debuglink` or its build id names, and the symbols of both.
    pub fn with_debug_file((file, mut symbols): (Self, Vec<Symbol>)) -> (Vec<Self>, Vec<Symbol>) {
        let (debug_file, more) = file.debug_file().unzip();
        symbols.extend(more.into_iter().flatten());
        ([file].into_iter().chain(debug_file).collect(), symbols)
    }

    fn debug_file(&self) -> Option<(Self, Vec<Symbol>)> {
        let link = self.debug_link();
        let open = |path: PathBuf| {
            let bytes = Self::read(&path)?;
            let has_checksum = link.is_some_and(|(_, crc)| crc32fast::hash(&bytes) == crc);
            Self::parse(&path, bytes, self.shift).filter(|(other, _)| {
                other.has_debug_info()
                    && (has_checksum || self.build_id().is_some() && self.build_id() == other.build_id())
            })
        };
        self.debug_paths().into_iter().filter(|_| !self.has_debug_info()).find_map(open)
    }

    /// Where GDB would look.
    fn debug_paths(&self) -> Vec<PathBuf> {
        let (system, path) = (Path::new(SYSTEM_FOLDER), self.path.canonicalize().unwrap_or_else(|_| self.path.clone()));
        let folder = path.with_file_name("");
        let folders = [folder.clone(), folder.join(".debug"), system.join(folder.strip_prefix("/").unwrap_or(&folder))];
        let by_name =
            self.debug_link().into_iter().flat_map(|(name, _)| folders.iter().map(move |folder| folder.join(name)));
        let id = self.build_id().and_then(<[u8]>::split_first);
        by_name
            .chain(id.map(|(first, rest)| system.join(format!(".build-id/{first:02x}/{}.debug", text::hex(rest)))))
            .collect()
    }
}

impl Program {
    /// What to tell a user if the program refers to debug information that was not found.
    pub fn missing_debug_info(&self) -> Option<String> {
        let described = Vec::from_iter(self.files.iter().filter_map(ElfFile::dwarf));
        let linked = self
            .files
            .iter()
            .filter(|_| described.is_empty())
            .filter_map(|file| Some(file.debug_link()?.0.display().to_string()));
        let missing = Vec::from_iter(linked.chain(described.iter().flat_map(|dwarf| dwarf.missing.clone())));
        let more = if missing.len() > 1 {
            format!(" and {}", text::count(missing.len() as u64 - 1, "more file"))
        } else {
            String::new()
        };
        Some(format!(
            "the debug information of {} is in {}{more}, which is missing or from another build; put it beside the program",
            self.image.path.display(),
            text::printable(missing.first()?)
        ))
    }

    /// Whether a symbol file describes code that the image does not hold, as when the guest unpacks it.
    pub fn has_code_outside_image(&self) -> bool {
        self.text.iter().any(|text| !self.is_in_image(text.start) || !self.is_in_image(text.end.back(1)))
    }
}
